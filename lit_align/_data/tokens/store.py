"""The token cache: for each source, a memory-mapped Arrow file and a JSON file that vouches for it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from lit_align._core import disk
from lit_align._core.cache import mark_used
from lit_align._core.disk import cache_folder, prepare_to_write
from lit_align._core.identity import hash_of, hash_of_files
from lit_align._data.tokens.table import SCHEMA, TokenTable

VERSION = 14  # raise it with any change to the schema, or to what a row is read or tokenized as

Write = Callable[[pa.RecordBatch], None]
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


def _checksum(path: Path, counts: dict[str, Any]) -> str:
    return hash_of([json.dumps(counts), hash_of_files([path])])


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
