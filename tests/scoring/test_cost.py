"""Memory and work, counted and not timed."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_align._batch import Completion
from lit_align._scoring import Scorer, head
from tests import tiny


class Allocations(TorchDispatchMode):
    """The sizes of the tensors that operators return, backward included."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.sizes += [leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return result


def test_the_heads_memory_is_bounded_by_its_chunk():
    hidden, weight = torch.randn(4096, 4, requires_grad=True), torch.randn(150_000, 4, requires_grad=True)
    targets = torch.randint(150_000, (4096,))
    saved = []
    with Allocations() as seen, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        logps = head.target_logps(hidden, weight, None, targets, None)
        logps.sum().backward()
    assert max(seen.sizes) <= head.CHUNK["cpu"]  # all logits would be 293 times that
    assert sum(t.numel() for t in saved) == hidden.numel() + weight.numel() + 2 * 4096
    torch.testing.assert_close(logps[:8], (hidden[:8] @ weight.T).log_softmax(-1)[range(8), targets[:8]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_head_equals_log_softmax(dtype, monkeypatch):
    monkeypatch.setitem(head.CHUNK, "cpu", 1)
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((9, 16), (300, 16), (300,))]
    targets = torch.tensor([0, 127, 128, 255, 256, 299, 5, 5, 200])
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        got = head.target_logps(*inputs, targets, 3.0)
    want = (3 * torch.tanh(torch.nn.functional.linear(*inputs) / 3)).log_softmax(-1)[range(9), targets]
    assert got.dtype == torch.float32
    for a, b in zip(
        *([out, *torch.autograd.grad(out @ torch.arange(9.0), inputs)] for out in (got, want)), strict=True
    ):
        assert (a - b).norm() < (1e-5 if dtype == torch.float32 else 0.03) * b.norm()


def test_ten_times_the_rows_cost_at_most_eleven_times_as_much():
    model, rng = tiny.model(), np.random.default_rng(0)
    scorer = Scorer.choose(model)

    def cost(rows):
        batch = [
            (rng.integers(3, 250, 30), Completion(rng.integers(3, 250, 20), np.ones(20, bool))) for _ in range(rows)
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
