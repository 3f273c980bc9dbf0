"""Which rows are held out for validation."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from lit_align._core.errors import visible
from lit_align._data.tokens.split import Split


def divide(sets: Mapping[str, Split], fraction: float) -> dict[str, tuple[Split, Split | None]]:
    """Each set's training part, and its held-out part if it can spare one.

    Both keep the source's read report. Its notes and warnings are told once, with the training part.
    """
    roots = {name: _conversations(split) for name, split in sets.items()}
    held = {name: _hold_out(roots[name], split.desirable, fraction) for name, split in sets.items()}
    trained = np.concatenate([roots[name][~held[name]] for name in sets])  # what one set trains on, none holds out
    return {name: _parts(split, held[name] & ~np.isin(roots[name], trained), fraction) for name, split in sets.items()}


def _parts(whole: Split, held: np.ndarray, fraction: float) -> tuple[Split, Split | None]:
    source = visible(whole.read_report["source"])
    if not held.any():
        whole.notes.append("too few prompts to hold some out, so there is no validation")
        return whole, None
    warnings = []
    if abs(held.sum() - fraction * len(whole)) > max(fraction * len(whole) / 2, 5):
        warnings.append(
            f"data.val_fraction is {fraction:g}, and {held.mean():.0%} of {source} is held out, because a prompt's "
            "rows stay on one side and some prompts have many. Give data.val to choose the rows yourself"
        )
    note = f"{held.sum():,} of {len(whole):,} rows held out of {source}, by prompt"
    return replace(whole, rows=whole.rows[~held]), replace(
        whole, rows=whole.rows[held], notes=[note], warnings=warnings
    )


def _conversations(split: Split) -> np.ndarray:
    """For each row, the first prompt of its conversation that is some row's prompt too."""
    group, earlier = split.group, split.table.arrow["earlier"].take(split.rows)
    keys = pc.list_flatten(earlier).to_numpy()
    owners = np.repeat(np.arange(len(group)), pc.list_value_length(earlier).to_numpy())
    known = np.isin(keys, group)
    rows, first = np.unique(owners[known], return_index=True)
    roots = group.copy()
    roots[rows] = keys[known][first]
    return roots


def _hold_out(roots: np.ndarray, desirable: np.ndarray, fraction: float) -> np.ndarray:
    """A mask of about `fraction` of the rows, in whole conversations. Each label keeps a row outside it."""
    _, member, sizes = np.unique(roots, return_inverse=True, return_counts=True)
    target = round(fraction * len(roots))
    free = sizes <= max(target, len(roots) // 3)
    for label in np.unique(desirable):
        free[member[desirable == label].max()] = False
    taken = np.cumsum(sizes * free) - sizes  # before each conversation, in the order of their hashes
    return (free & (taken < target))[member]
