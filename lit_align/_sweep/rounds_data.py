"""Divides the data of `rounds` into files: what the rounds learn from, and what judges them."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, compress
from pathlib import Path
from typing import Any

from lit_align._core import disk
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._core.stats import MIN_PROMPTS
from lit_align._data.files.reader import SOURCE_ROW
from lit_align._data.prepare import require_side_columns, uses_template, validation_splits
from lit_align._data.prompts import keys_of, read_prompts
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.families import Keys
from lit_align._data.tokens.hold_out import choose
from lit_align._data.tokens.split import Split
from lit_align._data.unrated import unrated_turns
from lit_align._generation.label_judge import as_labels, labelled_splits

PROMPTS, UNRATED, HELD_OUT = "prompts.jsonl", "unrated.jsonl", "held_out.jsonl"  # the last is written last
SLICE = "slice"  # the column that holds the value of `data.slice_by`
MOST_HELD_OUT = 200  # prompts for a judge, and at most a quarter of them
HELD_OUT_LABELS = 1 / 3  # the rater that judges learns from these alone, so it needs more

_Row = dict[str, Any]


def divide_prompts(folder: Path, settings: DataSettings, spec: BatchSpec) -> None:
    """Write the prompts to sample from, and those that no round sees."""
    prompts = read_prompts(settings, chat=uses_template(settings, spec.tokenizer), takes_images=True)
    if not prompts:
        raise UserError("data.train holds no prompts to answer.")
    table = keys_of(prompts)
    require_side_columns(settings, Keys([table]), list(prompts[0].row))
    held = choose([table], replace(settings, val_fraction=settings.val_fraction or None), MOST_HELD_OUT)
    _require_enough(int(held.sum()), len(prompts))
    sliced = list(zip(prompts, Keys([table]).side_values("slice_by"), strict=True))
    for name, mask in ((PROMPTS, ~held), (HELD_OUT, held)):
        rows = ((prompt.columns() | {SOURCE_ROW: prompt.row}, value) for prompt, value in compress(sliced, mask))
        _write(folder / name, rows)


def divide_labels(folder: Path, settings: DataSettings, spec: BatchSpec) -> None:
    """Write the labelled rows for the rater that trains, and others for the rater that judges.

    Each side also gets its unrated turns, so that the rounds keep, and check, what nobody rates.
    """
    settings = replace(settings, val=None, test=None, val_fraction=settings.val_fraction or HELD_OUT_LABELS)
    splits = labelled_splits(settings, spec)
    held = validation_splits(splits).values()
    count = sum(len(set(split.group)) for split in held)
    _require_enough(count, count + len(set(splits["train"].group)))
    unrated = unrated_turns(settings, as_labels(spec), splits)
    _write(folder / PROMPTS, _rows(splits["train"]))
    if unrated.train:
        _write(folder / UNRATED, _rows(unrated.train, label=None))
    _write(folder / HELD_OUT, chain(*map(_rows, held), _rows(unrated.held_out, label=None)))


def _require_enough(held: int, total: int) -> None:
    if held < MIN_PROMPTS:
        raise UserError(
            f"Of {total:,} different prompts, {held:,} would be held out, and a verdict needs {MIN_PROMPTS}. "
            "Give more prompts, or set data.val_fraction."
        )


def _rows(split: Split | None, **columns: None) -> Iterator[tuple[_Row, str | None]]:
    """Yield each of a split's rows, with its slice."""
    if split:
        for index, value in enumerate(Keys([split.keys]).side_values("slice_by")):
            yield split.example(index).to_trl(inline=True) | columns, value


def _write(path: Path, rows: Iterable[tuple[_Row, str | None]]) -> None:
    with disk.replacing(path) as staged, staged.open("w") as file:
        for row, value in rows:  # one at a time, since a row holds its images
            print(json.dumps(row if value is None else row | {SLICE: value}, default=str), file=file)
