"""The reference's log-probs. Each row is scored once, on one rank, and the result is shared with all."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from lit_align._batch import Batch, Row, Rows, Step
from lit_align._cache import cache_folder
from lit_align._util import sum_ranks, to_device

FORMAT_VERSION = 1
ScoreRows = Callable[[Sequence[Row]], Tensor]


class ReferenceScores:
    """A table of one split's scores, equal on all ranks. It never travels in a batch, where it would be cast."""

    def __init__(self, key: str, size: int, columns: int, device: torch.device) -> None:
        self.key = key
        self.known = np.zeros(size, bool)  # on the host, so that deciding what to score waits for nothing
        with torch.inference_mode(False):
            self.table = torch.zeros(size, columns, dtype=torch.float32, device=device)

    def lookup(self, batch: Batch, score: ScoreRows) -> Tensor:
        """All ranks call `score` or none does, as a sharded reference needs. Some may call it with no rows."""
        owners: dict[int, int] = {}
        for rank, hand in enumerate(batch.step.dealt):
            for index in hand:
                if not self.known[index]:
                    owners.setdefault(index, rank)
        device = self.table.device
        if owners:
            rows = dict(zip(batch.index, batch.rows, strict=True))
            mine = {slot: rows[index] for slot, (index, rank) in enumerate(owners.items()) if rank == batch.rank}
            fresh = self.table.new_zeros(len(owners), self.table.size(1))
            fresh[to_device(list(mine), device)] = score(list(mine.values()))
            self.table[to_device(list(owners), device)] = sum_ranks(fresh, len(batch.step.dealt))
            self.known[list(owners)] = True
        return self.table[to_device(batch.index, device)]

    def fill(self, split: Rows, score: ScoreRows, batch_size: int, rank: int, world_size: int, quiet: bool) -> None:
        from tqdm.auto import tqdm

        missing = np.flatnonzero(~self.known).tolist()
        starts = range(0, len(missing), batch_size * world_size)
        for start in tqdm(starts, desc="Scoring the reference", disable=quiet or rank > 0, leave=False):
            hands = tuple(
                tuple(missing[start + r * batch_size : start + (r + 1) * batch_size]) for r in range(world_size)
            )
            self.lookup(Batch(split, Step(split.fingerprint, len(split), hands, 0, 1, 0), rank), score)

    def state(self) -> dict[str, Tensor]:
        return {"known": torch.from_numpy(self.known.copy()), "table": self.table.to("cpu", copy=True)}

    def restore(self, state: dict[str, Tensor]) -> None:
        known = state["known"].cpu()
        self.table.copy_(torch.where(known[:, None], state["table"].cpu(), self.table.cpu()))
        self.known |= known.numpy()

    @property
    def _path(self) -> Path:
        return cache_folder("reference") / f"v{FORMAT_VERSION}-{self.key}.safetensors"

    def _checksum(self, table: Tensor) -> Tensor:
        return torch.tensor(list(xxhash.xxh3_128(self.key.encode() + table.numpy().tobytes()).digest()))

    def stored(self) -> dict[str, Tensor] | None:
        """The state on this machine's disk, if it is whole."""
        with suppress(OSError, SafetensorError, KeyError):
            state = load_file(self._path)
            if torch.equal(state["checksum"], self._checksum(state["table"])):
                return {"known": torch.ones(len(self.known), dtype=torch.bool), "table": state["table"]}
        return None

    def store(self) -> None:
        table = self.table.cpu()
        if table.isfinite().all():
            partial = self._path.with_suffix(f".{os.urandom(8).hex()}.partial")
            try:
                save_file({"table": table, "checksum": self._checksum(table)}, partial)
                partial.replace(self._path)
            finally:
                partial.unlink(missing_ok=True)
