"""Settings as plain values, which is all that a checkpoint loaded with `weights_only` may hold."""

import os
from collections.abc import Mapping
from typing import Any


def plain_value(value: Any) -> Any:
    """Return the value as nested lists and dicts of numbers and text."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, set):
        return plain_value(sorted(value))
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    if hasattr(value, "to_dict"):
        return plain_value(value.to_dict())
    return str(value).removeprefix("torch.")


def name_of(source: Any) -> str | None:
    """Return a name or path as text, or None for an object, which must be passed again when a checkpoint is loaded."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None
