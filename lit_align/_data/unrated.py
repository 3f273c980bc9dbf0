"""The turns of a log that nobody rated, on both sides of the hold-out: anchors for training, prompts for a report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from lit_align._core.batch import BatchSpec
from lit_align._data.formats.parser import RATED_TURNS
from lit_align._data.prepare import join, load_split
from lit_align._data.settings import DataSettings
from lit_align._data.snapshot import Snapshots, take_snapshots
from lit_align._data.tokens.encoder import tokenizer_digest
from lit_align._data.tokens.families import Keys, owners_of
from lit_align._data.tokens.split import Split
from lit_align._data.tokens.unrated import Draw

# The sample has as many turns as there are rated rows, and so many more, up to a limit.
EXTRA_TURNS, MOST_TURNS = 1000, 20_000
_HELD_OUT_OF = 4  # one in so many of the chats that have no rated turn is held out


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
    rated = np.concatenate([split.table.column("group") for split in splits.values()])
    count = min(sum(map(len, splits.values())) + EXTRA_TURNS, MOST_TURNS)
    draw = Draw(-(-count // len(snapshots)), frozenset(rated.tolist()))
    lenient = replace(settings, skip_bad_rows=True)  # the rated rows were held to the user's choice
    spec, tokenizer = replace(spec, needs_kl=False), tokenizer_digest(spec.tokenizer)
    samples = {key: load_split(snapshot, lenient, spec, tokenizer, draw) for key, snapshot in snapshots.items()}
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
