"""Rebuilds a trained policy in one plain process for an export, in little memory.

The starting model is loaded in the precision of its files, which maps them and does not copy them. A checkpoint's
weights are read one at a time, as they are written.
"""

from dataclasses import replace
from typing import Any

import torch

from lit_align._checkpoint.weights import load_weights, matched
from lit_align._core.errors import UserError
from lit_align._export.weight_files import Readers, readers_of
from lit_align._models import adapters, load, lora, sharding
from lit_align._models.build import build_policy
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings


def restore(settings: ModelSettings, trained: Readers | None, dtype: torch.dtype) -> tuple[Any, Readers]:
    """Return the policy and its weights. `trained` are a checkpoint's, and `dtype` is what a quantized one ran in."""
    settings = replace(settings, compile=False, gradient_checkpointing=False, lora=settings.lora if trained else None)
    settings = replace(settings, given_kwargs={"dtype": dtype if settings.quantize else "auto"} | settings.given_kwargs)
    model: Any = build_policy(settings, Placement(), holds_reference=False)
    if not settings.adapted:
        readers = readers_of(model)
        newer = {readers[name]: read for name, read in matched(model, trained).items()} if trained else {}
        return model, {name: newer.get(read, read) for name, read in readers.items()}
    # What the adapter replaces may be more precise than the files of its model.
    tensors = sharding.tensors(model)
    if trained:
        trained = {name: read for name, read in trained.items() if lora.START not in name}
        # A checkpoint holds a frozen weight only if the run has changed it.
        stored = matched(model, trained).keys()
        lora.carried(model).update(name for name in stored if not tensors[name].requires_grad)
    for name in lora.exported_names(model):
        if tensors[name].is_floating_point():
            tensors[name].data = tensors[name].data.float()
    if settings.base:
        _, weights = load.read_adapter(model.get_base_model(), settings.policy, settings.model_kwargs)
        adapters.fill(model, weights, settings.policy)
    if trained:
        load_weights(model, trained)
    return model, readers_of(model)


def unsharded(model: Any, settings: ModelSettings, placement: Placement) -> Any:
    """Return a sharded model's adapter on a whole starting model, on rank 0. All ranks must call this together."""
    if not load.is_name(settings.policy):
        raise UserError("A sharded adapter is merged into the files of its model. Give the policy by name or folder.")
    readers = readers_of(model)
    trained: Readers = {name: readers[name]().cpu().contiguous for name in lora.exported_names(model)}
    if placement.rank > 0:
        return None
    return restore(settings, trained, placement.compute_dtype)[0]
