"""The turns of a log that nobody rated, on both sides of the hold-out: anchors for training, prompts for a report."""

import heapq
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
import xxhash

from lit_align._core.batch import BatchSpec, Row
from lit_align._data.files.reader import Reader, Record
from lit_align._data.formats.columns import Seen
from lit_align._data.formats.example import Example, is_scored
from lit_align._data.formats.parser import RATED_TURNS, Parser
from lit_align._data.prepare import join, load_split
from lit_align._data.settings import DataSettings
from lit_align._data.snapshot import Snapshots, take_snapshots
from lit_align._data.tokens.build import Builder, Placed
from lit_align._data.tokens.encoder import Encoder
from lit_align._data.tokens.families import Keys, TextKeys, owners_of
from lit_align._data.tokens.split import Split
from lit_align._data.tokens.store import Write
from lit_align._data.tokens.workers import in_chunks

# The sample has as many turns as there are rated rows, and so many more, up to a limit.
EXTRA_TURNS, MOST_TURNS = 1000, 20_000
_HELD_OUT_OF = 4  # one in so many of the chats that have no rated turn is held out
MOST_OF_A_RECORD = 16  # turns, so that a few long chats do not fill the sample
EVERY = 4  # training rows for each anchor, so that the cost follows the rated rows


class Unrated(NamedTuple):
    """Rows of one unrated turn each. A side that has no rows is None."""

    train: Split | None
    held_out: Split | None


