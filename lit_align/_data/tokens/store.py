"""The token cache: for each source, a memory-mapped Arrow file and a JSON file that vouches for it."""

import json
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lit_align._core import disk
from lit_align._core.batch import Completion, Row, prompt_of
from lit_align._core.cache import mark_used
from lit_align._core.disk import cache_folder, prepare_to_write
from lit_align._core.identity import hash_of, hash_of_files
from lit_align._core.images import Vision
from lit_align._data.files.reader import RecordOrigin
from lit_align._data.formats.example import Example
from lit_align._data.tokens.encoder import Fitted, ReplyTokens
from lit_align._data.tokens.families import TextKeys, common_length

VERSION = 15  # raise it with any change to the schema, or to what a row is read or tokenized as

Write = Callable[[pa.RecordBatch], None]
Loaded = tuple["TokenTable", dict[str, Any]]  # with the counts of what was read
_FEWEST_SHARED_TOKENS = 64
_HASHED_AT_ONCE = 512  # tokens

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


class Prefixes:
    """Finds, for each list of a series, the earlier one that stores the items that it starts with.

    What a prompt has in common with the row before is so stored once, and a conversation takes linear room.
    """

    def __init__(self, fewest: int) -> None:
        self._fewest = fewest  # items that are worth a reference
        self._last: Sequence[Any] = ()
        self._count = 0
        self._holders: list[tuple[int, int]] = []  # of the last list's items: a number, and the first that it stores

    def add(self, items: Sequence[Any]) -> tuple[int, int]:
        """Return how many lists back the holder lies, and how many items come from there. Both may be 0."""
        shared = common_length(items, self._last)
        if shared < self._fewest:
            shared = 0
        while self._holders and self._holders[-1][1] >= shared:
            self._holders.pop()
        back = self._count - self._holders[-1][0] if shared else 0
        self._holders.append((self._count, shared))
        self._last = items
        self._count += 1
        return back, shared


class RowWriter:
    """The maker of rows that will lie one after another in one Arrow batch, and so can refer to each other."""

    def __init__(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._forget()

    def _forget(self) -> None:
        """Let no later row refer to an earlier one."""
        self._tokens = Prefixes(_FEWEST_SHARED_TOKENS)
        self._texts = Prefixes(2)
        self._keys = TextKeys()
        self._hashes = [blake2b(b"[[", digest_size=7)]  # of the last prompt, after each block of its tokens

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Take back the rows of a block that fails."""
        before = len(self._rows)
        try:
            yield
        except Exception:
            del self._rows[before:]
            self._forget()
            raise

    def batch(self) -> pa.RecordBatch:
        return pa.RecordBatch.from_pylist(self._rows, schema=SCHEMA)

    def add(
        self, example: Example, fitted: Fitted, replies: list[ReplyTokens], place: RecordOrigin, side: str | None
    ) -> None:
        """Add a row. `side` says which half of a pair it is, if any."""
        prompt = fitted.tokens.prompt
        back, shared = self._tokens.add(prompt)
        texts = [example.tools, *example.prompt] if example.is_chat else [example.tools, example.prompt]
        texts_back, texts_shared = self._texts.add(texts)
        row = {
            "ids": sum((reply.ids for reply in replies), prompt[shared:]),
            "ids_back": back,
            "ids_shared": shared,
            "scored": sum((reply.scored for reply in replies), []),
            "images": list(fitted.tokens.images),
            "prompt_length": len(prompt),
            "first_length": len(replies[0].ids),
            "tokens": len(prompt) + sum(len(reply.ids) for reply in replies),
            "uncut": fitted.uncut,
            "desirable": example.desirable,
            "digest": self._digest(prompt, shared, replies),
            "cut": fitted.cut,
            **self._keys.of(example),
            "texts": [json.dumps(text) for text in texts[texts_shared:]],
            "texts_back": texts_back,
            "texts_shared": texts_shared,
            "example": json.dumps(example._replace(prompt=None, tools=None, generated=None)),
            "side": side,
        }
        self._rows.append(row | place._asdict())

    def _digest(self, prompt: list[int], shared: int, replies: list[ReplyTokens]) -> int:
        """Return the hash of `[prompt, replies]` as JSON, which checkpoints rest on. Shared blocks are not read."""
        del self._hashes[min(shared, len(prompt) - 1) // _HASHED_AT_ONCE + 1 :]
        done = (len(self._hashes) - 1) * _HASHED_AT_ONCE
        while done + _HASHED_AT_ONCE < len(prompt):
            self._hashes.append(self._hashes[-1].copy())
            self._hashes[-1].update(json.dumps(prompt[done : done + _HASHED_AT_ONCE])[1:-1].encode() + b", ")
            done += _HASHED_AT_ONCE
        digest = self._hashes[-1].copy()
        digest.update(json.dumps([prompt[done:], replies])[2:].encode())
        return int.from_bytes(digest.digest())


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

    def column(self, name: str) -> np.ndarray:
        return self.arrow[name].to_numpy()

    def row(self, at: int, source: str, vision: Vision | None) -> Row:
        """Return a row's tokens."""
        prompt, rest = np.split(self._whole_list("ids", at).astype(np.int64), [self.cell("prompt_length", at)])
        scored, first, side_values = (self.cell(name, at) for name in ("scored", "first_length", "side_values"))
        return Row(
            prompt=prompt_of(prompt, self.cell("images", at) if vision else (), vision),
            reply=Completion(rest[:first], scored[:first]),
            desirable=self.cell("desirable", at),
            rejected=Completion(rest[first:], scored[first:]) if len(rest) > first else None,
            source=source,
            extra=json.loads(side_values)["extra_columns"] if side_values else None,
        )

    def reply(self, at: int) -> Completion:
        """Return a row's first completion, without reading its prompt."""
        scored, first = self.cell("scored", at), self.cell("first_length", at)
        return Completion(self.cell("ids", at)[-len(scored) :][:first].astype(np.int64), scored[:first])

    def example(self, at: int, last_turns: int | None = None) -> Example:
        """Return a row's texts, before truncation. With `last_turns`, its prompt has at most so many."""
        texts = self._whole_list("texts", at)
        tools, *turns = map(json.loads, [texts[0], *texts[1:][-(last_turns or 0) :]])
        example = Example(*json.loads(self.cell("example", at)))
        prompt = turns[0] if isinstance(example.completions[0], str) else turns
        return example._replace(prompt=prompt, completions=tuple(example.completions), tools=tools)

    def _whole_list(self, name: str, row: int) -> np.ndarray:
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
