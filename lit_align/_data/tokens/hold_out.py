"""What is held out. `choose` decides it for every command, and a run stores a record of the result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from lit_align._checkpoint.format import HoldOutRecord
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.families import Keys, conversations, families, parted_at_greetings, reply_links
from lit_align._data.tokens.split import Split

# By default a tenth of the prompts is held out, within these bounds, and never more than a quarter.
FEWEST_PROMPTS, MOST_PROMPTS = 200, 1000
_RECORDED = ("hold_out_rule", "val_fraction", "hold_out_by", "hold_out_latest", "max_length")


def choose(sets: Sequence[pa.Table], settings: DataSettings, most: int = MOST_PROMPTS) -> np.ndarray:
    """Return a mask of the rows to hold out, of all sets in turn. Each table has `Keys.COLUMNS`."""
    keys = Keys(sets)
    if settings.hold_out_rule == "whole":
        family = parted_at_greetings(keys, families(keys, conversations(keys)))
    else:
        family = np.concatenate([conversations(Keys([table])) for table in sets])
        if settings.hold_out_rule == "copies":
            family = families(keys, family)
    held = np.concatenate(
        [_take(Keys([table]), family[keys.set == at], settings, most) for at, table in enumerate(sets)]
    )
    return held & ~np.isin(family, family[~held])  # what one set trains on, none holds out


def divide(sets: Mapping[str, Split], settings: DataSettings) -> tuple[dict[str, Split], dict[str, Split]]:
    """Return the sets' training parts, and under "val" in place of "train" the held-out parts that they can spare.

    Each part keeps its source's read report, whose notes and warnings go with the training part.
    """
    tables = [split.keys for split in sets.values()]
    keys, chosen = Keys(tables), choose(tables, settings)
    train, val = {}, {}
    for at, (name, whole) in enumerate(sets.items()):
        held = chosen[keys.set == at]
        if held.any():
            train[name] = replace(whole, rows=whole.rows[~held])
            val["val" + name.removeprefix("train")] = _held_out(whole, held, keys["alike"][~chosen], settings)
        else:
            note = "too few prompts to hold some out, so there is no validation"
            train[name] = replace(whole, notes=[*whole.notes, note])
    return train, val


def trained_on(held_out: Split, training: Sequence[Split]) -> np.ndarray:
    """Return which held-out rows have a reply that is trained on, behind the same prompt or a near copy."""
    boundary = sum(map(len, training))
    found = np.zeros(len(held_out), bool)
    for keys, rows in reply_links(Keys([split.keys for split in (*training, held_out)])):
        is_held = rows >= boundary
        found[rows[is_held][np.isin(keys[is_held], keys[~is_held])] - boundary] = True
    return found


def record_of(splits: Mapping[str, Split], settings: DataSettings, spec: BatchSpec) -> HoldOutRecord:
    """Return what lets `compare` hold out the same prompts again, and know that it did. It holds nothing of a row."""
    prompts = {
        name: np.unique(split.group).tolist() for name, split in splits.items() if name.startswith(("train", "val"))
    }
    return HoldOutRecord(
        settings={name: getattr(settings, name) for name in _RECORDED},
        paired=spec.paired,
        supervised=spec.supervised,
        prompts={name: len(keys) for name, keys in prompts.items()},
        digest=hash_of(prompts),
    )


def _held_out(whole: Split, held: np.ndarray, trained: np.ndarray, settings: DataSettings) -> Split:
    """Return a set's held-out part. `trained` are the hashes of the prompts that any set trains on."""
    source, fraction = visible(whole.read_report["source"]), settings.val_fraction
    warnings = []
    if fraction and abs(held.sum() - fraction * len(whole)) > max(fraction * len(whole) / 2, 5):
        warnings.append(
            f"data.val_fraction is {fraction:g}, and {held.mean():.0%} of {source} is held out, because a prompt's "
            "rows stay on one side and some prompts have many. Give data.val to choose the rows yourself"
        )
    how = visible(settings.hold_out_by or "prompt") + (", the latest" if settings.hold_out_latest else "")
    note = f"{held.sum():,} of {len(whole):,} rows held out of {source}, by {how}"
    seen = whole.rows[held & np.isin(whole.column("alike"), trained)]  # a greeting stands on both sides
    return replace(whole, rows=whole.rows[held], notes=[note], warnings=warnings, seen=seen)


def _take(keys: Keys, family: np.ndarray, settings: DataSettings, most: int) -> np.ndarray:
    """Return a mask of one set's rows to hold out, in whole families. Each label keeps a row outside it."""
    _, member, sizes = np.unique(family, return_inverse=True, return_counts=True)
    fraction = settings.val_fraction
    if fraction is None:
        fraction = min(0.25, np.clip(len(sizes) / 10, FEWEST_PROMPTS, most) / len(sizes))
    if settings.hold_out_latest:
        latest_first = np.argsort(-_first_times(keys, member, len(sizes), settings), kind="stable")
        member, sizes = np.argsort(latest_first)[member], sizes[latest_first]
    target = round(fraction * len(family))
    free = sizes <= max(target, len(family) // 3)
    for label in np.unique(keys["desirable"]):
        free[member[keys["desirable"] == label].max()] = False
    taken = np.cumsum(sizes * free) - sizes  # before each family, in the order of their hashes or times
    return (free & (taken < target))[member]


def _first_times(keys: Keys, member: np.ndarray, count: int, settings: DataSettings) -> np.ndarray:
    """Return the time at which each family began."""
    times = keys.side_values("hold_out_latest")
    if None in times:
        column, record = settings.hold_out_latest, keys["record"][times.index(None)] + 1
        raise UserError(f"Row {record:,} of data.train has no time in {column!r}, which data.hold_out_latest needs.")
    first = np.full(count, np.inf)
    np.minimum.at(first, member, times)
    return first
