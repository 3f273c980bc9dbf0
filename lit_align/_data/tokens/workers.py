"""A function of many items, worked out on all cores and given back in order."""

import multiprocessing
import os
import pickle
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from lit_align._core.ranks import end_with_process

T = TypeVar("T")
R = TypeVar("R")

_CHUNK_ITEMS, _CHUNK_BYTES = 256, 1 << 19
CHUNKS_ALONE = 8  # a source this small is done before workers would have started
_MOST_WORKERS = 32  # one process reads for them all, and can feed no more


def worker_count() -> int:
    """Workers are forked, so that they need not import or be sent anything. That is safe on Linux only."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def in_chunks(function: Callable[[list[T]], R], items: Iterable[T]) -> Iterator[R]:
    """`function` of each run of items. It must give the same in any process, and change nothing that is read later."""
    chunks, count = _chunks(items), worker_count()
    yield from (function(chunk) for chunk, _ in islice(chunks, CHUNKS_ALONE if count > 1 else None))
    pending = deque(islice(chunks, 1))
    if not pending:
        return

    def jobs() -> Iterator[list[bytes | None]]:
        yield pending[0][1]
        for chunk in chunks:
            pending.append(chunk)
            yield chunk[1]

    # A DataLoader keeps the order, and bounds the work in flight.
    with warnings.catch_warnings(action="ignore"):
        options: Any = {"num_workers": count, "multiprocessing_context": "fork", "generator": torch.Generator()}
        results = iter(
            DataLoader(
                _Work(function), None, sampler=jobs(), collate_fn=_as_it_is, worker_init_fn=_end_with_parent, **options
            )
        )
    for result in results:
        chunk, _ = pending.popleft()
        yield function(chunk) if result is None else pickle.loads(result)


class _Work(Dataset[bytes | None]):
    """The function, in a worker. A chunk that fails there is done again by the caller, who then gets the real error."""

    def __init__(self, function: Callable[[list[Any]], Any]) -> None:
        self.function = function

    def __getitem__(self, items: list[bytes]) -> bytes | None:
        try:
            return pickle.dumps(self.function([pickle.loads(item) for item in items]))
        except Exception:
            return None


def _end_with_parent(_: int) -> None:
    """Without its parent, a worker would wait for ever to hand over its last result."""
    parent = multiprocessing.parent_process()
    assert parent is not None and parent.pid is not None
    end_with_process(parent.pid)


def _as_it_is(result: Any) -> Any:
    return result


def _chunks(items: Iterable[T]) -> Iterator[tuple[list[T], list[bytes | None]]]:
    """Runs of items, each also pickled if it can be. Their size is bounded, however large the items are."""
    chunk: list[T] = []
    pickled: list[bytes | None] = []
    size = 0
    for item in items:
        chunk.append(item)
        try:
            pickled.append(pickle.dumps(item))
        except Exception:  # a user's row may hold anything
            pickled.append(None)
        size += len(pickled[-1] or b"")
        if len(chunk) == _CHUNK_ITEMS or size >= _CHUNK_BYTES:
            yield chunk, pickled
            chunk, pickled, size = [], [], 0
    if chunk:
        yield chunk, pickled
