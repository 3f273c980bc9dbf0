"""The token cache: for each source, a memory-mapped Arrow file and a JSON file that vouches for it."""

import json
import os
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lit_align._core import disk
from lit_align._core.cache import mark_used
from lit_align._core.disk import cache_folder, prepare_to_write

VERSION = 10  # raise it with any change to the schema, or to what a row is read or tokenized as

SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),  # the prompt, then each completion, but for a start that an earlier row holds
        "ids_back": pa.int32(),  # how many rows earlier
        "ids_shared": pa.int32(),  # the length of that start
        "scored": pa.list_(pa.bool_()),  # of the completions
        "images": pa.list_(pa.string()),  # the keys of the prompt's
        "prompt_length": pa.int32(),
        "first_length": pa.int32(),  # of the first completion
        "tokens": pa.int64(),
        "uncut": pa.int64(),
        "desirable": pa.bool_(),
        "digest": pa.int64(),  # of the tokens
        "text": pa.int64(),  # a hash of the prompt and the replies, before the template and any cut
        "cut": pa.string(),  # how the row was shortened
        "group": pa.int64(),  # a hash of the prompt's text
        "earlier": pa.list_(pa.int64()),  # the same for its conversation's first prompts, up to its own
        "alike": pa.int64(),  # of the prompt without its times
        "question": pa.int64(),  # of the prompt without its system turns
        "answers": pa.list_(pa.int64()),
        "side_values": pa.string(),
        "texts": pa.list_(pa.large_string()),  # the tools and the prompt's turns as JSON, shared as `ids` are
        "texts_back": pa.int32(),
        "texts_shared": pa.int32(),
        "example": pa.large_string(),  # its other fields
        "file": pa.int32(),
        "line": pa.int64(),
        "record": pa.int64(),
        "side": pa.string(),
        "own_ids": pa.string(),  # the record's id columns, as JSON
    }
)

Write = Callable[[pa.RecordBatch], None]


class TokenTable:
    """The cached rows of one source, or of several one after another. It holds its files, and pickles as paths."""

    def __init__(self, *paths: Path) -> None:
        self.paths = paths
        for path in paths:
            weakref.finalize(self, os.close, disk.hold(path))
        tables = [pa.ipc.open_file(pa.memory_map(str(path))).read_all() for path in paths]
        self.arrow = pa.concat_tables(tables)
        self.starts = np.cumsum([0, *map(len, tables[:-1])])  # each source's first row
        self._links: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenTable, self.paths

    def __len__(self) -> int:
        return self.arrow.num_rows

    def column(self, name: str) -> np.ndarray:
        return self.arrow[name].to_numpy()

    def whole_list(self, name: str, row: int) -> np.ndarray:
        """Return a row's `ids` or `texts`, with the start that earlier rows hold."""
        if name not in self._links:
            self._links[name] = self.column(f"{name}_back"), self.column(f"{name}_shared")
        back, shared = self._links[name]
        parts = [self.cell(name, row)]
        while shared[row]:
            needed, row = shared[row], row - int(back[row])
            parts.append(self.cell(name, row)[: needed - shared[row]])
        return np.concatenate(parts[::-1])

    def cell(self, name: str, row: int) -> Any:
        value = self.arrow[name][row]
        return value.values.to_numpy(zero_copy_only=False) if isinstance(value, pa.ListScalar) else value.as_py()


Loaded = tuple[TokenTable, dict[str, Any]]  # with the counts of what was read


def load_or_build(
    key: str, source: str, build: Callable[[Write], dict[str, Any]], holds: Callable[[dict[str, Any]], bool]
) -> Loaded:
    """Return a source's rows and their counts. Of several processes, one builds and the others wait.

    `build` writes the rows and returns their counts. `holds` says whether cached counts are still true.
    """
    path = cache_folder("data") / f"v{VERSION}-{key}.arrow"
    loaded = _load(path, holds)
    if loaded is None:
        prepare_to_write("data")
        with disk.lock(path.with_suffix(".lock")):
            loaded = _load(path, holds) or _build(path, source, build)
    mark_used(path.with_suffix(".json"))
    return loaded


def _checksum(path: Path, counts: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(counts).encode())
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _load(path: Path, holds: Callable[[dict[str, Any]], bool]) -> Loaded | None:
    try:
        saved = json.loads(path.with_suffix(".json").read_bytes())
        if saved["checksum"] != _checksum(path, saved["account"]):
            return None
        table = TokenTable(path)
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return (table, saved["account"]) if holds(saved["account"]) else None


def _build(path: Path, source: str, build: Callable[[Write], dict[str, Any]]) -> Loaded:
    with (
        disk.replacing(path) as staged,
        pa.OSFile(str(staged), "wb") as file,
        pa.ipc.new_file(file, SCHEMA) as writer,
    ):
        counts = build(writer.write_batch)
    # A crash before or during this write leaves no valid checksum, and so no cache.
    saved = {"version": VERSION, "source": source, "account": counts, "checksum": _checksum(path, counts)}
    path.with_suffix(".json").write_text(json.dumps(saved))
    return TokenTable(path), counts
