"""LoRA adapters, and the reference that lives inside the same model."""

import copy
import dataclasses
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import nn

from lit_align._core.errors import UserError
from lit_align._core.patching import all_patched
from lit_align._models import frozen, lora_checks, sharding, towers

# A frozen copy of the adapter that training continues from.
START = "lit_align_start"
# peft refuses LoRA on the output of these models' Mamba layers, whose kernels would bypass it.
_MAMBA = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def has_adapter(model: nn.Module) -> bool:
    return hasattr(model, "peft_config")


def as_settings(given: Any) -> dict[str, Any] | None:
    """`model.lora` as a mapping. A `LoraConfig` becomes the fields that it changes, which a checkpoint can hold."""
    if given is None or isinstance(given, Mapping):
        return given if given is None else dict(given)
    from peft import LoraConfig

    if not isinstance(given, LoraConfig):
        raise UserError(f"model.lora must be a mapping or a peft LoraConfig, not {given!r}.")
    defaults = LoraConfig().to_dict()
    return {name: value for name, value in given.to_dict().items() if value != defaults[name]}


def lora_config(settings: dict[str, Any]) -> Any:
    from peft import LoraConfig

    known = {field.name for field in dataclasses.fields(LoraConfig)}
    if unknown := sorted(settings.keys() - known):
        raise UserError(f"model.lora has no setting {', '.join(unknown)}. It takes those of peft's LoraConfig.")
    if settings.get("init_lora_weights", True) not in (True, "gaussian"):
        raise UserError('model.lora.init_lora_weights must be true or "gaussian": the others change the reference.')
    try:
        config = LoraConfig(**{"task_type": "CAUSAL_LM", "target_modules": "all-linear", **settings})
    except (TypeError, ValueError) as error:
        raise UserError(f"model.lora: {error}") from error
    _check(config)
    if setting := lora_checks.unsupported(config):
        raise UserError(f"model.lora has {setting}, which changes the computation in a way that is not supported.")
    return config


def _check(config: Any) -> None:
    if getattr(config, "bias", "none") != "none":
        raise UserError('LoRA with bias other than "none" trains the base model, which is the reference.')


def add_lora(model: Any, settings: dict[str, Any], seed: int, new_tokens: list[int] | None = None) -> nn.Module:
    """The embeddings and head learn `new_tokens` too, which LoRA on the layers could never make the model write."""
    config = lora_config(settings)
    exclude_towers(config, model)
    if config.target_modules == "all-linear" and getattr(getattr(model, "config", None), "model_type", None) in _MAMBA:
        _exclude(config, r".*\.out_proj")
    routers = [name for name, part in model.named_modules() if _is_linear_router(part)]
    if config.target_modules == "all-linear" and routers:
        _exclude(config, "|".join(map(re.escape, routers)))
    if new_tokens and config.trainable_token_indices is None:
        names = ends(model)[:1] if tied(model) else ends(model)
        whole = tuple(config.modules_to_save or ())
        config.trainable_token_indices = {name: new_tokens for name in names if not name.endswith(whole)} or None
    try:
        return wrap(model, config, seed)
    except (TypeError, ValueError) as error:
        raise UserError(f"model.lora: {error}") from error


def _is_linear_router(module: nn.Module) -> bool:
    """As Llama 4's. It is a linear layer by its class, and returns more than peft expects of one."""
    return isinstance(module, nn.Linear) and type(module).__name__.endswith("Router")


def wrap(model: Any, config: Any, seed: int) -> Any:
    """Return peft's `get_peft_model`. It copies from the embeddings and head, so ZeRO-3 must hold those whole.

    New weights are drawn on the host, from `seed`, since strategies differ in their default device and random state.
    """
    from peft import get_peft_model

    with ExitStack() as stack, torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        for weight in dict.fromkeys(p for name in ends(model) for p in model.get_submodule(name).parameters()):
            stack.enter_context(sharding.gathered(weight))
        return get_peft_model(model, config)


def ends(model: Any) -> list[str]:
    """The names of the embeddings and the head, if the model says which they are."""
    if not hasattr(model, "get_output_embeddings"):
        return []
    names = {module: name for name, module in model.named_modules()}
    return [names[end] for end in (model.get_input_embeddings(), model.get_output_embeddings()) if end in names]


def tied(model: Any) -> bool:
    """Whether the embeddings and the head share their weight, under whatever an adapter has added."""
    embeddings, head = (set(model.get_submodule(name).parameters()) for name in ends(model))
    return bool(embeddings & head)


def exclude_towers(config: Any, model: nn.Module) -> None:
    if names := towers.names(model):
        _exclude(config, rf"({'|'.join(map(re.escape, names))})(\..*)?")


def _exclude(config: Any, pattern: str) -> None:
    """peft takes either one pattern or a list of name endings."""
    given = getattr(config, "exclude_modules", None) or ()
    others = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in sorted(given)]
    if not any(pattern in other for other in others):
        config.exclude_modules = "|".join([*others, pattern])


def carried(model: Any) -> set[str]:
    """The names of frozen weights that differ from those in the base's files, and so belong to the adapter."""
    return vars(model).setdefault("lit_align_carried", set())


def carry_ends(model: Any) -> None:
    """After the vocabulary has changed its size."""
    names = ends(model)
    fixed = [name for name, weight in sharding.tensors(model).items() if not weight.requires_grad]
    ours = (START, model.active_adapter)
    carried(model).update(name for name in fixed if towers.inside(name, names) and not set(ours) & set(name.split(".")))


def exported_names(model: Any) -> list[str]:
    """The active adapter's tensors, and those that it carries. It leaves the rest of its base behind."""
    ours = {START, model.active_adapter}
    carried(model).update(name for name in frozen.changed(model) if not ours & set(name.split(".")))
    return [
        name.replace("_orig_mod.", "")
        for name, tensor in sharding.tensors(model).items()
        if START not in name
        and (model.active_adapter in name.split(".") or tensor.requires_grad or name in carried(model))
    ]


def keep_start(model: Any) -> None:
    """Copy the active adapter, so that the reference is where training starts and not the bare base."""
    active = model.active_adapter
    _check(model.peft_config[active])
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if START not in model.peft_config:
        config = copy.deepcopy(model.peft_config[active])
        if hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # PiSSA, OLoRA and others would rewrite the base a second time
        model.add_adapter(START, config)
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if START in name:
            parameter.data = parameters[name.replace(START, active)].detach().clone()
        parameter.requires_grad_(name in trainable)


def switchable(model: nn.Module) -> list[nn.Module]:
    """Return the layers that hold an adapter."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    return [module for module in model.modules() if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)]


def as_reference(model: Any, layers: list[nn.Module]) -> AbstractContextManager[None]:
    """Switch the model's `switchable` layers to the starting adapter, or to none.

    peft's own switches also flip `requires_grad`, which DDP, ZeRO and FSDP2 all take to be fixed.
    """
    if START in model.peft_config:
        return all_patched(layers, "_active_adapter", [START])
    return all_patched(layers, "_disable_adapters", True)
