"""Load the policy and the reference, in the precision and the partition that a strategy needs while they load."""

import copy
import os
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_align._core.errors import UserError
from lit_align._models import (
    adapters,
    checkpointing,
    frozen,
    load,
    lora,
    lora_checks,
    precision,
    quantized,
    sharding,
    towers,
    vocabulary,
)
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings

# Each kind of part needs a graph for training, the reference and validation, for each width and rank of its input.
GRAPHS_PER_KIND = 32


def build_policy(
    settings: ModelSettings, placement: Placement, *, holds_reference: bool, trains: bool = False
) -> nn.Module:
    """Return the policy, not yet sharded by FSDP2, so that weights can still be loaded into it.

    With `trains`, the weights that train are in fp32, whatever dtype `model_kwargs` asks for.
    """
    continued = settings.starts_from_adapter
    options = _in_training_dtype(settings.model_kwargs, settings, placement) if trains else settings.model_kwargs
    model, grown = _open(settings.policy, options, settings, placement, trains=trains)
    with sharding.zero3_paused(placement.zero3):
        if continued:
            if grown or _new_tokens(settings):
                raise UserError(
                    "The tokenizer has new tokens, which the adapter has no weights to learn. Merge it first:\n"
                    "  lit-align export --model.policy ADAPTER --merge --output merged"
                )
        elif settings.lora is not None:
            model = _with_lora(load.uncompiled(model), settings, sorted({*grown, *_new_tokens(settings)}))
        towers.freeze(load.uncompiled(model))
        if trains:
            precision.upcast_trained(model, placement)
        if continued and holds_reference:
            lora.keep_start(model)
    if settings.adapted and (grown or _resized_object(settings)):
        lora.carry_ends(load.uncompiled(model))
    if placement.weight_dtype(frozen_base=False) != torch.float32:
        precision.cast(model, placement.compute_dtype)  # peft makes adapters in fp32, and sharding takes one dtype only
    if trains and settings.adapted:
        precision.join_saved_modules(model)
        precision.skip_input_casts(model)
    if trains:
        frozen.record(load.uncompiled(model), buffers=settings.adapted)
    if settings.gradient_checkpointing:
        checkpointing.enable(model, settings.gradient_checkpointing, sharded=placement.sharded)
    if settings.compile:
        _compile(model, placement)
    # Lightning never calls train(), and in eval mode gradient checkpointing is silently off.
    return _without_dropout(model).train()


def _in_training_dtype(model_kwargs: dict[str, Any], settings: ModelSettings, placement: Placement) -> dict[str, Any]:
    """Return `model_kwargs` without their dtype, unless the model is an adapter's frozen base, which may have any."""
    if settings.adapted and not placement.fsdp:
        return model_kwargs
    return {name: value for name, value in model_kwargs.items() if name != "dtype"}


def _with_lora(model: Any, settings: ModelSettings, new_tokens: list[int]) -> Any:
    assert settings.lora is not None
    model = lora.add_lora(model, settings.lora, int(os.environ.get("PL_GLOBAL_SEED", 0)), new_tokens)
    if settings.lora.get("lora_dropout"):
        rank_zero_warn("Dropout is off, lora_dropout too: it would add noise to every reward.")
    # Whoever loads the adapter must find the very model that it was trained on.
    config, options = model.peft_config[model.active_adapter], settings.model_kwargs
    config.revision = options.get("revision", config.revision)
    if options.get("subfolder") and (file := load.find_file(settings.policy, "config.json", options)):
        config.base_model_name_or_path = str(file.parent)  # an adapter's config has no place for a subfolder
    return model


def _new_tokens(settings: ModelSettings) -> set[int]:
    """Return the ids that a chat template brought, with the end token if it chose another. These must be learned."""
    if settings.chat_template is None:
        return set()
    tokenizer, original = settings.loaded_tokenizer, settings.tokenizer_with(None)
    end = {tokenizer.eos_token_id} - {original.eos_token_id, None}
    return {*range(len(original), len(tokenizer)), *end}


def _resized_object(settings: ModelSettings) -> bool:
    """Whether the user has changed the size of a model object's vocabulary since it was loaded."""
    with suppress(UserError):  # its files may be gone
        if name := getattr(settings.policy, "name_or_path", None):
            stored = load.load_config(name, **load.for_base(settings.model_kwargs))
            return vocabulary.size(stored) != vocabulary.size(settings.policy.config)
    return False


