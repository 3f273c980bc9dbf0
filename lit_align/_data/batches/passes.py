"""Sharing rows out among forward passes, by their tokens. Every rank works out the same answer."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lit_align._core.batch import SHORTEST_SHARED, Continuations, Row
from lit_align._data.tokens.encoder import first_true
from lit_align._data.tokens.split import Split

_USUAL_GROUP = 16  # rows, which are tried as a whole first


def even_out(rows: np.ndarray, sizes: Sequence[int], split: Split, *, keep_labels: bool) -> list[list[int]]:
    """Share out a micro-step's rows, longest first to the rank with the least work, so that ranks finish together.

    Each rank gets as many rows of each label as its slice of `rows` holds. `sizes` are the slices' lengths.
    """
    labels, tokens = (split.desirable[rows] & keep_labels).astype(int), split.tokens[rows]
    room = np.zeros((2, len(sizes)), int)  # by label and rank
    np.add.at(room, (labels, np.repeat(np.arange(len(sizes)), sizes)), 1)
    work = np.zeros(len(sizes))
    rows_by_rank: list[list[int]] = [[] for _ in sizes]
    for at in np.argsort(-tokens, kind="stable"):
        rank = np.where(room[labels[at]], work, np.inf).argmin()
        rows_by_rank[rank].append(int(rows[at]))
        work[rank] += tokens[at]
        room[labels[at], rank] -= 1
    return rows_by_rank


class _Bundle(NamedTuple):
    """Rows that are not split over passes."""

    places: list[int]  # among the rows that are shared out
    tokens: int
    partners: int  # the tokens that it adds to the second pass, which scores the KL partners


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
        return sum(bundle.tokens for bundle in self._bundles(rows))

    def in_order(self) -> list[list[int]]:
        """The whole split, each pass filled before the next begins."""
        passes: list[list[int]] = []
        load = second = self.budget
        for places, tokens, partners in self._bundles(np.arange(len(self.split))):
            if max(load + tokens, second + partners) > self.budget:
                passes.append([])
                load = second = 0
            passes[-1] += places
            load, second = load + tokens, second + partners
        return list(map(sorted, passes))

    def fits(self, rows: np.ndarray, count: int) -> bool:
        """Whether `spread` keeps to the budget."""
        return all(has_room for _, _, has_room in self._fill(rows, count))

    def spread(self, rows: np.ndarray, count: int) -> list[list[int]]:
        """A step's rows in `count` passes, the fullest first, so that the ranks of a micro-step have alike ones."""
        places, loads = defaultdict[int, list[int]](list), np.zeros(count)
        for bundle, to, _ in self._fill(rows, count):
            places[to] += bundle.places
            loads[to] += bundle.tokens
        return [rows[sorted(places[to])].tolist() for to in np.argsort(-loads, kind="stable").tolist()]

    def _fill(self, rows: np.ndarray, count: int) -> Iterator[tuple[_Bundle, int, bool]]:
        """Yield each bundle with its pass, and whether that has room: longest first, to the emptiest that has.

        Where none has room, the emptiest of all takes it.
        """
        passes = [(0, to, 0) for to in range(count)]  # tokens, number and partners' tokens, the emptiest first
        for bundle in sorted(self._bundles(rows), key=lambda bundle: -bundle.tokens):
            with_room = None
            for at, (load, _, second) in enumerate(passes):
                if not load or max(load + bundle.tokens, second + bundle.partners) <= self.budget:
                    with_room = at
                    break
            load, to, second = passes.pop(with_room or 0)
            insort(passes, (load + bundle.tokens, to, second + bundle.partners))
            yield bundle, to, with_room is not None

    def _bundles(self, rows: np.ndarray) -> Iterator[_Bundle]:
        """Yield each group's rows as one bundle, or as the fewest runs of them that keep to the budget."""
        partners = self.split.partner_tokens[rows]
        if self._groups is None:
            alone = np.arange(len(rows))[:, None].tolist()
            yield from map(_Bundle, alone, (self.split.tokens[rows] + self._extra[rows]).tolist(), partners.tolist())
            return
        members: dict[int, list[int]] = {}
        for at in np.argsort(rows, kind="stable").tolist():
            members.setdefault(self._groups[rows[at]], []).append(at)
        for places in members.values():
            while run := places[: self._most_that_fit(rows[places])]:
                yield _Bundle(run, self._size(rows[run]), int(partners[run].sum()))
                del places[: len(run)]

    def _most_that_fit(self, rows: np.ndarray) -> int:
        """Return how many of the first rows fit into a pass, and at least 1. The cost follows that number."""

        def overflows(last: int) -> bool:
            run = rows[: last + 1]
            return max(self._size(run), self.split.partner_tokens[run].sum()) > self.budget

        return max(1, first_true(overflows, min(_USUAL_GROUP, len(rows)), len(rows)))

    def _size(self, rows: np.ndarray) -> int:
        key = tuple(rows.tolist())
        if key not in self._sizes:
            self._sizes[key] = tokens_of([self.split[row] for row in key]) + int(self._extra[rows].sum())
        return self._sizes[key]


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