def unrated_turns(
    settings: DataSettings, spec: BatchSpec, splits: Mapping[str, Split], snapshots: Snapshots | None = None
) -> Unrated:
    """Return a sample of the unrated turns in all sources. `splits` are their rated rows, as `prepare` gave them."""
    splits = {name: split for name, split in splits.items() if name != "predict"}
    if not any(map(_may_have_unrated_turns, splits.values())):
        return Unrated(None, None)
    snapshots = take_snapshots(settings, snapshots)
    rated = set(np.concatenate([split.table.column("group") for split in splits.values()]).tolist())
    count = min(sum(map(len, splits.values())) + EXTRA_TURNS, MOST_TURNS)
    turns = -(-count // len(snapshots))
    builder = partial(UnratedBuilder, turns=turns, rated=rated)
    lenient = replace(settings, skip_bad_rows=True)  # the rated rows were held to the user's choice
    spec, drawn_by = replace(spec, needs_kl=False), [turns, sorted(rated)]
    samples = {key: load_split(snapshot, lenient, spec, builder, drawn_by) for key, snapshot in snapshots.items()}
    sample = replace(join(samples, None), notes=[], warnings=[])
    if not len(sample):
        return Unrated(None, None)
    may_train = np.array([key.startswith("train") for key in samples])[sample.part]
    sides = _sides(Keys([sample.keys]), may_train, splits)
    return Unrated(*(replace(sample, rows=sample.rows[side]) if side.any() else None for side in sides))


def _may_have_unrated_turns(split: Split) -> bool:
    """Return False for single exchanges that are all rated, which need no second reading."""
    report = split.read_report
    has_history = pc.max(pc.list_value_length(split.table.arrow["earlier"])).as_py() > 1
    return has_history or "unrated" in report["dropped"] or RATED_TURNS in report["format"]


def _sides(turns: Keys, may_train: np.ndarray, splits: Mapping[str, Split]) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the turns to train on and to hold out. One with ties to rated rows of both is in neither."""
    empty = [next(iter(splits.values())).keys[:0]]
    trained = Keys([split.keys for name, split in splits.items() if name == "train"] or empty)
    held = Keys([split.keys.filter(~split.trained_on) for name, split in splits.items() if name != "train"] or empty)
    shared = np.intersect1d(_prompts(trained), _prompts(held))  # such as a greeting, which ties nothing
    by_train = _tied(turns, trained, shared) | np.isin(turns["group"], shared)
    by_held = _tied(turns, held, shared) | ~may_train
    drawn = _drawn(turns, shared, held.side_values("hold_out_latest"))
    train = ~by_held & (by_train | ~drawn)
    held_out = ~by_train & (by_held | drawn)
    return train, held_out & ~np.isin(turns["alike"], turns["alike"][train])


def _prompts(keys: Keys) -> np.ndarray:
    """Return the hashes of the rows' prompts, and of the earlier prompts of their conversations."""
    return np.concatenate([keys["group"], keys.items("earlier")[0]])


def _tied(turns: Keys, rated: Keys, shared: np.ndarray) -> np.ndarray:
    """Return which turns have a conversation, a near copy of their prompt or a user in common with the rated rows."""
    tied = np.isin(turns["alike"], rated["alike"])
    prompts, rows = turns.items("earlier")
    tied[rows[np.isin(prompts, np.setdiff1d(_prompts(rated), shared))]] = True
    owners, rows = owners_of(turns)
    tied[rows[np.isin(owners, owners_of(rated)[0])]] = True
    return tied


def _drawn(turns: Keys, shared: np.ndarray, held_times: Sequence[float | None]) -> np.ndarray:
    """Return which turns are held out if nothing ties them: the latest, or else some users' or conversations'."""
    if times := [time for time in held_times if time is not None]:
        return np.array(turns.side_values("hold_out_latest"), float) >= min(times)
    lots = turns["group"].copy()
    prompts, rows = turns.items("earlier")
    own = ~np.isin(prompts, shared)
    with_own, first = np.unique(rows[own], return_index=True)
    lots[with_own] = prompts[own][first]
    owners, rows = owners_of(turns)
    lots[rows] = owners
    return lots % _HELD_OUT_OF == 0


class UnratedBuilder(Builder):
    """Writes a sample of so many unrated `turns` to the token cache. Only the records that are drawn are tokenized.

    `rated` are the hashes of the prompts that have a rated reply, and so are left out. The parser reads for prompts.
    """

    def __init__(self, reader: Reader, parser: Parser, encoder: Encoder, *, turns: int, rated: set[int]) -> None:
        super().__init__(reader, parser, encoder)
        self._turns, self._rated = turns, rated

    def build(self, write: Write) -> dict[str, Any]:
        """Write the sample, and return its counts. A turn that cannot be used is no error, and there may be none."""
        seen = Seen()
        sample = self._sample(seen)
        self.parser.learned.require_current(seen)
        for part in in_chunks(self._tokenize, sample):
            write(part.rows)
            seen.update(part.seen)
        return self._counts(seen, left_out=[])

    def _sample(self, seen: Seen) -> list[Placed]:
        """Return the turns of the records with the highest lots, in the source's order."""
        drawn: list[tuple[int, list[Placed]]] = []  # a heap, by each record's lot
        total = 0
        for record in self.reader:
            lot = xxhash.xxh3_64_intdigest(str(record.place.record).encode())
            if total >= self._turns and lot < drawn[0][0]:
                continue
            with self.reader.at(record.place, seen):
                if turns := self._turns_of(record, seen):
                    heapq.heappush(drawn, (lot, turns))
                    total += len(turns)
            while drawn and total - len(drawn[0][1]) >= self._turns:
                total -= len(heapq.heappop(drawn)[1])
        return sorted((turn for _, turns in drawn for turn in turns), key=lambda turn: turn.place.record)

    def _turns_of(self, record: Record, seen: Seen) -> list[Placed]:
        """Return some of a record's unrated turns, one for each prompt."""
        hashes = TextKeys()
        turns: dict[int, Placed] = {}
        for place, item, _ in self._found(record, seen):
            for example in _single_turns(item) if isinstance(item, Example) else ():
                prompt = hashes.of(example)["group"]
                if prompt not in self._rated and not self._why_dropped(example):
                    turns.setdefault(prompt, Placed(place, example))
        kept = set(random.Random(record.place.record).sample(list(turns), min(len(turns), MOST_OF_A_RECORD)))
        return [turn for prompt, turn in turns.items() if prompt in kept]


def _single_turns(example: Example) -> Iterator[Example]:
    """Yield each of the assistant's turns that follows a question, as the reply to all turns before it."""
    example = example._replace(completions=example.completions[:1], desirable=True)
    if not example.is_chat:
        yield example
        return
    turns = example.prompt + example.completions[0]
    asked = False
    for at, turn in enumerate(turns):
        asked = asked or turn["role"] == "user"
        if asked and is_scored(turn):
            ended = example.ended or at + 1 < len(turns)
            yield example._replace(prompt=turns[:at], completions=([turn],), turn=at, ended=ended)


class Anchors:
    """The unrated turns that a run trains on. Each goes with its row, so no layout or resume changes a step."""

    def __init__(self, train: Split, unrated: Split) -> None:
        self.fingerprint = unrated.fingerprint
        self._unrated = unrated
        self._chosen = np.random.default_rng(0).permutation(len(unrated))[: -(-len(train) // EVERY)]
        self.tokens = np.zeros(len(train), np.int64)  # that each training row brings with it
        self.tokens[: EVERY * len(self._chosen) : EVERY] = unrated.tokens[self._chosen]

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Row:
        return self._unrated[int(self._chosen[index])]

    def of(self, rows: Iterable[int]) -> list[Row]:
        """Return the turns that go with some training rows."""
        return [self[row // EVERY] for row in rows if self.tokens[row]]
