"""Writes an export's model card. People upload it, so it lists only settings that are known to hold nothing private."""

import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from lit_align._export.config_files import ModelSource
from lit_align._models import load
from lit_align._models.settings import ModelSettings

_NUMBERS = ("learning_rate", "warmup", "weight_decay", "lr_floor")
_NAMES = ("optimizer", "lr_scheduler", "quantize")


def card(settings: ModelSettings, trained_with: Mapping[str, Any] | None, *, adapter: bool) -> str:
    """Return the text of README.md. `trained_with` is None for a model that was only merged or converted."""
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["lit_align"]}
    start = "a local model"
    if hub_name := _hub_name(settings):
        header["base_model"] = hub_name
        start = f"`{hub_name}`"
    if trained_with is None:
        merged = ", with an adapter merged in" if settings.base and not adapter else ""
        return f"---\n{yaml.safe_dump(header)}---\n\nThe weights of {start}{merged}, exported with lit_align.\n"
    listed = _safe_settings(trained_with)
    method = listed["loss"]["name"]
    header["tags"].append(method.lower())
    what = "A LoRA adapter for" if adapter else "A model trained from"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# Aligned with {method}\n\n"
        f"{what} {start}, made with lit_align and these settings:\n\n"
        f"```yaml\n{yaml.safe_dump(listed, sort_keys=False)}```\n"
    )


def _hub_name(settings: ModelSettings) -> str | None:
    """Return the starting model's name on the Hub, or None for a folder or an object."""
    name, options = settings.base or (settings.policy, settings.model_kwargs)
    if not load.is_name(name) or os.path.exists(name):
        return None
    return str(name) if ModelSource(str(name), options).find("config.json") else None


def _safe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    listed: dict[str, Any] = {"loss": _safe_loss(settings["loss"])}
    listed |= _numbers({name: settings.get(name) for name in _NUMBERS})
    for name in _NAMES:
        # An optimizer or a schedule is described by its name and then its arguments, which may be anything.
        if found := re.match(r"\w+(?= |$)", str(settings.get(name) or "")):
            listed[name] = found[0]
    if settings.get("lora") is not None:
        listed["lora"] = _numbers(settings["lora"])
    return listed


def _safe_loss(loss: Mapping[str, Any]) -> dict[str, Any]:
    """Return a loss's name and numbers. Text is listed only for our own losses, where it is one of a few choices."""
    home, _, name = loss["class_path"].rpartition(".")
    arguments = loss.get("init_args", {})
    if home != "lit_align.losses":
        return {"name": name} | _numbers(arguments)
    return {"name": name} | {key: _safe_argument(value) for key, value in arguments.items() if value is not None}


def _safe_argument(value: Any) -> Any:
    if isinstance(value, list):
        return [_safe_argument(item) for item in value]
    return _safe_loss(value) if isinstance(value, Mapping) and "class_path" in value else value


def _numbers(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if isinstance(value, int | float)}
