"""Tells which of a policy's frozen tensors its source can restore, and so which a checkpoint may leave out."""

from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from lit_align._models import sharding

_ATTRIBUTE = "lit_align_as_loaded"


class _Content(NamedTuple):
    """A tensor's values, as a hash."""

    dtype: torch.dtype
    digest: int


def record(model: nn.Module, *, buffers: bool) -> None:
    """Note the frozen weights of a policy that has just been loaded, and with `buffers` the rest of its state too."""
    held = _held(model)
    contents: dict[str, _Content | None] = {}
    for name, tensor in sharding.tensors(model).items():
        is_weight = isinstance(tensor, nn.Parameter)
        if (is_weight and not tensor.requires_grad) or (buffers and not is_weight):
            contents[name] = _content(tensor, tensor.dtype) if _is_plain(held.get(name)) else None
    vars(model)[_ATTRIBUTE] = contents


def recorded(model: Any) -> set[str]:
    """Return the names that `record` noted."""
    return set(vars(model).get(_ATTRIBUTE, ()))


def changed(model: Any) -> set[str]:
    """Return the noted names whose tensors now train, or hold other values than they were loaded with."""
    held = _held(model)
    contents = vars(model).get(_ATTRIBUTE, {})
    return {name for name, content in contents.items() if name in held and _differs(held[name], content)}


def _held(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def _differs(tensor: Tensor, before: _Content | None) -> bool:
    if tensor.requires_grad:
        return True
    if before is None or not _is_plain(tensor):
        return False
    if tensor.dtype.itemsize < before.dtype.itemsize:  # rounded by a strategy, which will round the source's alike
        return False
    return _content(tensor, before.dtype) != before


def _is_plain(tensor: Any) -> bool:
    """Return whether this rank holds the whole tensor, unquantized. Reading a sharded one would need all ranks."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not hasattr(tensor, "ds_id")


def _content(tensor: Tensor, dtype: torch.dtype) -> _Content:
    values = tensor.detach().to("cpu", dtype).contiguous().flatten()
    return _Content(dtype, xxhash.xxh3_64_intdigest(values.view(torch.uint8).numpy().data))
