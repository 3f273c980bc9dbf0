"""Memory and work, counted and not timed."""

import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from lit_align._core.batch import Completion, Prompt
from lit_align._scoring import Scorer, attention, gated, head
from lit_align._scoring.attention import by_segment
from lit_align._scoring.varlen import in_one_call
from tests import tiny
from tests.scoring.test_attention import stream_of


class Allocations(TorchDispatchMode):
    """The sizes of the tensors that operators return, backward included."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.sizes += [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result


class Peak(TorchDispatchMode):
    """The most bytes that operators' results held at one time, backward included."""

    def __init__(self):
        super().__init__()
        self.live, self.bytes = {}, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self.live.values()))
        return result


@pytest.mark.parametrize("trains", [False, True])
def test_the_heads_memory_is_bounded(trains, monkeypatch):
    chunk, kept = 256 * 128, 4 * 256 * 128
    monkeypatch.setitem(head.CHUNK, "cpu", chunk)
    monkeypatch.setattr(head, "KEPT", kept)
    hidden, weight = torch.randn(256, 2, requires_grad=True), torch.randn(40 * 128, 2, requires_grad=trains)
    with Peak() as peak:
        head.target_logps(hidden, weight, None, torch.arange(256), None).sum().backward()
    assert peak.bytes < 4 * (6 * chunk + trains * kept)  # all logits would be 40 chunks


KINDS = {"full": (None, None), "sliding": (16, None), "soft-capped": (None, 50.0)}


def attention_memory(attend, prompt, replies, window, softcap):
    """The bytes that forward keeps, and the peak. Fake tensors reach torch's real variable-length operator."""
    with FakeTensorMode() if attend is in_one_call and not softcap else nullcontext():
        stream = stream_of([np.arange(prompt)], replies)
        hidden = torch.randn(1, 4, stream.ids.numel(), 16, requires_grad=True)
        with Peak() as peak:
            output = attend(stream, 2 * hidden, 2 * hidden[:, :2], 3 * hidden[:, :2], 0.25, window, softcap)
            kept = sum(peak.live.values())
            output.sum().backward()
    return kept, peak.bytes


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("attend", [by_segment, in_one_call])
def test_ten_times_a_rows_length_takes_at_most_twelve_times_the_memory(attend, kind, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK", 16)  # as 512 is to 3k and 30k tokens
    short, long = (attention_memory(attend, 2 * n + 1, [n], *KINDS[kind]) for n in (32, 320))
    assert long[0] <= 12 * short[0] and long[1] <= 12 * short[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("attend", [by_segment, in_one_call])
def test_a_prompts_keys_are_not_kept_for_each_reply(attend, kind):
    one, many = (attention_memory(attend, 500, range(1, n + 1), *KINDS[kind])[0] for n in (1, 6))
    assert many < 1.15 * one


def test_ten_times_the_rows_cost_at_most_eleven_times_as_much():
    model, rng = tiny.model(), np.random.default_rng(0)
    scorer = Scorer.choose(model)

    def cost(rows):
        batch = [
            (Prompt(rng.integers(3, 250, 30)), Completion(rng.integers(3, 250, 20), np.ones(20, bool)))
            for _ in range(rows)
        ]
        saved = {}

        def keep(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with Allocations() as seen, torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t):
            scorer.logps(model, batch).sum().backward()
        return sum(seen.sizes), sum(saved.values())

    for small, large in zip(cost(4), cost(40), strict=True):
        assert large <= 11 * small


def test_a_gated_block_keeps_half_of_its_wide_activations_at_no_extra_product(monkeypatch):
    model = tiny.model()
    batch = [(Prompt(np.arange(3, 33)), Completion(np.arange(40, 61), np.ones(21, bool)))]

    def cost():
        model.zero_grad()
        with FlopCounterMode(display=False) as flops, Peak() as peak:
            loss = Scorer(torch.device("cpu"), packed=True).logps(model, batch).sum()
            kept = sum(peak.live.values())
            loss.backward()
        return kept, flops.get_total_flops(), [weight.grad for weight in model.parameters()]

    kept, flops, gradients = cost()
    assert not any("forward" in vars(module) for module in model.modules())
    monkeypatch.setattr(gated, "suits", lambda _: False)
    plain = cost()
    assert plain[0] - kept == 2 * 50 * model.config.intermediate_size * 4 * model.config.num_hidden_layers
    assert flops == plain[1]
    torch.testing.assert_close(gradients, plain[2], rtol=0, atol=0)


def test_a_block_that_scales_its_gate_runs_as_it_is():
    block = tiny.model().model.layers[0].mlp
    assert gated.suits(block)
    plain = type(block)
    block.__class__ = type("Scaled", (plain,), {"forward": lambda self, hidden: plain.forward(self, 2 * hidden)})
    assert not gated.suits(block)
