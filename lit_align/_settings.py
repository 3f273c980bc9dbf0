"""Constructor arguments as plain values, which is all that a checkpoint loaded with `weights_only` may hold."""

import importlib
import inspect
import os
from collections.abc import Mapping
from typing import Any

from lit_align._errors import UserError
from lit_align.losses import Loss


def plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if key != "token"}  # a secret
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if hasattr(value, "to_dict"):
        return plain(value.to_dict())
    return str(value).removeprefix("torch.")


def name_of(source: Any) -> str | None:
    """None for an object, which has to be passed again when a checkpoint is loaded."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def describe_loss(loss: Loss) -> dict[str, Any]:
    cls = type(loss)
    home = "lit_align.losses" if cls.__module__.startswith("lit_align.losses.") else cls.__module__
    arguments = {name: plain(getattr(loss, name)) for name in inspect.signature(cls).parameters if hasattr(loss, name)}
    return {"class_path": f"{home}.{cls.__qualname__}", "init_args": arguments}


def make_loss(description: Mapping[str, Any]) -> Loss:
    home, _, name = description["class_path"].rpartition(".")
    try:
        cls = getattr(importlib.import_module(home or "lit_align.losses"), name)
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot import the loss {description['class_path']}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Loss)):
        raise UserError(f"{description['class_path']} is not a lit_align loss.")
    return cls(**description.get("init_args", {}))
