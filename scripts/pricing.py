"""Estimates the time of a step on an H100, op by op, on fake tensors. It leaves out communication and the host."""

import re
from collections import Counter
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

PEAK = 989e12  # FLOP/s in bf16, which utilisation is measured against
RATES = {"products": 700e12, "experts": 525e12, "varlen": 250e12, "sdpa": 120e12}  # FLOP/s that kernels reach
BANDWIDTH = 2.6e12  # bytes/s
SHORTEST = 2e-6  # seconds, of any kernel
_NO_KERNEL = re.compile(r"empty.*|new_empty.*|_local_scalar_dense|_unsafe_view|lift_fresh|is_.*|resize_")
_READS_ONLY_ITS_RESULT = re.compile(r"gather|index|index_select|embedding")


class Pricing(TorchDispatchMode):
    """Adds up the ops that run inside it. `attended` is the number of query-key pairs in a varlen call."""

    def __init__(self, attended: float) -> None:
        super().__init__()
        self.attended = attended
        self.kernels = 0
        self.seconds: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back here with its local parts
            return NotImplemented
        result = function(*args, **kwargs or {})
        name = function.overloadpacket.__name__
        if function.is_view or function.namespace in ("prim", "c10d", "profiler") or _NO_KERNEL.fullmatch(name):
            return result
        inputs, outputs = ([x for x in tree_leaves(each) if isinstance(x, torch.Tensor)] for each in (args, result))
        kind, operations = self._operations(name, inputs)
        computing = operations / RATES[kind] if operations else 0
        self.seconds[kind] += max(computing, _moved(name, inputs, outputs) / BANDWIDTH, SHORTEST)  # type: ignore[assignment]
        self.kernels += 1
        return result

    def _operations(self, name: str, inputs: list[torch.Tensor]) -> tuple[str, float]:
        passes = 2.5 if "backward" in name else 1
        if name in ("mm", "bmm", "addmm", "baddbmm"):
            return "products", 2 * inputs[-2].numel() * inputs[-1].size(-1)
        if name == "_grouped_mm":
            return "experts", 2 * inputs[0].numel() * inputs[1].size(-1)
        if "varlen" in name:
            return "varlen", 4 * self.attended * inputs[0].shape[1:].numel() * passes
        if "scaled_dot_product" in name:
            query, key = inputs[1:3] if "backward" in name else inputs[:2]
            return "sdpa", 4 * query.numel() * key.size(2) * passes
        return "elementwise", 0


class FusedNorm(torch.autograd.Function):
    """Stands in for CUDA's RMS norm, which a CPU lacks. It keeps, reads and writes as much, and computes no norm."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        ctx.save_for_backward(hidden)
        return hidden * weight

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:  # type: ignore[override]
        (hidden,) = ctx.saved_tensors
        tokens = tuple(range(hidden.dim() - 1))
        return grad * hidden, grad.sum(tokens) + hidden.sum(tokens) if ctx.needs_input_grad[1] else None, None


def _moved(name: str, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
    """Return the bytes that an op reads and writes."""

    def size(tensors: list[torch.Tensor]) -> int:
        return sum(min(x.numel() * x.element_size(), x.untyped_storage().nbytes()) for x in tensors)

    if _READS_ONLY_ITS_RESULT.fullmatch(name):
        return 2 * size(outputs)
    if name == "all_gather_copy_in":  # it fills one rank's share of the buffer that it returns
        return 2 * size(outputs[:1])
    if name.startswith("scatter") and name.endswith("_"):
        return 2 * size(inputs[1:])
    return size(outputs) + (0 if name.endswith("_like") or name.startswith("new_") else size(inputs))
