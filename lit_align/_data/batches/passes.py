"""Sharing rows out among forward passes, by their tokens. Every rank works out the same answer."""

from bisect import bisect_left
from collections.abc import Sequence
from heapq import heappop, heappush, heapreplace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lit_align._core.batch import SHORTEST_SHARED, Continuations, Row
from lit_align._data.tokens.split import Split

_USUAL_GROUP = 16  # rows, which are tried as a whole first


def even_out(rows: np.ndarray, sizes: Sequence[int], split: Split, *, keep_labels: bool) -> list[list[int]]:
    """Share out a micro-step's rows, longest first to the rank with the least work, so that ranks finish together.

    Each rank gets as many rows of each label as its slice of `rows` holds. `sizes` are the slices' lengths.
    """
    ranks = len(sizes)
    labels, tokens = (split.desirable[rows] & keep_labels).astype(int), split.tokens[rows].astype(np.int64)
    slots = np.repeat(np.arange(ranks), sizes) + ranks * labels
    room = np.bincount(slots, minlength=2 * ranks).reshape(2, ranks).tolist()
    keys = list(range(ranks))  # a rank's tokens times `ranks`, plus its number
    heaps = [[rank for rank in keys if free[rank]] for free in room]
    rows_by_rank: list[list[int]] = [[] for _ in sizes]
    by_length = np.argsort(-tokens, kind="stable")
    for row, label, work in zip(*(part[by_length].tolist() for part in (rows, labels, tokens * ranks)), strict=True):
        heap, free = heaps[label], room[label]
        while heap[0] != keys[rank := heap[0] % ranks]:  # it has taken a row of the other label since
            heapreplace(heap, keys[rank])
        rows_by_rank[rank].append(row)
        keys[rank] += work
        free[rank] -= 1
        if free[rank]:
            heapreplace(heap, keys[rank])
        else:
            heappop(heap)
    return rows_by_rank


class _Bundles(NamedTuple):
    """Some rows, in bundles that are not split over passes."""

    of_row: np.ndarray  # the number of each row's bundle
    tokens: np.ndarray  # by bundle
    partners: np.ndarray  # by bundle, the tokens that it adds to the second pass, which scores the KL partners


