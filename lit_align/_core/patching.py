"""Temporary changes to a library's objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute, and leave no trace of it afterwards."""
    attributes = vars(owner)
    had_own = name in attributes
    before = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had_own:
            attributes[name] = before
        else:
            del attributes[name]
