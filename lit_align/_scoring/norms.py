"""Runs RMS norms in torch's fused CUDA kernel. transformers writes each as eight kernels, most of them in fp32."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partialmethod
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def kinds(modules: Iterable[nn.Module]) -> set[type]:
    """Return the classes among these modules that compute a plain RMS norm."""
    classes: set[Any] = {type(module) for module in modules}
    return {kind for kind in classes if kind.__name__.endswith("RMSNorm") and is_plain(kind)}


@cache
def is_plain(kind: Any) -> bool:
    """Return whether a class computes what the kernel does. Gemma's adds 1 to its weight, and others take a gate."""
    hidden = torch.arange(-5.0, 19.0, dtype=torch.float32, device="cpu").view(1, 3, 8)
    weight = hidden[0, 2] / 10
    try:
        output = kind.forward(SimpleNamespace(weight=weight, variance_epsilon=0.5), hidden)
    except (AttributeError, TypeError, RuntimeError):  # it needs more than these two
        return False
    return torch.allclose(output, F.rms_norm(hidden, (8,), weight, 0.5))


@contextmanager
def fused(classes: Iterable[Any]) -> Iterator[None]:
    """Have every norm of these classes call the kernel."""
    with ExitStack() as stack:
        for kind in classes:
            own = vars(kind).get("forward")
            if own is not None and not isinstance(own, partialmethod):
                stack.callback(setattr, kind, "forward", own)
                kind.forward = partialmethod(_forward, own)
        yield


def _forward(norm: Any, own: Callable[..., Tensor], hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or norm.weight.dtype != hidden.dtype or norm.weight.shape != hidden.shape[-1:]:
        return own(norm, hidden, *args, **kwargs)
    with torch.autocast(hidden.device.type, enabled=False):  # autocast would make the result fp32
        return F.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)
