"""The dry run's memory agrees with the formulas in docs/distributed.md."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from scripts.dry_run import Job, dry_run
from scripts.pricing import Pricing
from tests import tiny


@pytest.mark.parametrize(("settings", "bytes_a_weight"), [({"strategy": "ddp"}, 24), ({"cache_reference": True}, 16)])
def test_the_state_is_the_formulas_and_activations_come_on_top(llama, settings, bytes_a_weight):
    short, long = (dry_run(Job(llama, tokens, **settings)) for tokens in (64, 512))
    assert short.state == long.state == pytest.approx(bytes_a_weight * tiny.model().num_parameters() / 1e9, rel=0.01)
    assert short.state < short.peak < long.peak


def test_a_products_price_is_its_operations_or_its_bytes():
    with FakeTensorMode():
        left, right = torch.empty(4096, 8192, dtype=torch.bfloat16), torch.empty(8192, 2048, dtype=torch.bfloat16)
        with Pricing(attended=0) as priced:
            (left @ right).T.exp()
    expected = {"products": 2 * 4096 * 8192 * 2048 / 700e12, "elementwise": 2 * 2 * 4096 * 2048 / 2.6e12}
    assert priced.kernels == 2 and dict(priced.seconds) == pytest.approx(expected)


def test_less_checkpointing_takes_more_memory_and_fewer_kernels(llama):
    offload, whole, half = (
        dry_run(Job(llama, 512, gradient_checkpointing=how, typical_tokens=1)) for how in ("offload", 1, 0.5)
    )
    assert offload.peak < whole.peak <= half.peak and half.kernels < whole.kernels
