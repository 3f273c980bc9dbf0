"""The reference's log-probs, remembered. Each distinct prompt and reply is scored once, on one rank, for all ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from lit_align._checkpoint.format import TableState
from lit_align._core.batch import Batch, Completion, Prompt, Request, Row, Rows, Side
from lit_align._core.identity import hash_of
from lit_align._core.ranks import sum_ranks, to_device

# To find equal replies, every rank reads the rows of all. Past this many in a micro-step that costs more than it saves.
MOST_ROWS_READ = 512

ScoreRequests = Callable[[Sequence[Request]], Tensor]


def key_of(prompt: Prompt, reply: Completion | None = None) -> int:
    """Return a hash of a prompt, or of a prompt and its reply. It is never 0, and checkpoints hold it."""
    arrays = () if reply is None else (reply.ids, reply.scored)
    digest = xxhash.xxh3_64(repr([len(prompt), *map(len, arrays)]).encode())
    digest.update(prompt.key)
    for array in arrays:
        digest.update(array.astype("<i4").tobytes())
    return digest.intdigest() >> 1 or 1


class ScoreTable:
    """One split's scores, equal on all ranks. It never travels in a batch, where it would be cast.

    A cell is one side of one row, numbered `row * sides + side`. Its key is a hash of its prompt and reply.
    """

    def __init__(self, size: int, sides: Sequence[Side]) -> None:
        self.sides = sides
        self.known = np.zeros(size * len(sides), bool)  # on the host, so that deciding what to score waits for nothing
        self.keys = np.zeros(size * len(sides), np.int64)  # 0 until the row has been read
        self._holders: dict[int, int] | None = None  # by key, a cell that is known
        with torch.inference_mode(False):
            self._values = torch.zeros(len(self.known), dtype=torch.float32, device="cpu")

    def request(self, row: Row, cell: int) -> Request:
        return row.prompt, row.side(self.sides[cell % len(self.sides)])

    def lookup(
        self, batch: Batch, split: Rows | None, score: ScoreRequests, device: torch.device
    ) -> dict[Side, Tensor]:
        """The batch's scores. `split` lets a rank read the other ranks' rows, to find the replies that are equal."""
        assert batch.micro_step is not None and batch.index is not None
        width, by_rank = len(self.sides), batch.micro_step.rows_by_rank
        rows = dict(zip(batch.index, batch.rows, strict=True))

        def cells(indices: Sequence[int], side: int) -> list[int]:
            return [index * width + side for index in indices if batch.scores_side(index, self.sides[side])]

        missing = [[c for side in range(width) for c in cells(part, side) if not self.known[c]] for part in by_rank]
        if len(by_rank) == 1 or (split is not None and sum(map(len, by_rank)) <= MOST_ROWS_READ):
            for cell in (cell for part in missing for cell in part):
                if (index := cell // width) not in rows and split is not None:
                    rows[index] = split[index]
                self.keys[cell] = key_of(*self.request(rows[index], cell))
        self.score(missing, batch.rank, rows, score, device)
        return {name: self._values[to_device(cells(batch.index, side), device)] for side, name in enumerate(self.sides)}

    def score(
        self,
        missing: list[list[int]],
        rank: int,
        rows: Mapping[int, Row] | Rows,
        score: ScoreRequests,
        device: torch.device,
    ) -> None:
        """Make each rank's `missing` cells known. All ranks call `score` or none does, as a sharded reference needs."""
        with torch.inference_mode(False):
            self._values = self._values.to(device)
        if not any(missing):
            return
        holders = self._known_by_key()
        owners: dict[int, int] = {}
        firsts: dict[int, int] = {}  # by key, as `holders`, but only once they are scored
        copies: dict[int, int] = {}
        for owner, cells in enumerate(missing):
            for cell in cells:
                key = int(self.keys[cell])
                source = cell if not key else holders[key] if key in holders else firsts.setdefault(key, cell)
                if source == cell:
                    owners.setdefault(cell, owner)
                else:
                    copies[cell] = source
        if owners:
            mine = {slot: cell for slot, (cell, owner) in enumerate(owners.items()) if owner == rank}
            fresh = self._values.new_zeros(len(owners))
            requests = [self.request(rows[cell // len(self.sides)], cell) for cell in mine.values()]
            fresh[to_device(list(mine), device)] = score(requests)
            self._values[to_device(list(owners), device)] = sum_ranks(fresh, len(missing))
        self._values[to_device(list(copies), device)] = self._values[to_device(list(copies.values()), device)]
        self.known[[*owners, *copies]] = True
        holders |= firsts

    def _known_by_key(self) -> dict[int, int]:
        if self._holders is None:
            cells = np.flatnonzero(self.known & (self.keys != 0))
            self._holders = dict(zip(self.keys[cells].tolist(), cells.tolist(), strict=True))
        return self._holders

    def values(self) -> np.ndarray:
        return self._values.cpu().numpy()

    def take(self, known: np.ndarray, values: np.ndarray, keys: np.ndarray | None = None) -> None:
        """Scores from a checkpoint or the cache, one for each cell."""
        self._values.copy_(torch.from_numpy(np.where(known, values, self.values())))
        self.known |= known
        self.keys = self.keys if keys is None else np.where(keys != 0, keys, self.keys)
        self._holders = None

    def state_dict(self) -> TableState:
        shape = (-1, len(self.sides))
        return TableState(
            table=self._values.to("cpu", copy=True).view(shape),
            cells=torch.from_numpy(self.known.reshape(shape).copy()),
            keys=torch.from_numpy(self.keys.reshape(shape).copy()),
        )

    def load_state_dict(self, state: TableState) -> None:
        arrays = [tensor.cpu().numpy().ravel() for tensor in (state["cells"], state["table"], state["keys"])]
        self.take(*arrays)


class ScoreMemory:
    """The score tables of all the splits that a module has met."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self._sides = sides
        self._tables: dict[str, ScoreTable] = {}
        self._saved: dict[str, TableState] = {}  # from a checkpoint, until their split is met

    def table(self, reference: list[Any], data: str, size: int) -> ScoreTable:
        """`reference` is all that decides a reply's score, its fingerprint first. `data` is the split's."""
        name = hash_of([reference[0], data, len(self._sides), *reference[1:]])  # as checkpoints hold it
        if name not in self._tables:
            self._tables[name] = ScoreTable(size, self._sides)
        if name in self._saved:
            self._tables[name].load_state_dict(self._saved.pop(name))
        return self._tables[name]

    def state_dict(self) -> dict[str, TableState]:
        """For checkpoints: a resumed run then neither scores rows again nor rounds them differently."""
        return {name: table.state_dict() for name, table in self._tables.items()} | self._saved

    def load_state_dict(self, state: dict[str, TableState]) -> None:
        self._saved = dict(state)
