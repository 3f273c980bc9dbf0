"""Groups items into forward passes that keep to a budget of tokens."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")


def pack(items: Iterable[T], budget: int, pieces: Callable[[T], Mapping[Hashable, int]]) -> Iterator[list[T]]:
    """Yield runs of items, each as long as the budget allows. An item that exceeds it goes alone.

    `pieces` gives the length of each part of an item, by a key. A part that a run already holds costs nothing more.
    """
    run: list[T] = []
    held: set[Hashable] = set()
    total = 0
    for item in items:
        own = pieces(item)
        cost = sum(length for key, length in own.items() if key not in held)
        if run and total + cost > budget:
            yield run
            run, held, total = [], set(), 0
            cost = sum(own.values())
        run.append(item)
        held.update(own)
        total += cost
    if run:
        yield run


def pack_padded(lengths: list[int], budget: int) -> Iterator[list[int]]:
    """Yield the indices of each padded batch. Rows of like length go together, so that at most half is padding."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        width = lengths[index]
        if batch and (width * (len(batch) + 1) > budget or width > 2 * lengths[batch[0]]):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
