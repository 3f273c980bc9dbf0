"""What a checkpoint keeps for its export, because the run's settings alone do not decide it."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._models.load import find_file, is_name
from lit_align._models.settings import ModelSettings

# transformers passes these to every template, as null when the caller gives none.
_ALWAYS_PASSED = ("tools", "documents")


def record(settings: ModelSettings, precision: str) -> dict[str, Any]:
    """Return the precision that the model is judged in, and the template and vocabulary that its export must have."""
    template = vocabulary = None
    with suppress(UserError):  # a model that trains on a user's own token ids may have no tokenizer
        template = _with_defaults(settings.loaded_tokenizer.chat_template, settings.chat_template_kwargs or {})
        vocabulary = hash_of(settings.loaded_tokenizer.get_vocab())
    is_file = settings.chat_template is not None and os.path.isfile(settings.chat_template)
    return {"precision": precision, "chat_template": template, "template_is_file": is_file, "vocabulary": vocabulary}


def config_hash(settings: ModelSettings) -> str | None:
    """Return a hash of the starting model's config.json, or None for a model object or an adapter."""
    file = is_name(settings.policy) and find_file(settings.policy, "config.json", settings.model_kwargs)
    return hash_of(json.loads(file.read_bytes())) if file else None


def as_trained(settings: ModelSettings, hparams: Mapping[str, Any], stored: Mapping[str, Any]) -> ModelSettings:
    """Return `settings` with the template of a checkpoint's run, whatever has become of the template's file since."""
    names = ("chat_template", "chat_template_kwargs")
    given = {name: getattr(settings, name) for name in names}
    changed = {name: value for name, value in given.items() if value not in (None, hparams.get(name))}
    trained: dict[str, Any] = {name: hparams.get(name) for name in names}
    if stored["template_is_file"]:
        trained["chat_template"] = stored["chat_template"]
    settings = replace(settings, **trained | changed)
    if changed and stored["chat_template"] not in (None, record(settings, "")["chat_template"]):
        flags = " and ".join(f"model.{name}" for name in changed)
        raise UserError(f"The checkpoint was trained with another chat template than {flags} gives. Leave that out.")
    return settings


def _with_defaults(template: Any, variables: Mapping[str, Any]) -> Any:
    """Return a template that gives `variables` their trained values, unless its caller passes others."""
    if isinstance(template, dict):  # several templates, by name
        return {name: _with_defaults(text, variables) for name, text in template.items()}
    if not template:
        return template
    opening = ""
    for name, value in variables.items():
        unset = f"not {name}" if name in _ALWAYS_PASSED else f"{name} is not defined"
        if name.isidentifier() and name in template:
            opening += f"{{% if {unset} %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
    return opening + template.removeprefix(opening)


def _literal(value: Any) -> str:
    """Write a value as Jinja source."""
    if value is None:
        return "none"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
