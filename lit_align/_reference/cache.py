"""The reference's scores on disk: one file a split, in which any later split finds the replies that they share."""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from lit_align._core import disk
from lit_align._core.batch import PreparedData, Rows
from lit_align._core.cache import mark_used
from lit_align._core.disk import cache_folder, prepare_to_write
from lit_align._core.identity import hash_of
from lit_align._core.packing import pack
from lit_align._core.ranks import from_first_rank, gather_ranks
from lit_align._models.placement import Placement
from lit_align._reference.table import ScoreRequests, ScoreTable, key_of

FORMAT_VERSION = 3
STORE_EVERY = 300  # seconds of scoring that a kill can cost


class ScoreCache:
    """One split's file. The first rank's disk decides what is known, so that all ranks agree on what is left."""

    def __init__(self, table: ScoreTable, split: Rows, reference: list[Any], placement: Placement) -> None:
        self._table, self._split, self._placement = table, split, placement
        self._prefix = f"v{FORMAT_VERSION}-{hash_of(reference)}-"
        self._path = (
            cache_folder("reference") / f"{self._prefix}{hash_of([split.fingerprint, table.sides])}.safetensors"
        )
        self._sizes: np.ndarray | None = None  # for each cell: its prompt's key and length, and its reply's length

    def load(self) -> bool:
        """Take what is stored. Returns whether every score is known."""
        table = self._table
        if own := self._on_first_rank(lambda: _read(self._path)):
            mark_used(self._path)
            table.take(own["known"], own["values"], own["keys"])
            if own["known"].all():
                return True
        self._read_rows()
        table.take(*self._on_first_rank(self._from_other_splits))
        if not table.known.all():
            prepare_to_write("reference")
            return False
        with suppress(OSError):  # it only spares the next run the search
            self._store()
        return True

    def fill(self, score: ScoreRequests, data: PreparedData, between: Callable[[], None], *, quiet: bool) -> None:
        """Score all that is not known, and store it, however it ends. `between` may raise to stop."""
        from tqdm.auto import tqdm

        table = self._table
        device, rank, ranks = self._placement.device, self._placement.rank, self._placement.world_size
        passes, stored = self._passes(data), time.monotonic()
        try:
            for start in tqdm(
                range(0, len(passes), ranks), "Scoring the reference", disable=quiet or rank > 0, leave=False
            ):
                table.score([*passes[start : start + ranks], *[[]] * ranks][:ranks], rank, self._split, score, device)
                between()
                if time.monotonic() - stored > STORE_EVERY:
                    self._store()
                    stored = time.monotonic()
            repeats = np.flatnonzero(~table.known).tolist()
            table.score([repeats, *[[]] * (ranks - 1)], rank, self._split, score, device)
        finally:
            self._store()

    def _passes(self, data: PreparedData) -> list[list[int]]:
        """The distinct cells to score, with a prompt's together, so that it is computed once."""
        table = self._table
        cells = np.flatnonzero(~table.known)
        if not len(cells):
            return []
        sizes = self._read_rows()
        cells = cells[~np.isin(table.keys[cells], table.keys[table.known])]
        cells = cells[np.unique(table.keys[cells], return_index=True)[1]]
        by_prompt = cells[np.argsort(sizes[cells, 0], kind="stable")].tolist()

        def pieces(cell: int) -> dict[Hashable, int]:
            prompt, prompt_length, reply_length = sizes[cell].tolist()
            return {("prompt", prompt): prompt_length, cell: reply_length}

        if data.max_tokens:
            return list(pack(by_prompt, data.max_tokens, pieces))
        return list(pack(by_prompt, data.batch_size * len(table.sides), lambda cell: {cell: 1}))

    def _read_rows(self) -> np.ndarray:
        """Work out every cell's key and sizes. Each rank reads a share of the rows."""
        if self._sizes is None:
            table, placement, facts = self._table, self._placement, []
            for index in np.array_split(np.arange(len(self._split)), placement.world_size)[placement.rank].tolist():
                row = self._split[index]
                for reply in map(row.side, table.sides):
                    facts.append((key_of(row.prompt, reply), key_of(row.prompt), len(row.prompt), len(reply.ids)))
            whole = np.concatenate(gather_ranks(np.array(facts, np.int64).reshape(-1, 4), placement.world_size))
            table.take(np.zeros_like(table.known), table.values(), whole[:, 0])
            self._sizes = whole[:, 1:]
        return self._sizes

    def _from_other_splits(self) -> tuple[np.ndarray, np.ndarray]:
        keys, known, values = self._table.keys, self._table.known.copy(), self._table.values().copy()
        for path in sorted(self._path.parent.glob(f"{self._prefix}*.safetensors")):
            if (other := _read(path)) is None:
                continue
            theirs, first = np.unique(other["keys"][other["known"]], return_index=True)
            found = ~known & np.isin(keys, theirs)
            values[found] = other["values"][other["known"]][first[np.searchsorted(theirs, keys[found])]]
            known |= found
            if found.any():
                mark_used(path)
        return known, values

    def _on_first_rank(self, function: Callable[[], Any]) -> Any:
        placement = self._placement
        return from_first_rank(function() if placement.rank == 0 else None, placement.device, placement.world_size)

    def _store(self) -> None:
        values = self._table.values()
        stored = {"values": values, "known": self._table.known & np.isfinite(values), "keys": self._table.keys}
        if stored["known"].any():
            with disk.lock(self._path.parent.with_suffix(".lock")), disk.replacing(self._path) as staged:
                save_file(stored | {"checksum": _checksum(self._path, stored)}, staged)


def _checksum(path: Path, stored: dict[str, np.ndarray]) -> np.ndarray:
    content = b"".join([path.name.encode(), *(stored[name].tobytes() for name in ("values", "known", "keys"))])
    return np.frombuffer(xxhash.xxh3_128_digest(content), np.uint8)


def _read(path: Path) -> dict[str, np.ndarray] | None:
    """None for a file that is absent or damaged."""
    with suppress(OSError, SafetensorError, KeyError):
        stored = load_file(path)
        if np.array_equal(stored["checksum"], _checksum(path, stored)):
            return stored
    return None
