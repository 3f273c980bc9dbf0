"""Put our functions in place of a model's own, for the length of a call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch

from lit_align._core.patching import patched

_functions: ContextVar[dict[str, Callable]] = ContextVar("lit_align_stand_ins")


@cache
def stand_in(role: str) -> Callable:
    """A function that calls whichever one is `playing` this role.

    It is always the same object, and `torch.compile` does not look inside. So a compiled model keeps its graphs,
    though our functions hold another batch each time.
    """
    return torch.compiler.disable(lambda *args, **kwargs: _functions.get()[role](*args, **kwargs))


@contextmanager
def playing(role: str, function: Callable) -> Iterator[None]:
    token = _functions.set(_functions.get({}) | {role: function})
    try:
        yield
    finally:
        _functions.reset(token)


@contextmanager
def replaced(owner: Any, name: str, function: Callable, role: str) -> Iterator[None]:
    """`owner.name` calls `function`. Replacements that are active together need different roles."""
    with playing(role, function), patched(owner, name, stand_in(role)):
        yield
