"""Settings as plain values, which is all that a checkpoint loaded with `weights_only` may hold."""

import os
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

_MOST_NAMES = 100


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


def plain_settings(value: Any) -> Any:
    """Rows in memory are described, never copied, and a function is named by its import path."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, Mapping) and len(value) <= _MOST_NAMES:
        return {str(name): plain_settings(item) for name, item in value.items()}
    if isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike) for item in value):
        return [plain_settings(item) for item in value] if len(value) <= _MOST_NAMES else f"<{len(value):,} files>"
    if isinstance(value, Sized):
        return f"<{type(value).__name__} of {len(value):,} rows>"
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}.{named.__qualname__}"
