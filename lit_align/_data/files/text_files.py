"""Opens text files as people save them, and reads the rows of JSON ones."""

import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

import fsspec

from lit_align._data.files.splits import SPLITS, choose_split
from lit_align._data.formats.example import BadRow
from lit_align._data.formats.limits import MAX_JSON_BYTES, MAX_LINE, TOO_DEEP, TOO_LARGE, WrittenNumber, bad_encoding
from lit_align._data.formats.turns import is_chat

Lines = Iterator[tuple[int, Any]]  # a line number, and the row that starts there or the BadRow that says why not

FENCE = "it is a Markdown code fence, as a chat model writes around its answer. Remove the lines that start with ```"
_SAMPLE = 1 << 20  # bytes
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_WRAPPERS = ("data", "rows", "records", "examples", "items", "train")
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, strict=False)
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


class BadFile(Exception):
    """Damage after which the next row cannot be found. Its arguments are the line, or None, and the cause."""


def open_bytes(path: Path) -> AbstractContextManager[IO[bytes]]:
    """Open a file, and unpack it if its name ends as a compressed file's does."""
    return fsspec.open(str(path.absolute()), compression="infer")


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[TextIO]:
    """Open a text file. Bytes that do not decode become lone surrogates, so that their row can be named."""
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape", newline=newline)


def find_encoding(path: Path, code_page: str | None) -> str:
    """Return the file's form of Unicode. A file that is not Unicode is in `code_page`, or else is damaged UTF-8."""
    import chardet

    with open_bytes(path) as file:
        blocks = iter(partial(file.read, _SAMPLE), b"")
        sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")  # ASCII fits them all
        sample += file.read(_SAMPLE)
    other = code_page or "utf-8"
    with warnings.catch_warnings(action="ignore"):  # that `other` is not among the candidates
        found = chardet.detect(
            sample,
            max_bytes=2 * _SAMPLE,
            include_encodings=_UNICODE,
            no_match_encoding=other,
            empty_input_encoding=other,
            compat_names=False,
        )
    return found["encoding"] or other


def read_json(path: Path, encoding: str, role: str, *, lines: bool) -> Lines:
    """Yield the rows of JSON or JSONL. The content decides where it can, since either suffix is used for either."""
    with open_text(path, encoding) as file:
        filled = (line.strip() for line in iter(partial(file.readline, MAX_LINE), "") if not line.isspace())
        first, *more = list(islice(filled, 2)) or [""]
        if more and not isinstance(_parse(first), BadRow):
            lines = True
        elif first.startswith("[") or first == "{":
            lines = False
        file.seek(0)
        if lines:
            yield from _json_lines(file)
        else:
            _require_small(path)
            yield from _json_values(file.read(), role)


def _require_small(path: Path) -> None:
    with open_bytes(path) as file:
        file.seek(MAX_JSON_BYTES)
        if file.read(1):
            raise BadFile(
                None,
                f"it is larger than the limit of {MAX_JSON_BYTES:,} bytes for one JSON value. "
                "Save it as JSONL, which has no such limit, as with jq -c '.[]'",
            )


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        return BadRow(_cause(error))


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError) and error.doc.startswith("```", error.pos):
        return FENCE
    # In some code pages, the second byte of a character is a backslash.
    if isinstance(error, json.JSONDecodeError) and (cause := bad_encoding(error.doc[: error.pos + 1])):
        return cause
    return TOO_DEEP if isinstance(error, RecursionError) else f"it is not valid JSON ({getattr(error, 'msg', error)})"


def _json_lines(file: TextIO) -> Lines:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            yield number, BadRow(f"{TOO_LARGE} of text, or {MAX_LINE:,} in all; give a large image by its path")
            while line and not line.endswith("\n"):
                line = file.readline(MAX_LINE)
        elif text := line.lstrip("\ufeff").strip():  # joined files have a BOM each
            yield number, _parse(text)


def _json_values(text: str, role: str) -> Lines:
    """Yield the rows of a JSON text. Those of one array are counted from 1, and a row by itself has its line.

    Several values may follow each other, as jq prints them.
    """
    line, counted, end = 1, 0, 0
    while (start := _BETWEEN_VALUES.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, start)
        counted = start
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cut_short = error.pos >= len(text.rstrip())
            raise BadFile(error.lineno, "the JSON was cut short" if cut_short else _cause(error)) from None
        except (ValueError, RecursionError) as error:
            raise BadFile(line, _cause(error)) from None
        rows = value if isinstance(value, list) and not is_chat(value) else _unwrapped(value, role)
        if rows is None:
            yield line, value
        else:
            yield from enumerate(rows, 1)


def _unwrapped(value: Any, role: str) -> list[Any] | None:
    """Return the rows of {"data": [...]} or of one of pandas' layouts, or None if the value is itself a row."""
    if not value or not isinstance(value, dict):
        return None
    if all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in value.values()):
        index = dict.fromkeys(at for column in value.values() for at in column)
        return [{name: column.get(at) for name, column in value.items()} for at in index]
    if all(at.isdigit() and isinstance(row, dict) for at, row in value.items()):
        return list(value.values())
    lists = {key: rows for key, rows in value.items() if isinstance(rows, list)}
    key = next((key for key in _WRAPPERS if key in lists), None)
    if key is None:
        return None
    names = value.get("columns")
    if isinstance(names, list) and all(isinstance(row, list) and len(row) == len(names) for row in lists[key]):
        return [dict(zip(map(str, names), row, strict=True)) for row in lists[key]]
    if value.keys() & {"prompt", "messages", "chosen", "label"}:
        return None
    return lists[_key_to_read(lists, key, role)]


def _key_to_read(lists: dict[str, list[Any]], wrapper: str, role: str) -> str:
    """Return the key of the rows for this role. Several lists of rows are refused, unless they are splits."""
    columns = {key: rows[0].keys() for key, rows in lists.items() if rows and isinstance(rows[0], dict)}
    alike = [key for key in columns if columns[key] == columns.get(wrapper)]
    if len(alike) < 2:
        return wrapper
    if set(alike) - {wrapper} <= set(SPLITS["val"]):
        chosen = wrapper if role == "train" else choose_split(alike, role)
        if chosen:
            return chosen
    raise BadFile(None, f"it holds several lists of rows, under {', '.join(map(repr, alike))}. Give each its own file")
