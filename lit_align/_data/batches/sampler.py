"""Which rows each rank gets in each micro-step.

One order per (seed, epoch) serves the whole job; ranks and micro-steps take slices of it. So an optimizer step holds
the same rows however the job is spread, and the place to resume from is one number.
"""

import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from heapq import nlargest
from itertools import chain, cycle, pairwise
from typing import Literal, NamedTuple

import numpy as np
from torch.utils.data import DistributedSampler

from lit_align._core.batch import MicroStep
from lit_align._core.errors import UserError
from lit_align._data.batches.passes import Packer, even_out
from lit_align._data.tokens.split import Split

Balance = Literal["auto", "oversample", "undersample", "none"]
MOST_REPEATS = 4  # of a row of the rarer label in an epoch, under "auto", so that none is learned by heart

_EXACT_COUNTS = 64  # more micro-steps than this are found to within a 64th, which keeps planning about linear
_CANDIDATE_STEPS = 25  # by each measure of size, in the search for a run's largest pass


class StepLayout(NamedTuple):
    """How an optimizer step is spread over ranks and micro-steps."""

    batch_size: int
    world_size: int = 1
    rank: int = 0
    accumulation: int = 1
    global_batch_size: int | None = None  # with it, the accumulation is worked out, and `batch_size` only a limit
    max_tokens: int | None = None  # in a pass. With it, `batch_size` is no limit either

    @property
    def step_rows(self) -> int:
        return self.global_batch_size or self.batch_size * self.world_size * self.accumulation


