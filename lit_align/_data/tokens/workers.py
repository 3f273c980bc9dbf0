"""A function of many items, worked out on all cores and given back in order."""

import multiprocessing
import os
import pickle
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeVar

from lit_align._core.ranks import end_with_process

T = TypeVar("T")
R = TypeVar("R")

_CHUNK_ITEMS, _CHUNK_BYTES = 256, 1 << 19
CHUNKS_ALONE = 8  # a source this small is done before workers would have started
_MOST_WORKERS = 32  # one process reads for them all, and can feed no more
_in_worker: list[Callable[[list[Any]], Any]] = []  # its function, which may hold what cannot be pickled


def worker_count() -> int:
    """Workers are forked, so that they need not import or be sent anything. That is safe on Linux only."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def in_chunks(function: Callable[[list[T]], R], items: Iterable[T]) -> Iterator[R]:
    """`function` of each run of items. It must give the same in any process, and change nothing that is read later."""
    chunks, count = _chunks(items), worker_count()
    yield from map(function, islice(chunks, CHUNKS_ALONE if count > 1 else None))
    pending: deque[tuple[list[T], Future[R]]] = deque()

    def oldest() -> R:
        """Return the next result. A chunk that failed in a worker is done again here, and gives the real error."""
        chunk, result = pending.popleft()
        return function(chunk) if result.exception() else result.result()

    if first := next(chunks, None):
        with ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (function, os.getpid())) as pool:
            for chunk in chain([first], chunks):
                pending.append((chunk, pool.submit(_work, chunk)))
                if len(pending) > 2 * count:
                    yield oldest()
            while pending:
                yield oldest()


def _start(function: Callable[[list[Any]], Any], parent: int) -> None:
    _in_worker.append(function)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the pool ends its workers so, if one of them dies
    end_with_process(parent)


def _work(chunk: list[Any]) -> Any:
    return _in_worker[0](chunk)


def _chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """Yield runs of items whose size is bounded, however large the items are."""
    chunk: list[T] = []
    size = 0
    for item in items:
        chunk.append(item)
        with suppress(Exception):  # a user's row may hold anything
            size += len(pickle.dumps(item))
        if len(chunk) == _CHUNK_ITEMS or size >= _CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