def _compile(model: nn.Module, placement: Placement) -> None:
    """Compile the norms and MLPs that each layer repeats, in place, so that the weights keep their names.

    They treat each token alone, so one graph with dynamic shapes serves all layers and batches. Attention and experts
    depend on what a batch holds, and compiling them would make a graph for each batch.
    """
    if placement.zero3:
        rank_zero_warn("model.compile is not used: ZeRO-3 gathers each weight in a hook, which splits every graph.")
        return
    limits = torch._dynamo.config  # noqa: SLF001  torch's documented place for this setting
    limits.recompile_limit = max(limits.recompile_limit, GRAPHS_PER_KIND)
    skipped = towers.names(model)
    for name, module in model.named_modules():
        routed = any(part.rpartition(".")[2] == "experts" for part, _ in module.named_modules(prefix=name))
        repeated = type(module).__name__.endswith(("MLP", "RMSNorm", "RMSNormGated"))
        if repeated and not (routed or ".experts." in name or towers.inside(name, skipped)):
            module.compile(dynamic=True)
            skipped.append(name)


def build_reference(settings: ModelSettings, placement: Placement) -> nn.Module:
    source = settings.reference_source
    if source is settings.policy and not load.is_name(source):
        if any(hasattr(weight, "ds_id") or hasattr(weight, "full_tensor") for weight in source.parameters()):
            raise UserError("A policy that is already sharded cannot be copied. Give it by name, or pass `reference`.")
        source = copy.deepcopy(source)
    options = settings.reference_kwargs
    if settings.reference_source == settings.policy:  # it must compute as the policy does, for rewards to start at 0
        options = _in_training_dtype(options, settings, placement)
    # FSDP2 computes with every weight in the compute dtype, so a frozen one needs no more.
    model, _ = _open(source, options, settings, placement, only_scores=placement.fsdp)
    if settings.compile:
        _compile(model, placement)
    return _without_dropout(model).requires_grad_(False).train()


def _open(
    source: Any,
    model_kwargs: dict[str, Any],
    settings: ModelSettings,
    placement: Placement,
    *,
    trains: bool = False,
    only_scores: bool = False,
) -> tuple[Any, range]:
    """A model with its adapter, if it has one, and the ids for which its vocabulary grew."""
    dtype = placement.weight_dtype(frozen_base=settings.adapted or only_scores)
    if not load.is_name(source):
        for config in getattr(source, "peft_config", {}).values():
            lora_checks.check_adapter(config, type(source).__name__)
        quantized.check_object(source, placement)
        quantized.keep_exact(source)
        if placement.precision == "32-true" or not settings.adapted:
            precision.cast(source, dtype)
        _own_kernels(source)
        with sharding.zero3_paused(placement.zero3):
            return source, _grow(source, settings)
    name, options = load.whole_model(source, model_kwargs)
    config = load.load_config(name, **options)
    quantized.check(name, config, quantize=settings.quantize, adapted=settings.adapted, placement=placement)
    options = {"dtype": dtype, **options}
    if placement.zero3:
        # A class that is first imported under `zero.Init` loses its decorators' constructors when that ends.
        with sharding.zero3_paused(True):
            load.empty_model(name, **options)
    with sharding.zero3_loading(placement.deepspeed if placement.zero3 else None):
        if placement.fsdp and placement.rank > 0:
            model = load.empty_model(name, **options)
        else:
            # Quantized weights cannot move later, and on a GPU machine each rank's copy would fill the host.
            if settings.quantize or (placement.device.type == "cuda" and not placement.sharded):
                options = {"device_map": {"": placement.device}} | options
            model = load.load_model(name, quantize=settings.quantize, **options)
        if name is source:
            return model, _grow(model, settings)
        with sharding.zero3_paused(placement.zero3):
            config, weights = load.read_adapter(model, source, model_kwargs)
        lora_checks.check_adapter(config, source, into_shards=placement.sharded)
        adapters.fit_vocabulary(model, weights)
        grown = _grow(model, settings)
    with sharding.zero3_paused(placement.zero3), load.explained("adapter", source):
        model = adapters.wrap(model, config, source)
        if trains:  # before the adapter's weights are copied in, which would round them
            precision.upcast_trained(model, placement)
        adapters.fill(model, weights, source)
    return model, grown


def _grow(model: Any, settings: ModelSettings) -> range:
    try:
        tokenizer = settings.loaded_tokenizer
    except UserError:  # a user's own loader needs none, and the DataModule reports it
        return range(0)
    return vocabulary.grow(model, tokenizer)


def _own_kernels(model: nn.Module) -> None:
    """Turn off the Hub kernels that transformers turns on by default. Some of them have no backward."""
    for module in model.modules():
        if getattr(type(module), "use_kernels", None) and module.use_kernels:
            module.use_kernels = False  # type: ignore[assignment]


def _without_dropout(model: nn.Module) -> nn.Module:
    """A reward is a difference of two log-probs, which dropout would fill with noise."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):  # noqa: SLF001  torch has no public base class
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and any(word in name for word in ("dropout", "layerdrop", "jitter_noise")):
                setattr(module, name, 0.0)
    return model