@dataclass(frozen=True)
class Shuffle:
    """The order of training rows. Balanced orders alternate labels, so every slice of them is balanced too."""

    seed: int
    balance: Balance = "none"
    group_by_prompt: bool = False
    group_by_conversation: bool = False  # a whole conversation is one group

    def length(self, split: Split) -> int:
        if self.balance == "none":
            return len(split)
        desirable = int(split.desirable.sum())
        few, many = sorted((desirable, len(split) - desirable))
        return 2 * {"oversample": many, "undersample": few, "auto": min(many, MOST_REPEATS * few)}[self.balance]

    def groups(self, split: Split) -> np.ndarray | None:
        """Return a number for each row, which those that stand together share. None if no rows do."""
        if not self.group_by_prompt:
            return None
        return np.unique(split.conversation if self.group_by_conversation else split.group, return_inverse=True)[1]

    def order(self, split: Split, epoch: int) -> np.ndarray:
        """Return the rows of an epoch."""
        rng = np.random.default_rng([self.seed, epoch])
        groups = self.groups(split)
        if groups is None:
            groups = np.arange(len(split))
        place = rng.permutation(len(split))[groups]  # a random rank for each group: sorting by it gathers its rows
        if split.shares:
            return self._mixed(split, epoch, groups, place)
        if self.balance == "none":
            rows = np.arange(len(split)) if self.group_by_conversation else rng.permutation(len(split))
            return rows[np.argsort(place[rows], kind="stable")]
        smaller, larger = sorted((np.flatnonzero(~split.desirable), np.flatnonzero(split.desirable)), key=len)
        count = self.length(split) // 2
        if self.balance != "oversample":
            ring = np.random.default_rng(self.seed).permutation(larger)
            larger = ring.take(epoch * count + np.arange(count), mode="wrap")
        larger = rng.permutation(larger)
        smaller = np.concatenate([rng.permutation(smaller) for _ in range(-(-count // len(smaller)))])[:count]
        return np.stack(self._gathered(larger, smaller, groups, place), 1).ravel()

    def _gathered(
        self, first: np.ndarray, second: np.ndarray, groups: np.ndarray, place: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the equally many rows of two labels so that, when they alternate, a group's rows lie close."""
        if not self.group_by_prompt:
            return first, second
        if self.group_by_conversation:  # early turns come first, because they need only the start of their conversation
            place = balanced_places(groups, place, first, second)
            return first[np.lexsort((first, place[first]))], second[np.lexsort((second, place[second]))]
        first, second = (rows[np.argsort(place[rows], kind="stable")] for rows in (first, second))
        return first, _beside(second, place[second], place[first])

    def _mixed(self, split: Split, epoch: int, groups: np.ndarray, place: np.ndarray) -> np.ndarray:
        balanced = self.balance != "none"
        parts, labels = _mixed_places(split, self.length(split), balanced=balanced)
        kinds, wanted = 2 * split.part + (split.desirable & balanced), 2 * parts + (labels & balanced)
        order = np.empty_like(wanted)
        for kind in np.unique(wanted).tolist():
            rows, slots = np.flatnonzero(kinds == kind), wanted == kind
            order[slots] = _draw(rows, groups[rows], int(slots.sum()), epoch, [self.seed, kind])
        if balanced:
            for part in np.unique(parts):
                bad, good = (np.flatnonzero(wanted == 2 * part + label) for label in (0, 1))
                bad, good = bad[: len(good)], good[: len(bad)]
                order[good], order[bad] = self._gathered(order[good], order[bad], groups, place)
        return order


def _beside(rows: np.ndarray, have: np.ndarray, want: np.ndarray) -> np.ndarray:
    """Reorder `rows` so that as many as possible stand where their prompt is wanted. Both keys are sorted."""
    have, want = (keys * len(rows) + np.arange(len(rows)) - np.searchsorted(keys, keys) for keys in (have, want))
    result = np.empty_like(rows)
    matched, served = np.isin(have, want), np.isin(want, have)
    result[served], result[~served] = rows[matched], rows[~matched]
    return result


class StepSampler(DistributedSampler):
    """The sampler of one `MicroStep` per micro-batch: equally many on every rank, in whole optimizer steps.

    Without a `shuffle` it serves an evaluation, in the split's order and with its own `groups`. It is a
    `DistributedSampler` only so that a stock Trainer leaves it alone and tells it the epoch.
    """

    def __init__(
        self,
        split: Split,
        layout: StepLayout,
        shuffle: Shuffle | None = None,
        groups: np.ndarray | None = None,
        extra: np.ndarray | None = None,  # the tokens of each row's unrated turn
    ) -> None:
        super().__init__(split, layout.world_size, layout.rank, shuffle=False)  # type: ignore[arg-type]
        self.split, self.layout, self.shuffler = split, layout, shuffle
        self.resume_at = (0, 0)  # an epoch, and the micro-steps of it that are done
        self._groups = shuffle.groups(split) if shuffle else groups
        self._extra = np.zeros(len(split), np.int64) if extra is None else extra
        self._packer = Packer(split, layout.max_tokens, self._groups, self._extra) if layout.max_tokens else None

    def resume(self, epoch: int, done: int) -> None:
        """Start in this epoch, after so many of its micro-steps."""
        self.resume_at = (epoch, done)
        self.set_epoch(epoch)

    @property
    def skipped(self) -> int:
        return self.resume_at[1] if self.resume_at[0] == self.epoch else 0

    @property
    def steps(self) -> int:
        """The optimizer steps in an epoch."""
        if self.shuffler:
            return -(-self.shuffler.length(self.split) // self.layout.step_rows)
        return len(self._evaluation)

    def __len__(self) -> int:
        return self.steps * self.layout.accumulation

    def work_out_accumulation(self, epochs: int) -> None:
        """Take the fewest micro-steps with which every step of the first `epochs` keeps to the layout's limit."""
        ranks, count = self.layout.world_size, 1
        if self._packer is None:
            count = -(-self.layout.step_rows // (self.layout.batch_size * ranks))
        else:
            steps = chain.from_iterable(map(self._steps, range(epochs)))
            heaviest_first = sorted(steps, key=lambda rows: -int(self.split.tokens[rows].sum()))
            fitted = 0
            for rows in cycle(heaviest_first):  # after a rise all are checked again: more passes fill in another way
                while not self._packer.fits(rows, count * ranks):
                    count += 1 + count // _EXACT_COUNTS
                    fitted = 0
                fitted += 1
                if fitted == len(heaviest_first):
                    break
        self.layout = self.layout._replace(accumulation=count)

    def largest_pass(self, epochs: int, steps: int | None) -> list[int]:
        """Return the rows of the pass with the most tokens, from here to the end of `epochs` or of `steps` more steps.

        Only the steps with the most tokens, and those with the longest rows, are shared out to find it.
        """
        coming = list(chain.from_iterable(map(self._steps, range(self.epoch, max(epochs, self.epoch + 1)))))
        coming = coming[self.skipped // self.layout.accumulation :][:steps]
        tokens = self.split.tokens + self._extra
        heaviest = nlargest(_CANDIDATE_STEPS, coming, key=lambda rows: tokens[rows].sum())
        longest = nlargest(_CANDIDATE_STEPS, coming, key=lambda rows: tokens[rows].max())
        passes = [rows for step in heaviest + longest for rows in self._passes(step) if rows]
        packer = self._packer or Packer(self.split, sys.maxsize, self._groups, self._extra)
        return max(passes, key=lambda rows: packer.tokens(np.array(rows)), default=[])

    def __iter__(self) -> Iterator[MicroStep]:
        ranks, accumulation = self.layout.world_size, self.layout.accumulation
        first, begun = divmod(self.skipped, accumulation)
        worked_out = bool(self.shuffler and self.layout.global_batch_size)
        for step in (self._steps(self.epoch) if self.shuffler else self._evaluation)[first:]:
            passes = self._passes(step) if isinstance(step, np.ndarray) else step
            rows = tuple(chain.from_iterable(passes))
            passes = passes + [[]] * (ranks * accumulation - len(passes))
            for at in range(begun * ranks, len(passes), ranks):
                by_rank = tuple(map(tuple, passes[at : at + ranks]))
                yield MicroStep(
                    self.split.fingerprint, len(self.split), by_rank, len(rows), accumulation, rows, worked_out, at > 0
                )
            begun = 0

    def _steps(self, epoch: int) -> list[np.ndarray]:
        assert self.shuffler is not None
        order, size = self.shuffler.order(self.split, epoch), self.layout.step_rows
        return [order[start : start + size] for start in range(0, len(order), size)]

    @cached_property
    def _evaluation(self) -> list[list[list[int]]]:
        """The passes of each step."""
        rows, size = list(range(len(self.split))), self.layout.batch_size
        passes = self._packer.in_order() if self._packer else [rows[at : at + size] for at in rows[::size]]
        count = self.layout.world_size * self.layout.accumulation
        return [passes[at : at + count] for at in range(0, len(passes), count)]

    def _passes(self, rows: np.ndarray) -> list[list[int]]:
        """A training step's rows for each micro-step and, within that, each rank."""
        assert self.shuffler is not None
        layout, balanced = self.layout, self.shuffler.balance != "none"
        ranks, count = layout.world_size, layout.world_size * layout.accumulation
        if self._packer:
            return self._packer.spread(rows, count)
        together = self.shuffler.group_by_prompt
        if together and self.split.shares and not balanced:  # the other sets' rows stand between a prompt's
            rows = rows[np.argsort(self.split.part[rows], kind="stable")]
        ends = np.minimum(np.arange(count + 1) * layout.step_rows // count, len(rows))
        if ranks == 1 or together:
            return [rows[start:end].tolist() for start, end in pairwise(ends)]
        passes = []
        for at in range(0, count, ranks):
            sizes = np.diff(ends[at : at + ranks + 1]).tolist()
            passes += even_out(rows[ends[at] : ends[at + ranks]], sizes, self.split, keep_labels=balanced)
        return passes


def balanced_places(conversation: np.ndarray, place: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a place for each row's conversation, in an order that keeps two lists of rows level with each other.

    `first` and `second` are the rows of each label, equally many. Sorted by the result and interleaved, the rows of one
    conversation lie close together. `place` is a random order to start from.
    """
    size = conversation.max() + 1
    lean = np.bincount(conversation[first], minlength=size) - np.bincount(conversation[second], minlength=size)
    in_order = conversation[np.argsort(place, kind="stable")]
    waiting: dict[int, deque[int]] = {}  # by lean
    arrivals = deque(dict.fromkeys(in_order.tolist()))
    for number in arrivals:
        waiting.setdefault(int(lean[number]), deque()).append(number)
    places, level = np.full(size, -1), 0
    for at in range(size):
        while places[arrivals[0]] >= 0:
            arrivals.popleft()
        # While the lists are level, the next in the random order. Otherwise, the one that brings them closest.
        chosen = int(lean[arrivals[0]]) if level == 0 else min(waiting, key=lambda each: abs(level + each))
        places[waiting[chosen].popleft()] = at
        level += chosen
        if not waiting[chosen]:
            del waiting[chosen]
    return places[conversation]


def _mixed_places(split: Split, length: int, *, balanced: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the set and the label of each place in a mixture's epoch. Unless it is balanced, labels mean nothing.

    The pattern is fixed, and any run of places holds the shares. Each set fills its places from shuffle after shuffle
    of its rows, and the next epoch goes on where this one ends.
    """
    assert split.shares is not None
    leans = [0] * len(split.shares)  # 1 or -1 for a set that has only one label
    if balanced:
        labels = (split.desirable[split.part == part] for part in range(len(leans)))
        leans = [int(held.any()) - int(not held.all()) for held in labels]
    for lean, label in ((1, "desirable"), (-1, "undesirable")):
        parts = np.flatnonzero(np.equal(leans, lean))
        if (share := sum(split.shares[part] for part in parts)) > 0.5 + 1e-9:
            raise UserError(
                f"data.mix gives {share:.0%} of the rows to {' and '.join(split.part_names[part] for part in parts)}, "
                f"where all are {label}, so steps cannot be balanced. Lower that to half, or set data.balance to none."
            )
    return _pattern(tuple(round(share * 1e9) for share in split.shares), tuple(leans), length)


def require_all_drawn(split: Split, length: int, *, balanced: bool) -> None:
    """Refuse a mixture whose pattern gives no place to a set, or to one label of a set."""
    parts, labels = _mixed_places(split, length, balanced=balanced)
    for part, name in enumerate(split.part_names):
        held, drawn = np.unique(split.desirable[split.part == part]), np.unique(labels[parts == part])
        if not len(drawn):
            raise UserError(
                f"data.mix gives {name} less than one of an epoch's {length:,} rows, so it would never be trained on. "
                "Raise its share, or leave it out."
            )
        if balanced and len(drawn) < len(held):
            left_out = "undesirable" if drawn[0] else "desirable"
            raise UserError(
                f"Under data.mix, balanced steps leave no place for {name}'s {left_out} rows. Raise its share, or set "
                "data.balance to none."
            )


@lru_cache(maxsize=1)
def _pattern(weights: tuple[int, ...], leans: tuple[int, ...], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Each place goes to the set that is owed the most. Each two places hold both labels."""
    total, sets = sum(weights), [part for part, weight in enumerate(weights) if weight]
    may_follow = [[other for other in sets if not lean or leans[other] != lean] for lean in leans]
    owed, excess = [0] * len(weights), [0] * len(weights)  # rows times `total`; desirable less undesirable rows
    parts: list[int] = []
    labels: list[bool] = []
    while len(parts) < length:
        candidates = sets
        for _ in range(2):
            owed = [debt + weight for debt, weight in zip(owed, weights, strict=True)]
            parts.append(part := max(candidates, key=owed.__getitem__))
            owed[part] -= total
            candidates = may_follow[part]
        first, second = parts[-2:]
        good = (leans[first], -excess[first]) >= (leans[second], -excess[second])
        labels += [good, not good]
        excess[first] += 1 if good else -1
        excess[second] -= 1 if good else -1
    return np.array(parts[:length]), np.array(labels[:length])


def _draw(rows: np.ndarray, groups: np.ndarray, count: int, epoch: int, seed: list[int]) -> np.ndarray:
    """An epoch's `count` of `rows`. Rows of one group follow each other, and none repeats before all were drawn."""
    first, start = divmod(epoch * count, len(rows))
    groups = np.unique(groups, return_inverse=True)[1]
    rounds = [
        rows[np.argsort(np.random.default_rng([*seed, number]).permutation(len(rows))[groups], kind="stable")]
        for number in range(first, first + (start + count) // len(rows) + 1)
    ]
    return np.concatenate(rounds)[start : start + count]
