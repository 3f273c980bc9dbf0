"""Loads a model that never trains, where it fits: on one device, spread over the GPUs of a machine, or nowhere."""

import copy
import gc
from typing import Any

import psutil
import torch
from torch import nn

from lit_align._core.errors import UserError
from lit_align._models import towers, vocabulary
from lit_align._models.load import empty_model, is_name, load_model, whole_model
from lit_align._models.placement import keeping_buffers

HEADROOM = 1.2  # a model's memory in use, over that of its weights
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def load_for_inference(
    source: Any,
    tokenizer: Any,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None,
    model_kwargs: dict[str, Any],
    *,
    may_spread: bool = True,
) -> nn.Module:
    """Return a model or adapter on `device`, with a row for each of the tokenizer's tokens.

    With `may_spread`, one that is too large for a GPU takes the machine's others too.
    """
    gc.collect()  # hooks make reference cycles, which would keep the last model's weights alive
    # With a device map each weight goes straight to the device, so the host never holds a GPU's model.
    options = {"device_map": {"": device}, **model_kwargs, "dtype": dtype}
    if may_spread and not quantize and can_spread(device):
        name, reading = whole_model(source, model_kwargs)
        if shares := spread(whole_size(empty_model(name, **reading | {"dtype": dtype}), dtype), device):
            options |= {"device_map": "auto", "max_memory": shares}
    model = load_model(source, quantize=quantize, **options)
    vocabulary.grow(model, tokenizer)
    return model.eval()


def copy_for_inference(model: nn.Module, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Return a copy of a model object on `device`."""
    model = copy.deepcopy(model).eval()
    if getattr(model, "is_quantized", False):
        return model
    with keeping_buffers(model):
        return model.to(device, dtype)


def whole_tower(source: Any, model_kwargs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Return a copy of a model with nothing but its towers. The rest is mapped from its files, and never read."""
    if not is_name(source):
        raise UserError("Under ZeRO-3 and FSDP2, images need the model by its name or folder.")
    name, options = whole_model(source, model_kwargs)
    options = options | {"dtype": "auto"}
    model = load_model(name, **options)
    kept = towers.names(model)
    for path, weight in model.named_parameters(remove_duplicate=False):
        weight.data = weight.data.to(device, dtype) if towers.inside(path, kept) else weight.new_empty(0, dtype=dtype)
    return model.requires_grad_(False).to(device).eval()


def whole_size(model: torch.nn.Module | None, dtype: torch.dtype) -> int:
    """The bytes of a whole copy of a model that may be sharded. A host may not have loaded it yet."""
    return sum(
        getattr(weight, "ds_numel", weight.numel()) * (dtype if weight.is_floating_point() else weight.dtype).itemsize
        for weight in (model.parameters() if model is not None else ())
    )


def shortage(size: int, device: torch.device) -> str | None:
    """Return why a model cannot be loaded. A host that runs out of memory kills the process, and raises nothing."""
    shares = spread(size, device)
    room = sum(shares.values()) if shares else _room(device)
    if size <= room:
        return None
    where = "the GPUs have" if shares else f"{device} has"
    return (
        f"the whole model needs about {HEADROOM * size / 1e9:.1f} GB, and {where} {HEADROOM * room / 1e9:.1f} GB free"
    )


def can_spread(device: torch.device) -> bool:
    """Return whether the machine has other devices of this kind."""
    return device.type == "cuda" and torch.cuda.device_count() > 1


def spread(size: int, device: torch.device) -> dict[int, int] | None:
    """Return the bytes of weights that each GPU may take, if a model needs more GPUs than this one and has them."""
    if not can_spread(device) or size <= _room(device):
        return None
    return {index: _room(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}


def _room(device: torch.device) -> int:
    """Return the bytes of weights that a device can take."""
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return int(free / HEADROOM)
