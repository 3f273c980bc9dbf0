"""Which rows are held out for validation, and which given ones were trained on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.split import Split

# By default a tenth of the prompts is held out, within these bounds, and never more than a quarter.
FEWEST_PROMPTS, MOST_PROMPTS = 200, 1000
_FIXED_QUESTION = 0.2  # a question that a larger share of the rows asks is a task, and its system turn is the input

Links = Iterator[tuple[np.ndarray, np.ndarray]]  # keys, and the row of each. Rows that share a key belong together


def divide(sets: Mapping[str, Split], settings: DataSettings) -> dict[str, tuple[Split, Split | None]]:
    """Return each set's training part, and its held-out part if it can spare one."""
    splits = list(sets.values())
    starts = np.cumsum([len(split) for split in splits])[:-1]
    families = dict(zip(sets, np.split(_families(splits, settings), starts), strict=True))
    held = {name: _choose(split, families[name], settings) for name, split in sets.items()}
    trained = np.concatenate([families[name][~held[name]] for name in sets])  # what one set trains on, none holds out
    return {
        name: _parts(split, held[name] & ~np.isin(families[name], trained), settings) for name, split in sets.items()
    }


def trained_on(held_out: Split, training: Sequence[Split]) -> np.ndarray:
    """Return which held-out rows have a reply that is trained on, behind the same prompt or a near copy."""
    boundary = sum(map(len, training))
    found = np.zeros(len(held_out), bool)
    for keys, rows in _same_replies([*training, held_out]):
        is_held = rows >= boundary
        found[rows[is_held][np.isin(keys[is_held], keys[~is_held])] - boundary] = True
    return found


def _parts(whole: Split, held: np.ndarray, settings: DataSettings) -> tuple[Split, Split | None]:
    """Return both parts. Each keeps the source's read report, whose notes and warnings go with the training part."""
    source, fraction = visible(whole.read_report["source"]), settings.val_fraction
    if not held.any():
        return replace(whole, notes=[*whole.notes, "too few prompts to hold some out, so there is no validation"]), None
    warnings = []
    if fraction and abs(held.sum() - fraction * len(whole)) > max(fraction * len(whole) / 2, 5):
        warnings.append(
            f"data.val_fraction is {fraction:g}, and {held.mean():.0%} of {source} is held out, because a prompt's "
            "rows stay on one side and some prompts have many. Give data.val to choose the rows yourself"
        )
    how = visible(settings.hold_out_by or "prompt") + (", the latest" if settings.hold_out_latest else "")
    note = f"{held.sum():,} of {len(whole):,} rows held out of {source}, by {how}"
    held_out = replace(whole, rows=whole.rows[held], notes=[note], warnings=warnings)
    return replace(whole, rows=whole.rows[~held]), held_out


def _families(splits: Sequence[Split], settings: DataSettings) -> np.ndarray:
    """Return a number for each row. Rows that must stay on one side share theirs."""
    family = np.concatenate([split.conversation for split in splits])
    everyone = np.arange(len(family))
    links = [(family.copy(), everyone), (np.concatenate([split.column("alike") for split in splits]), everyone)]
    links += _same_replies(splits)
    if settings.hold_out_by:
        owners = [value for split in splits for value in split.side_values("hold_out_by")]
        named = [row for row, owner in enumerate(owners) if owner is not None]
        links.append((np.array([int(hash_of(owners[row])[:14], 16) for row in named]), np.array(named, np.int64)))
    links = [(np.unique(keys, return_inverse=True)[1], rows) for keys, rows in links]
    while True:  # each row takes the lowest number that it is linked to
        before = family.copy()
        for key, rows in links:
            lowest = np.full(len(key), np.iinfo(np.int64).max)
            np.minimum.at(lowest, key, family[rows])
            np.minimum.at(family, rows, lowest[key])
        if np.array_equal(before, family):
            return family


def _same_replies(splits: Sequence[Split]) -> Links:
    """Yield links between equal replies: to near copies of a prompt, and to one question under any system turn."""
    alike, question = (np.concatenate([split.column(name) for split in splits]) for name in ("alike", "question"))
    starts = np.cumsum([0, *map(len, splits)])
    columns = [split.list_column("answers") for split in splits]
    answers = np.concatenate([answers for answers, _ in columns])
    rows = np.concatenate([start + owners for start, (_, owners) in zip(starts, columns, strict=False)])
    yield 3 * alike[rows] + answers, rows
    _, which, counts = np.unique(question, return_inverse=True, return_counts=True)
    is_rare = (counts[which] <= _FIXED_QUESTION * len(question))[rows]
    yield (3 * question[rows] + answers)[is_rare], rows[is_rare]


def _choose(split: Split, family: np.ndarray, settings: DataSettings) -> np.ndarray:
    """Return a mask of the rows to hold out, in whole families. Each label keeps a row outside it."""
    _, member, sizes = np.unique(family, return_inverse=True, return_counts=True)
    fraction = settings.val_fraction
    if fraction is None:
        fraction = min(0.25, np.clip(len(sizes) / 10, FEWEST_PROMPTS, MOST_PROMPTS) / len(sizes))
    if settings.hold_out_latest:
        latest_first = np.argsort(-_first_times(split, member, len(sizes), settings), kind="stable")
        member, sizes = np.argsort(latest_first)[member], sizes[latest_first]
    target = round(fraction * len(family))
    free = sizes <= max(target, len(family) // 3)
    for label in np.unique(split.desirable):
        free[member[split.desirable == label].max()] = False
    taken = np.cumsum(sizes * free) - sizes  # before each family, in the order of their hashes or times
    return (free & (taken < target))[member]


def _first_times(split: Split, member: np.ndarray, count: int, settings: DataSettings) -> np.ndarray:
    """Return the time at which each family began."""
    times = split.side_values("hold_out_latest")
    if None in times:
        column, row = settings.hold_out_latest, split[times.index(None)].source
        raise UserError(visible(f"{row} has no time in {column!r}, which data.hold_out_latest needs in every row."))
    first = np.full(count, np.inf)
    np.minimum.at(first, member, times)
    return first