class Packer:
    """Fills passes of at most `budget` tokens. A longer row goes alone.

    Rows with one number in `groups`, as of a prompt or a conversation, share a pass where they fit. What they have in
    common then counts once. `extra` are the tokens of each row's unrated turn.
    """

    def __init__(self, split: Split, budget: int, groups: np.ndarray | None, extra: np.ndarray) -> None:
        self.split = split
        self.budget = budget
        self._groups, self._extra = groups, extra
        self._sizes: dict[tuple[int, ...], int] = {}  # of the bundles so far, since each epoch has many of them again

    def tokens(self, rows: np.ndarray) -> int:
        return int(self._bundles(rows).tokens.sum())

    def in_order(self) -> list[list[int]]:
        """The whole split, each pass filled before the next begins."""
        rows = np.arange(len(self.split))
        bundles, targets = self._bundles(rows), []
        count, load, second = 0, self.budget, self.budget
        for tokens, partners in zip(bundles.tokens.tolist(), bundles.partners.tolist(), strict=True):
            if max(load + tokens, second + partners) > self.budget:
                count, load, second = count + 1, 0, 0
            targets.append(count - 1)
            load, second = load + tokens, second + partners
        return _by_pass(rows, np.array(targets)[bundles.of_row], count)

    def fits(self, rows: np.ndarray, count: int) -> bool:
        """Whether `spread` keeps to the budget."""
        return self._fill(self._bundles(rows), count, strict=True) is not None

    def spread(self, rows: np.ndarray, count: int) -> list[list[int]]:
        """A step's rows in `count` passes, the fullest first, so that the ranks of a micro-step have alike ones."""
        bundles = self._bundles(rows)
        targets = self._fill(bundles, count, strict=False)
        assert targets is not None
        passes = _by_pass(rows, targets[bundles.of_row], count)
        return [passes[at] for at in np.argsort(-np.bincount(targets, bundles.tokens, count), kind="stable").tolist()]

    def _fill(self, bundles: _Bundles, count: int, *, strict: bool) -> np.ndarray | None:
        """Each bundle's pass: longest first, to the emptiest that has room.

        Where none has room, the emptiest of all takes it. With `strict`, the answer is then None.
        """
        order = np.argsort(-bundles.tokens, kind="stable")
        heap = list(range(count))  # a pass's tokens times `count`, plus its number
        seconds, budget, targets = [0] * count, self.budget, []
        for tokens, partners in zip(bundles.tokens[order].tolist(), bundles.partners[order].tolist(), strict=True):
            full: list[int] = []
            load, to = divmod(heap[0], count)
            while load and (load + tokens > budget or seconds[to] + partners > budget):
                if load + tokens > budget and not full:  # the others are fuller still
                    if strict:
                        return None
                    break
                full.append(heappop(heap))
                if not heap:
                    if strict:
                        return None
                    heap, full, to = full, [], full[0] % count
                    break
                load, to = divmod(heap[0], count)
            heapreplace(heap, heap[0] + tokens * count)
            while full:
                heappush(heap, full.pop())
            seconds[to] += partners
            targets.append(to)
        return np.array(targets)[np.argsort(order)]

    def _bundles(self, rows: np.ndarray) -> _Bundles:
        """Return each group's rows as one bundle, or as the fewest runs of them that keep to the budget."""
        partners = self.split.partner_tokens[rows].astype(np.int64)
        if self._groups is None:
            return _Bundles(np.arange(len(rows)), self.split.tokens[rows] + self._extra[rows], partners)
        members: dict[int, list[int]] = {}
        for at in np.argsort(rows, kind="stable").tolist():
            members.setdefault(self._groups[rows[at]], []).append(at)
        of_row = np.zeros(len(rows), np.int64)
        sizes: list[int] = []
        for places in members.values():
            while places:
                count = self._most_that_fit(rows[places])
                of_row[places[:count]] = len(sizes)
                sizes.append(self._size(rows[places[:count]]))
                places = places[count:]
        return _Bundles(of_row, np.array(sizes), np.bincount(of_row, partners).astype(np.int64))

    def _most_that_fit(self, rows: np.ndarray) -> int:
        """Return how many of the first rows fit into a pass, and at least 1. The cost follows that number."""

        def is_too_many(count: int) -> bool:
            return max(self._size(rows[:count]), self.split.partner_tokens[rows[:count]].sum()) > self.budget

        bound = _USUAL_GROUP
        while not is_too_many(bound):
            if bound >= len(rows):
                return len(rows)
            bound *= 2
        return max(1, bisect_left(range(1, min(bound, len(rows))), True, key=is_too_many))

    def _size(self, rows: np.ndarray) -> int:
        key = tuple(rows.tolist())
        if key not in self._sizes:
            self._sizes[key] = tokens_of([self.split[row] for row in key]) + int(self._extra[rows].sum())
        return self._sizes[key]


def _by_pass(rows: np.ndarray, targets: np.ndarray, count: int) -> list[list[int]]:
    ordered, ends = rows[np.argsort(targets, kind="stable")].tolist(), np.bincount(targets, minlength=count).cumsum()
    return [ordered[start:end] for start, end in pairwise([0, *ends.tolist()])]


def tokens_of(rows: Sequence[Row]) -> int:
    """Return the most tokens that one pass over these rows feeds."""
    continuations = Continuations(row.prompt for row in rows)
    prompts = [np.frombuffer(key, np.int32) for key in continuations.keys]
    total = len(prompts[0])
    for before, prompt in pairwise(prompts):
        shortest = min(len(before), len(prompt))
        differing = np.flatnonzero(before[:shortest] != prompt[:shortest])
        shared = differing[0] if len(differing) else shortest
        total += len(prompt) - max(shared - SHORTEST_SHARED, 0)
    replies = {
        (row.prompt.key, reply.ids.tobytes(), reply.scored.tobytes()): len(reply.ids)
        for row in rows
        for reply in row.replies
        if continuations.holder((row.prompt, reply)) is None
    }
    return int(total + sum(replies.values()))
