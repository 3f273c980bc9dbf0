"""Build the policy and the reference for a given precision and strategy."""

import copy
import os
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_align._errors import UserError
from lit_align._models import load, lora, sharding
from lit_align._models.placement import Placement


@dataclass(frozen=True)
class Recipe:
    """What the user decides about the models."""

    policy: Any
    reference: Any = None
    lora: dict[str, Any] | None = None
    quantize: str | None = None
    gradient_checkpointing: bool = False
    model_kwargs: dict[str, Any] = field(default_factory=dict)

    def check(self, placement: Placement | None = None) -> None:
        """Refuse what cannot work, before any weights load."""
        if self.lora is not None:
            lora.lora_config(self.lora)
        if self.quantize is None:
            return
        if self.quantize not in ("4bit", "8bit"):
            raise UserError(f"model.quantize must be 4bit or 8bit, not {self.quantize!r}.")
        if not load.is_name(self.policy):
            raise UserError("model.quantize applies while loading, so give the policy as a name or folder.")
        load.require_bitsandbytes()
        if not self.adapted:
            raise UserError("Quantized weights cannot be trained. Add model.lora, or drop model.quantize.")
        if placement and placement.sharded:
            raise UserError("Quantized weights cannot be sharded by ZeRO-3 or FSDP2. Use DDP, ZeRO-1 or ZeRO-2.")
        if placement and placement.precision in ("bf16-true", "16-true", "64-true"):
            raise UserError(f"model.quantize needs a mixed precision or 32-true, not {placement.precision}.")

    @property
    def starts_from_adapter(self) -> bool:
        if load.is_name(self.policy):
            return load.adapter_base(self.policy, self.model_kwargs) is not None
        return lora.has_adapter(self.policy)

    @property
    def adapted(self) -> bool:
        return self.lora is not None or self.starts_from_adapter

    @property
    def reference_source(self) -> Any:
        return self.policy if self.reference is None else self.reference

    @property
    def reference_kwargs(self) -> dict[str, Any]:
        """A revision or subfolder locates the policy alone."""
        return self.model_kwargs if self.reference_source == self.policy else load.for_base(self.model_kwargs)


def build_policy(recipe: Recipe, placement: Placement, *, holds_reference: bool) -> nn.Module:
    """Not yet sharded by FSDP2, so that weights can still be loaded into it."""
    continued = recipe.starts_from_adapter
    model: Any = _open(recipe.policy, recipe.model_kwargs, recipe, placement)
    with sharding.zero3_paused(placement.zero3):
        if continued and recipe.lora is not None:
            rank_zero_warn("The policy is an adapter, and keeps its own settings: model.lora is not used.")
        elif recipe.lora is not None:
            model = lora.add_lora(model, recipe.lora, int(os.environ.get("PL_GLOBAL_SEED", 0)))
            if recipe.lora.get("lora_dropout"):
                rank_zero_warn("Dropout is off, lora_dropout too: it would add noise to every reward.")
        if continued and holds_reference:
            lora.keep_start(model)
    if placement.weight_dtype(frozen_base=False) != torch.float32:
        _cast(model, placement.compute_dtype)  # peft makes adapters in fp32, and sharding takes one dtype only
    if recipe.gradient_checkpointing:
        enable_checkpointing(model)
    # Lightning never calls train(), and in eval mode gradient checkpointing is silently off.
    return _without_dropout(model).train()


def enable_checkpointing(model: Any) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise UserError(f"{type(model).__name__} does not support model.gradient_checkpointing.")
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable  # renamed
    enable({"use_reentrant": False})


def build_reference(recipe: Recipe, placement: Placement) -> nn.Module:
    source = recipe.reference_source
    if source is recipe.policy and not load.is_name(source):
        source = _copy(source)
    return _without_dropout(_open(source, recipe.reference_kwargs, recipe, placement)).requires_grad_(False).train()


def _copy(model: nn.Module) -> nn.Module:
    if any(hasattr(p, "ds_id") or hasattr(p, "full_tensor") for p in model.parameters()):
        raise UserError("A policy that is already sharded cannot be copied. Give it by name, or pass `reference`.")
    return copy.deepcopy(model)


def _open(source: Any, model_kwargs: dict[str, Any], recipe: Recipe, placement: Placement) -> nn.Module:
    dtype = placement.weight_dtype(frozen_base=recipe.adapted)
    if not load.is_name(source):
        if placement.precision == "32-true" or not recipe.adapted:
            _cast(source, dtype)
        return source
    base = load.adapter_base(source, model_kwargs)
    name, options = (base, load.for_base(model_kwargs)) if base else (source, model_kwargs)
    options = {"dtype": dtype, **options}
    if placement.fsdp and placement.rank > 0:
        model = load.empty_model(name, **options)
    else:
        if placement.zero3:
            # A class that is first imported under `zero.Init` loses its decorators' constructors when that ends.
            with sharding.zero3_paused(True):
                load.empty_model(name, **options)
        with sharding.zero3_loading(placement.deepspeed if placement.zero3 else None):
            model = load.load_model(name, quantize=recipe.quantize, device=placement.device, **options)
    with sharding.zero3_paused(placement.zero3):
        return load.attach_adapter(model, source, model_kwargs) if base else model


def _cast(model: nn.Module, dtype: torch.dtype) -> None:
    """transformers loads half precision by default, in which small updates are lost. Buffers keep their precision."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dtype != dtype and type(parameter) is nn.Parameter:
            parameter.data = parameter.data.to(dtype)


def _without_dropout(model: nn.Module) -> nn.Module:
    """A reward is a difference of two log-probs, which dropout would fill with noise."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)
    return model
