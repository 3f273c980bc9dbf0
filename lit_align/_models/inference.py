"""The one loader of a model that never trains: for the report, `compare`, `sample` and a sharded model's images."""

import copy
import gc
from typing import Any

import torch
from torch import nn

from lit_align._core.errors import UserError
from lit_align._models import memory, towers, vocabulary
from lit_align._models.load import empty_model, is_name, load_model, whole_model
from lit_align._models.placement import keeping_buffers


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
    if may_spread and not quantize and memory.can_spread(device):
        name, reading = whole_model(source, model_kwargs)
        if shares := memory.spread(memory.whole_size(empty_model(name, **reading | {"dtype": dtype}), dtype), device):
            options |= {"device_map": "auto", "max_memory": shares}
    model = load_model(source, quantize=quantize, device=device, **options)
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
