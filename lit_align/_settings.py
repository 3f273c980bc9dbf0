"""Constructor arguments as plain values, which is all that a checkpoint loaded with `weights_only` may hold."""

import importlib
import math
import os
from collections.abc import Mapping
from typing import Any

from lit_align._errors import UserError
from lit_align.losses import KTO, Loss, PairedLoss, UnpairedLoss
from lit_align.losses._base import arguments_of


def plain(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [plain(item) for item in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, Loss):
        return describe_loss(value)
    if hasattr(value, "to_dict"):
        return plain(value.to_dict())
    return str(value).removeprefix("torch.")


def name_of(source: Any) -> str | None:
    """None for an object, which has to be passed again when a checkpoint is loaded."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def checked_rate(learning_rate: float) -> float:
    if not 0 <= learning_rate < math.inf:
        raise UserError(f"model.learning_rate must be a finite number of 0 or more, not {learning_rate}.")
    return float(learning_rate)


def describe_loss(loss: Loss) -> dict[str, Any]:
    cls = type(loss)
    home = "lit_align.losses" if cls.__module__.startswith("lit_align.losses.") else cls.__module__
    return {"class_path": f"{home}.{cls.__qualname__}", "init_args": plain(arguments_of(loss))}


def make_loss(given: Loss | Mapping[str, Any] | None) -> Loss:
    """From a loss, from what `describe_loss` made of one, or from nothing."""
    loss = _described(given) if isinstance(given, Mapping) else KTO() if given is None else given
    if not isinstance(loss, PairedLoss | UnpairedLoss):
        raise UserError(f"model.loss must be a PairedLoss or an UnpairedLoss, such as KTO(), not {loss!r}.")
    return loss


def _described(description: Mapping[str, Any]) -> Loss:
    home, _, name = description["class_path"].rpartition(".")
    try:
        cls = getattr(importlib.import_module(home or "lit_align.losses"), name)
    except (ImportError, AttributeError) as error:
        raise UserError(f"Cannot import the loss {description['class_path']}: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Loss)):
        raise UserError(f"{description['class_path']} is not a lit_align loss.")
    return cls(**{name: _with_losses(value) for name, value in description.get("init_args", {}).items()})


def _with_losses(argument: Any) -> Any:
    """A loss's argument, which may hold other losses."""
    if isinstance(argument, list):
        return [_with_losses(item) for item in argument]
    return _described(argument) if isinstance(argument, Mapping) and "class_path" in argument else argument
