"""Merges an adapter into its model's weights, one layer at a time and in fp32, so that no second model is held."""

import copy
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from lit_align._core.errors import UserError
from lit_align._export.rounding import MAGNITUDES, rounded, trained_weights
from lit_align._export.weight_files import Readers, readers_of
from lit_align._models import lora, sharding, towers


def merged(model: Any, compute_dtype: torch.dtype) -> tuple[Any, Readers, set[str]]:
    """Return a transformers model, its merged weights, and the names of those that took an update.

    `model` stays as it is. `compute_dtype` is that of its forward pass.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    model = _dequantized(model)
    base = model.get_base_model()
    layers: dict[str, Any] = {}
    for name, module in base.named_modules():
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) and not towers.inside(name, list(layers)):
            layers[name] = module
    readers = {name: read for name, read in readers_of(base).items() if not towers.inside(name, list(layers))}
    trained = {weight: name for name, weight in trained_weights(model).items()}
    merge = lru_cache(1)(partial(_merge, trained=trained, compute_dtype=compute_dtype))
    names = set()
    for name, layer in layers.items():
        plain = layer.get_base_layer() if isinstance(layer, BaseTunerLayer) else layer.original_module
        if any(getattr(layer, "lora_bias", {}).values()) and getattr(plain, "bias", None) is None:
            raise UserError(
                f"This adapter cannot be merged: it was trained with lora_bias, and the model's {name} has no bias to "
                "add that to. Export it without merging."
            )
        for key in sharding.tensors(plain):
            readers[f"{name}.{key}"] = lambda layer=layer, key=key: merge(layer)[key]  # type: ignore[misc]
            names.add(f"{name}.{key}")
    embedding, head = (f"{name}.weight" for name in lora.ends(base))
    if lora.tied(base) and readers[head] is not readers[embedding]:
        # Adapters that are tied give one weight, but for the order in which each product is summed.
        if torch.allclose(readers[head]().float(), readers[embedding]().float(), rtol=0, atol=1e-7):
            readers[head] = readers[embedding]
        else:
            base = _untied(base)
    return base, readers, names


def _untied(model: Any) -> Any:
    """Return a view of `model` whose config says that the head has weights of its own."""
    model = copy.copy(model)
    model.config = copy.deepcopy(model.config)
    model.config.tie_word_embeddings = False
    model.config.get_text_config().tie_word_embeddings = False
    return model


def _copied(module: Any) -> Any:
    """Return a deep copy. It shares the arguments that peft's layers keep, where tied adapters leave tensor views."""
    arguments = [vars(part)["kwargs"] for part in module.modules() if "kwargs" in vars(part)]
    return copy.deepcopy(module, {id(each): each for each in arguments})


@torch.no_grad()
def _merge(source: Any, trained: dict[Tensor, str], compute_dtype: torch.dtype) -> dict[str, Tensor]:
    """Return a layer's merged weights, from its own as validation rounded them. `trained` names those that train."""
    layer = _copied(source)
    for original, (name, weight) in zip(source.parameters(), layer.named_parameters(), strict=True):
        if original in trained:
            weight.data = rounded(trained[original], weight, compute_dtype)
        elif MAGNITUDES not in name:
            weight.data = weight.data.to(compute_dtype)
    layer.float()
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None).state_dict()
    layer.merge()
    return layer.get_base_layer().state_dict()


def _dequantized(model: Any) -> Any:
    """Return a quantized model's copy in full width. Merging into 4 or 8 bits would round the update away."""
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    if not getattr(model, "is_quantized", False):
        return model
    config = model.peft_config[model.active_adapter]
    adapter = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    model = lora.wrap(_copied(model).unload().dequantize(), config, seed=0)
    set_peft_model_state_dict(model, adapter)
    return model
