"""Refuses adapters that cannot be scored rightly, and LoRA settings that would have no effect."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn

from lit_align._core.errors import UserError
from lit_align._models import towers

# These adapters treat each token alone, and leave the base as it is.
_KINDS = ("LORA", "IA3", "LOHA", "LOKR", "OFT", "BOFT", "HRA", "VERA", "FOURIERFT")
# The fields of a LoraConfig, by what they decide. Any other field must keep its default.
_WHERE = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_WHAT = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "use_bdlora", "bias", "lora_bias"),
    *("target_parameters", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
_NEITHER = {
    *("init_lora_weights", "loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("task_type", "peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core", "qalora_group_size"),
}
# peft applies these initializations again whenever it loads the adapter, and each rewrites the base's weights.
_REWRITE_BASE = ("pissa", "olora", "corda", "astra", "loftq")


def unsupported(config: Any) -> str | None:
    """Return the setting of an adapter that changes the computation in a way that scoring does not follow."""
    kind = getattr(config.peft_type, "value", config.peft_type)
    if kind not in _KINDS:
        return f"peft_type {kind}"
    if config.task_type not in (None, "CAUSAL_LM"):
        return f"task_type {config.task_type}"
    if kind != "LORA":
        return None
    defaults = type(config)().to_dict()
    for name, value in config.to_dict().items():
        if name not in _WHERE | _WHAT | _NEITHER and value and value != defaults[name]:
            return name
    return None


def check_adapter(config: Any, source: Any, *, into_shards: bool = False) -> None:
    """Refuse an existing adapter that cannot be scored, or that has to rewrite a base of which no rank has all."""
    if setting := unsupported(config):
        raise UserError(
            f"The adapter '{source}' has {setting}, which lit_align does not support. If peft can merge it, with "
            "merge_and_unload(), give the merged model. Otherwise start from its base, with model.lora."
        )
    start = str(getattr(config, "init_lora_weights", "")).lower()
    if into_shards and start.startswith(_REWRITE_BASE):
        raise UserError(
            f"The adapter '{source}' has init_lora_weights {start}, which ZeRO-3 and FSDP2 cannot load. Use DDP or "
            f"ZeRO-2, or merge it first:\n  lit-align export --model.policy {source} --merge --output merged"
        )


def check_base_frozen(model: Any) -> None:
    """Refuse to train a weight of the base, where the base is also the reference."""
    for name, weight in model.named_parameters():
        if weight.requires_grad and not model.peft_config.keys() & set(name.split(".")):
            raise UserError(
                f"{name} trains, and belongs to the adapter's base, so the reference would move with it. List its "
                "layer in the adapter's modules_to_save, or give model.reference."
            )


def check_targets(model: Any, given: dict[str, Any]) -> None:
    """Refuse a name in the settings of a new adapter that matches nothing. peft only asks that one of them matches."""
    config = model.peft_config[model.active_adapter]
    layers = _layers(model)
    on_parameters = model.base_model.targeted_parameter_names
    missed = {
        "target_modules": _unmatched(given.get("target_modules"), layers),
        "target_parameters": _unmatched(given.get("target_parameters"), on_parameters),
        "modules_to_save": [
            end for end in given.get("modules_to_save") or () if not any(name.endswith(end) for name in layers)
        ],
    }
    if on_parameters:  # for some families, peft itself moves the experts' names to `target_parameters`
        missed["target_modules"] = [name for name in missed["target_modules"] if name in config.target_modules]
    for setting, names in missed.items():
        if names:
            linear = sorted({name.rpartition(".")[2] for name, layer in layers.items() if _is_linear(layer)})
            raise UserError(
                f"model.lora.{setting} names {', '.join(names)}, which matches nothing in this model's text layers. "
                f"Its linear layers are {', '.join(linear)}. A mixture's experts are no layers: name their weights in "
                "target_parameters, such as [experts.down_proj, experts.gate_up_proj]."
            )


def _unmatched(targets: Any, names: Iterable[str]) -> list[str]:
    if targets is None or isinstance(targets, str):  # peft refuses a pattern that matches nothing
        return []
    return sorted(end for end in targets if not any(f".{name}".endswith(f".{end}") for name in names))


def check_same(model: Any, given: dict[str, Any]) -> None:
    """Refuse settings that contradict those of the adapter that training continues."""
    config = model.peft_config[model.active_adapter]
    differing = [name for name in sorted(given.keys() & _WHAT) if not _holds(getattr(config, name, None), given[name])]
    where = {name: given[name] for name in sorted(given.keys() & _WHERE)}
    if where and not _same_layers(model, config, where):
        differing += where
    if differing:
        name = differing[0]
        raise UserError(
            f"model.lora.{name} is {given[name]}, and the adapter that training continues has "
            f"{getattr(config, name, None)}. Set model.lora to null to continue it as it is. For a new adapter, merge "
            "this one first:\n  lit-align export --model.policy ADAPTER --merge --output merged"
        )


def _holds(stored: Any, given: Any) -> bool:
    """Return whether a stored setting has all that was given. peft adds entries for experts and tied weights."""
    if isinstance(given, dict):
        stored = getattr(stored, "__dict__", stored)
        return not given or (isinstance(stored, dict) and all(stored.get(key) == given[key] for key in given))
    if isinstance(given, list | set | tuple):
        return set(given) <= set(stored or ())
    return given is None or stored == given


def _same_layers(model: Any, config: Any, where: dict[str, Any]) -> bool:
    """Return whether the settings in `where` pick the linear layers that the adapter is on."""
    from peft.tuners.tuners_utils import check_target_module_exists

    asked = copy.copy(config)
    vars(asked).update({name: value for name, value in where.items() if value is not None})
    layers = {name: layer for name, layer in _layers(model).items() if _is_linear(layer)}

    def picked(by: Any) -> set[str]:
        return {name for name in layers if check_target_module_exists(by, name)}

    if asked.target_modules == "all-linear":
        head = model.get_output_embeddings()
        head = getattr(head, "base_layer", getattr(head, "original_module", head))
        asked.target_modules = [name for name, layer in layers.items() if layer is not head]
    if where.get("exclude_modules"):  # on top of those that lit_align excluded when it made the adapter
        plain = copy.copy(asked)
        plain.exclude_modules = config.exclude_modules
        return picked(asked) & picked(plain) == picked(config)
    return picked(asked) == picked(config)


def _layers(model: Any) -> dict[str, nn.Module]:
    """Return the modules of an adapted model's base, outside its towers, as they were before peft wrapped them."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    beside = towers.names(base)
    found: dict[str, nn.Module] = {}

    def add(module: Any, name: str) -> None:
        if isinstance(module, AuxiliaryTrainingWrapper):
            module = module.original_module
        if isinstance(module, BaseTunerLayer):
            module = module.get_base_layer()
        found[name] = module
        for child_name, child in module.named_children():
            path = f"{name}.{child_name}".removeprefix(".")
            if path not in beside:
                add(child, path)

    add(base, "")
    return found


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"  # GPT-2's name for one
