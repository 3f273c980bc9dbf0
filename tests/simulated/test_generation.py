"""Generation on simulated devices."""

from functools import partial

import numpy as np
import pytest
import torch

from lit_align._core.batch import Prompt
from lit_align._generation import sampling, workers
from lit_align._models.inference import load_for_inference
from tests import families, tiny
from tests.simulated import machine

PROMPTS = [Prompt(np.arange(5, 9 + number)) for number in range(6)]


@pytest.mark.parametrize("family", ["llama3", "gemma2", "qwen3_5"])
def test_the_host_waits_once_for_each_token(family):
    model = families.FAMILIES[family]().to("cuda").eval()
    model.generation_config.eos_token_id = list(range(10))
    waits, steps = [], []
    for limit in (1, 3, 12):  # the first warms up
        machine.waits.clear()
        replies = sampling.generate(model, tiny.tokenizer(), PROMPTS, limit, sampling.Randomness(range(6), top_p=0.9))
        waits.append(machine.waits.total())
        steps.append(max(len(reply.written) for reply in replies))
    assert steps[2] > steps[1] and waits[2] - waits[1] == steps[2] - steps[1], machine.waits


def test_another_device_takes_its_share_and_the_replies_stay_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "LEAST_STEPS", 1)
    monkeypatch.setattr(sampling, "MOST_ROWS", 1)
    load = partial(load_for_inference, tiny.save(tmp_path), tiny.tokenizer(), may_spread=False)
    first, second = (partial(load, torch.device("cuda", index), torch.float32, None, {}) for index in (0, 1))
    model, calls = first(), []
    work = (tiny.tokenizer(), PROMPTS, 1, sampling.Randomness(range(6)))
    alone = sampling.generate(model, *work)
    model.register_forward_hook(lambda *_: calls.append(None))
    assert workers.generate(model, [second], *work) == alone
    shared = len(calls)
    assert workers.generate(model, [], *work) == alone and len(calls) == 3 * shared
