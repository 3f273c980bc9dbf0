"""A prepared split: some rows of a cached table, each with its KL partner."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import numpy as np
import pyarrow as pa

from lit_align._core.batch import Row
from lit_align._core.errors import visible
from lit_align._core.images import Vision
from lit_align._data.formats.example import Example
from lit_align._data.formats.feedback import Join
from lit_align._data.tokens.families import Keys, conversations
from lit_align._data.tokens.read_report import ReadReport
from lit_align._data.tokens.store import TokenTable


@dataclass(eq=False, repr=False)
class Split:
    """Some rows of a cached table, ready to train on."""

    table: TokenTable
    rows: np.ndarray  # of the table, in source order
    files: list[str]
    needs_kl: bool
    read_report: ReadReport
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    together: bool = False  # a prompt's rows are pairs of the same few replies, and belong in one batch
    sets: dict[str, "Split"] = field(default_factory=dict)  # the named training sets whose rows these are
    shares: list[float] | None = None  # of each set in a step's rows. They sum to 1
    inputs: str = ""  # a hash of the source, the transform, the tokenizer and the kind of row
    seen: np.ndarray | None = None  # the table's rows that are held out, though the training data holds them too
    vision: Vision | None = None
    source_rows: Callable[[Collection[int]], dict[int, Any]] | None = None  # reads whole records again, by number
    joins: Sequence[Join] = ()  # of `data.feedback`, in the whole source
    fingerprint: str = field(init=False)

    def __post_init__(self) -> None:
        parts = [self.column("digest"), self.desirable, *([self.part] if self.sets else [])]
        if self._partners is not None:
            parts += [self._partners, self.partner_tokens]
        self.fingerprint = sha256(b"".join(part.astype("<i8").tobytes() for part in parts)).hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        # The arrays below are derived, and a DataLoader's worker never reads the source.
        return {name: getattr(self, name) for name in self.__dataclass_fields__} | {"source_rows": None, "joins": ()}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        at = int(self.rows[index])
        row = self.table.row(at, f"{visible(self._file(index))}:{self.table.cell('line', at)}", self.vision)
        if self._partners is None:
            return row
        partner = self.table.reply(int(self.rows[self._partners[index]]))
        return row._replace(partner=partner.cut(self.read_report["max_length"] - len(row.prompt)))

    def same_rows(self, fingerprint: str) -> bool:
        """Whether that is this split's fingerprint under any loss: only one with a KL term hashes the partners."""
        return fingerprint in (self.fingerprint, replace(self, needs_kl=not self.needs_kl).fingerprint)

    def sample(self, most: int) -> "Split":
        """Return at most so many rows, without partners. They are those of the first prompts, by their hashes."""
        return replace(self, rows=self.rows[np.sort(np.argsort(self.group, kind="stable")[:most])], needs_kl=False)

    def as_trained_on(self) -> "Split":
        """Return these rows, each marked as one that the training data holds."""
        return replace(self, seen=self.rows)

    def example(self, index: int, last_turns: int | None = None) -> Example:
        """Return a row's texts, before truncation. With `last_turns`, its prompt has at most so many."""
        return self.table.example(int(self.rows[index]), last_turns)

    def origin(self, index: int) -> dict[str, Any]:
        """`file`, `line` and the 0-based `record` of the source; `side` for half a pair, `turn` for a rated turn.

        The record's own id columns come with them.
        """
        origin = {name: self._cell(name, index) for name in ("file", "line", "record", "side")}
        origin |= {"file": self._file(index), "turn": self.example(index, last_turns=1).turn}
        origin |= json.loads(self._cell("own_ids", index) or "{}")
        return {name: value for name, value in origin.items() if value is not None}

    @property
    def keys(self) -> pa.Table:
        """The columns that tell which rows belong together."""
        return self.table.arrow.select(Keys.COLUMNS).take(self.rows)

    def column(self, name: str) -> np.ndarray:
        return self.table.column(name)[self.rows]

    @property
    def trained_on(self) -> np.ndarray:
        """For each held-out row, whether the training data holds it too."""
        return np.isin(self.rows, () if self.seen is None else self.seen)

    @cached_property
    def desirable(self) -> np.ndarray:
        return self.column("desirable")

    @cached_property
    def tokens(self) -> np.ndarray:
        return self.column("tokens")

    @cached_property
    def partner_tokens(self) -> np.ndarray:
        """The length of each row's KL partner, as it is cut behind the row's prompt. All 0 without partners."""
        if self._partners is None:
            return np.zeros(len(self), np.int64)
        room = self.read_report["max_length"] - self.column("prompt_length")
        return np.minimum(self.column("first_length")[self._partners], room)

    @cached_property
    def group(self) -> np.ndarray:
        return self.column("group")

    @cached_property
    def conversation(self) -> np.ndarray:
        """For each row, the first prompt of its conversation that is some row's prompt too."""
        return conversations(Keys([self.keys]))

    @cached_property
    def part(self) -> np.ndarray:
        """Each row's set, as an index into `part_names`. All 0 where there are no named sets."""
        return np.searchsorted(self.table.starts, self.rows, side="right") - 1

    @property
    def part_names(self) -> list[str]:
        return list(self.sets)

    def _file(self, index: int) -> str:
        files = self.sets[self.part_names[self.part[index]]].files if self.sets else self.files
        return files[self._cell("file", index)]

    @cached_property
    def _partners(self) -> np.ndarray | None:
        return choose_partners(self.group) if self.needs_kl else None

    def _cell(self, name: str, index: int) -> Any:
        return self.table.cell(name, int(self.rows[index]))


def choose_partners(group: np.ndarray) -> np.ndarray | None:
    """For each row, a row with another prompt. Each serves once, unless one prompt has over half of the rows."""
    order = np.argsort(group, kind="stable")  # groups are hashes, so this is a fixed shuffle of the prompts
    largest = np.unique(group, return_counts=True)[1].max()
    if largest == len(group):
        return None
    partners = np.empty_like(order)
    partners[order] = np.roll(order, largest)
    same = np.flatnonzero(group[partners] == group)
    if len(same):
        partners[same] = np.resize(order[group[order] != group[same[0]]], len(same))
    return partners
