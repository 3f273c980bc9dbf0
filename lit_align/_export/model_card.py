"""Writes an export's model card. People upload it, so it lists only settings that are known to hold nothing private."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from lit_align._export import output_folder
from lit_align._export.config_files import ModelSource
from lit_align._models import load, lora, towers
from lit_align._models.settings import ModelSettings

_NUMBERS = ("anchor", "learning_rate", "warmup", "weight_decay", "lr_floor")
_NAMES = ("optimizer", "lr_scheduler", "quantize")
_HERE = "THIS_MODEL"
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_NOT_PLAIN = (
    "target_parameters",
    "modules_to_save",
    "trainable_token_indices",
    "use_dora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
)


def card(settings: ModelSettings, trained_with: Mapping[str, Any] | None, model: Any) -> str:
    """Return the text of README.md. `trained_with` is None for a model that was only merged or converted."""
    adapter = hasattr(model, "get_base_model")
    name, options = settings.base or (settings.policy, settings.model_kwargs)
    source = ModelSource(str(name if load.is_name(name) else getattr(name, "name_or_path", "")), options)
    header: dict[str, Any] = {"library_name": "peft" if adapter else "transformers", "tags": ["lit_align"]}
    header |= _licence(source)
    start = "a local model"
    if load.is_name(name) and not load.is_own(name) and source.find("config.json"):
        header["base_model"] = source.name
        start = f"`{source.name}`"
    if trained_with is None:
        merged = ", with an adapter merged in" if settings.base and not adapter else ""
        return f"---\n{yaml.safe_dump(header)}---\n\nThe weights of {start}{merged}, exported with lit_align.\n"
    listed = _safe_settings(trained_with)
    method = listed["loss"]["name"]
    header["tags"].append(method.lower())
    chats = bool(settings.loaded_tokenizer.chat_template)
    own_template = bool(settings.chat_template or settings.chat_template_kwargs)
    serving = _serving_advice(model if adapter else None, header.get("base_model"), own_template=own_template)
    what = "A LoRA adapter for" if adapter else "A model trained from"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# Aligned with {method}\n\n"
        f"{what} {start}, made with lit_align and these settings:\n\n"
        f"```yaml\n{yaml.safe_dump(listed, sort_keys=False)}```\n{_extent(trained_with)}\n"
        f"## Use\n\nReplace `{_HERE}` with this model's name or folder.\n\n```python\n{_usage(adapter, chats)}```\n\n"
        f"{serving}"
    )


def add_verdict(folder: Path, report: Mapping[str, Any]) -> None:
    """Add a report's verdict to the card in an export's folder, with figures and no text of any row."""
    summary = "" if "slice" in report["harms"][:1] else f" {report['summary']}"  # a slice's name comes from the rows
    output_folder.set_verdict(folder, f"**{report['verdict']}**.{summary}")
    output_folder.set_weeks(folder, report["weeks"])


def _extent(trained_with: Mapping[str, Any]) -> str:
    if not trained_with.get("steps"):
        return ""
    rows = trained_with["rows"]
    held_out = sum(count for name, count in rows.items() if name.startswith("val"))
    data = f" on {rows['train']:,} rows, with {held_out:,} more for validation" if "train" in rows else ""
    return f"\nIt was trained for {trained_with['steps']:,} steps{data}.\n"


def _usage(adapter: bool, chats: bool) -> str:
    prompt = '[{"role": "user", "content": "Hello!"}]' if chats else '"Hello"'
    needs = "  # with peft installed" if adapter else ""
    return (
        "from transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", "{_HERE}"){needs}\n'
        f'print(generate({prompt}, max_new_tokens=64)[0]["generated_text"])\n'
    )


def _fits_a_server(adapted: Any) -> bool:
    """Return whether an adapter is plain LoRA inside the model's blocks. vLLM drops or refuses any other part."""
    config = adapted.peft_config[adapted.active_adapter]
    if config.peft_type != "LORA" or config.r > max(_VLLM_RANKS) or any(getattr(config, name) for name in _NOT_PLAIN):
        return False
    ends = lora.ends(adapted)
    return not lora.carried(adapted) and not any(towers.inside(name, ends) for name in lora.exported_names(adapted))


def _serving_advice(adapted: Any, base: str | None, *, own_template: bool) -> str:
    """Return how to serve an export with vLLM. `adapted` is the model with its adapter, or None for a whole model."""
    if adapted is None:
        return f"To serve it:\n\n```bash\nvllm serve {_HERE}\n```\n"
    if not _fits_a_server(adapted):
        merge = f"lit-align export --model.policy {_HERE} --merge --output merged"
        commands = f"```bash\n{merge}\nvllm serve merged\n```\n"
        return f"A server cannot load this kind of adapter, so merge it first:\n\n{commands}"
    config = adapted.peft_config[adapted.active_adapter]
    rank = min(size for size in _VLLM_RANKS if size >= config.r)
    command = f"vllm serve {base or 'BASE_MODEL'} --enable-lora --max-lora-rank {rank} --lora-modules aligned={_HERE}"
    if getattr(config, "revision", None):
        command += f" --revision {config.revision}"
    if own_template:
        command += f" --tokenizer {_HERE} --chat-template {_HERE}/chat_template.jinja"
    return f"To serve it:\n\n```bash\n{command}\n```\n"


def _licence(start: ModelSource) -> dict[str, str]:
    """Return the licence fields of the starting model's card, which a derived model inherits."""
    path = start.find(output_folder.CARD)
    found = path and re.match(r"---\s*\n(.*?)\n---", path.read_text(encoding="utf-8", errors="replace"), re.DOTALL)
    with suppress(yaml.YAMLError, AttributeError):
        fields = yaml.safe_load(found[1]) if found else {}
        return {key: value for key, value in fields.items() if key in ("license", "license_name", "license_link")}
    return {}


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
