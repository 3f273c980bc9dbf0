"""Temporary changes to a library's objects."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_ABSENT = object()


def patched(owner: Any, name: str, value: Any) -> AbstractContextManager[None]:
    """Set an instance attribute, and leave no trace of it afterwards."""
    return all_patched([owner], name, value)


@contextmanager
def all_patched(owners: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    """Set the same attribute of several different objects, and leave no trace of it afterwards."""
    before = [(vars(owner), vars(owner).get(name, _ABSENT)) for owner in owners]
    for attributes, _ in before:
        attributes[name] = value
    try:
        yield
    finally:
        for attributes, own in before:
            if own is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = own
