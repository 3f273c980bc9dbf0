"""The held-out rows that a report rests on, with their slices."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lit_align._core.batch import BatchSpec, Row
from lit_align._core.errors import UserError
from lit_align._data.formats.example import Example
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.families import Keys, copies
from lit_align._data.tokens.split import Split
from lit_align._report.options import Options

NO_VALUE = "(none)"
_MOST_SLICES_IN_FULL = 8  # with more slices than this, they share the default number of rows


def slices_by(keys: Keys) -> dict[str, np.ndarray]:
    """Return a mask of the rows for each value of `data.slice_by`."""
    values = np.array([value or NO_VALUE for value in keys.side_values("slice_by")])
    return {value: values == value for value in np.unique(values).tolist()}


class HeldOut:
    """Several splits, one after another."""

    def __init__(self, splits: Mapping[str, Split], slice_by: str | None = None) -> None:
        parts = list(splits.values())
        self._rows = [(split, index) for split in parts for index in range(len(split))]
        self.fingerprints = [split.fingerprint for split in parts]
        keys = Keys([split.keys for split in parts])
        self.group = copies(keys)  # near copies of a prompt count, and are resampled, as one
        self.desirable = keys["desirable"]
        self.trained_on = np.concatenate([split.trained_on for split in parts])
        sets = np.repeat([name.partition("/")[2] for name in splits], [len(split) for split in parts])
        self.slices = {str(name): sets == name for name in dict.fromkeys(sets) if name}  # each is a mask of the rows
        self.stratum = np.unique(sets, return_inverse=True)[1]
        if slice_by:
            masks = slices_by(keys)
            for value, mask in masks.items():
                self.slices[f"{slice_by}={value}" if value in self.slices else value] = mask
            self.stratum = self.stratum * len(masks) + np.argmax(list(masks.values()), 0)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Row:
        split, at = self._rows[index]
        return split[at]

    def example(self, index: int) -> Example:
        split, at = self._rows[index]
        return split.example(at)

    def source_rows(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        """Return the rows as their source has them, with all columns."""
        places = [(split, split.origin(at)["record"]) for split, at in map(self._rows.__getitem__, indices)]
        found = {}
        for split in dict.fromkeys(split for split, _ in places):
            assert split.source_rows is not None
            found[split] = split.source_rows({record for owner, record in places if owner is split})
        return [found[split][record] for split, record in places]

    def in_turns(self, rows: np.ndarray) -> np.ndarray:
        """Return an order of `rows` whose start covers many prompts, of every stratum, with two rows for each."""
        prompt = np.unique(self.group[rows], return_inverse=True)[1]
        shuffled = np.random.default_rng(0).permutation(prompt.max() + 1)[prompt]
        place = np.zeros(len(rows), np.int64)  # of the row's prompt among its stratum's
        for stratum in np.unique(self.stratum[rows]):
            mask = self.stratum[rows] == stratum
            place[mask] = np.unique(shuffled[mask], return_inverse=True)[1]
        by_prompt = np.argsort(prompt, kind="stable")
        within = np.empty_like(place)
        within[by_prompt] = np.arange(len(rows)) - np.searchsorted(prompt[by_prompt], prompt[by_prompt])
        return np.lexsort((within, shuffled, place, within // 2))

    def rows_for(self, ordered: np.ndarray, prompts: int) -> int:
        """Return how many rows, in the order of `in_turns`, cover about so many prompts of each stratum."""
        prompts *= min(len(np.unique(self.stratum)), _MOST_SLICES_IN_FULL)
        firsts = np.sort(np.unique(self.group[ordered], return_index=True)[1])
        return int(firsts[prompts]) if prompts < len(firsts) else 2 * prompts


class Shared(NamedTuple):
    """Some held-out rows, as each model's split numbers them. Two tokenizers may drop different rows as too long."""

    before: np.ndarray
    after: np.ndarray

    def take(self, which: np.ndarray | slice) -> "Shared":
        return Shared(self.before[which], self.after[which])


def shared_rows(before: HeldOut, after: HeldOut) -> Shared:
    """Return the rows that both splits kept."""
    if before is after:
        return Shared(np.arange(len(after)), np.arange(len(after)))

    def key(split: HeldOut, index: int) -> str:
        return json.dumps(split.example(index).as_chat())

    known = {key(before, i): i for i in range(len(before))}
    shared = [(known[text], i) for i in range(len(after)) if (text := key(after, i)) in known]
    if not shared:
        raise UserError("No held-out row fits both models. Set data.max_length to cut the rows.")
    return Shared(*np.array(shared).T)


def retained_rows(options: Options, data: DataSettings, spec: BatchSpec) -> HeldOut | None:
    """Return the replies of `report.retain`. That source has its own columns, so `data.columns` does not apply."""
    if options.retain is None:
        return None
    settings = DataSettings(
        test=options.retain,
        max_length=data.max_length,
        chat_format=data.chat_format,
        day=data.day,
        encoding=data.encoding,
        image_root=data.image_root,
        skip_bad_rows=data.skip_bad_rows,
        unrated="desirable",
    )
    try:
        return HeldOut(prepare(settings, replace(spec, paired=False, needs_kl=False, supervised=True)))
    except UserError as error:
        raise UserError(f"report.retain: {str(error).removeprefix('data.test: ')}") from error
