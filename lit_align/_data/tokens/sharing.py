"""Stores once what a row's prompt has in common with the row before, so that a conversation takes linear room."""

from collections.abc import Sequence
from typing import Any

_BLOCK = 512


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the number of items at the start of two lists that are equal."""
    limit = min(len(first), len(second))
    if first is second:
        return limit
    at = 0
    for size in (_BLOCK, 16, 1):
        while at + size <= limit and first[at : at + size] == second[at : at + size]:
            at += size
    return at


class Prefixes:
    """Finds, for each list of a series, the earlier one that stores the items that it starts with."""

    def __init__(self, fewest: int) -> None:
        self._fewest = fewest  # items that are worth a reference
        self._last: Sequence[Any] = ()
        self._count = 0
        self._holders: list[tuple[int, int]] = []  # of the last list's items: a number, and the first that it stores

    def add(self, items: Sequence[Any]) -> tuple[int, int]:
        """Return how many lists back the holder lies, and how many items come from there. Both may be 0."""
        shared = common_length(items, self._last)
        if shared < self._fewest:
            shared = 0
        while self._holders and self._holders[-1][1] >= shared:
            self._holders.pop()
        back = self._count - self._holders[-1][0] if shared else 0
        self._holders.append((self._count, shared))
        self._last = items
        self._count += 1
        return back, shared
