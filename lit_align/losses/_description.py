"""A loss as plain values, for checkpoints and reports, and the loss that such values describe."""

import importlib
from collections.abc import Mapping
from typing import Any

from lit_align._core.errors import UserError
from lit_align._core.plain_values import plain_value
from lit_align.losses._base import Loss, PairedLoss, UnpairedLoss, arguments_of
from lit_align.losses._unpaired import KTO


def describe_loss(loss: Loss) -> dict[str, Any]:
    """Return the loss's `class_path`, and the `init_args` that make it as it is now."""
    cls = type(loss)
    home = "lit_align.losses" if cls.__module__.startswith("lit_align.losses.") else cls.__module__
    arguments = {name: _described_argument(value) for name, value in arguments_of(loss).items()}
    return {"class_path": f"{home}.{cls.__qualname__}", "init_args": arguments}


def _described_argument(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_described_argument(item) for item in value]
    return describe_loss(value) if isinstance(value, Loss) else plain_value(value)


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
