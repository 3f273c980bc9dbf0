"""What one row may hold. The bounds are far above real use, and keep a broken file from taking all memory."""

import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from lit_align._data.formats.example import BadRow

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 64
MAX_TURNS = 4_000
# A character may be written as a six-character escape, and a row has columns that we do not use.
MAX_LINE = 8 * MAX_CHARACTERS
MAX_COLUMNS = 16_384  # of a table, as in Excel
MAX_JSON_BYTES = 1_000_000_000  # of a JSON file that is not JSONL, since it is read whole
MAX_PRINTED = 200_000  # values and brackets in a list or mapping as Python prints it
MAX_PAIRED = 128  # replies to one prompt, under `pairing: all`
MAX_PIXELS = 50_000_000  # of one image
MAX_IMAGE_BYTES = 200_000_000
MAX_SLICES = 100  # values of `data.slice_by`

TOO_LARGE = f"the row is larger than the limit of {MAX_CHARACTERS:,} characters"
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"

# Bytes that could not be decoded are kept as lone surrogates, so that the error can name their row.
_BROKEN = re.compile("[\ud800-\udfff]")


def bad_encoding(text: str) -> str | None:
    """Return why the text is not whole, with the remedy, or None if it is whole."""
    broken = None if text.isascii() else _BROKEN.search(text)
    if broken is None:
        return None
    near = text[max(broken.start() - 20, 0) : broken.end()]
    return (
        f"the text is not valid Unicode at {near!a}. If the file is in a code page, name it in data.encoding, "
        "such as cp1252 for a CSV file from Excel in Western Europe or America"
    )


class Unreadable(str):
    """A cell that has no value, such as #NAME?. Its row is malformed only if its column is used."""

    cause: str

    def __new__(cls, text: str, cause: str = "") -> "Unreadable":
        cell = super().__new__(cls, text)
        cell.cause = cause
        return cell


class WrittenNumber(float):
    """A number that prints as it was written, so that the reply 1.50 does not become 1.5."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def widened(numbers: Any) -> Any:
    """Return numpy's short floats as the float64 that they print as. A plain cast makes 4.1 into 4.0999999."""
    return numbers.astype(str).astype(np.float64)


class Budget:
    """What is left of one row's limit on its size."""

    def __init__(self) -> None:
        self.left = MAX_CHARACTERS

    def checked(self, value: Any, depth: int = 1) -> Any:
        """The value as plain lists, dicts and scalars, if it is within the limits and its text is whole."""
        if isinstance(value, bytes):  # some writers of Parquet do not mark a column as text
            value = value.decode(errors="surrogateescape")
        self.left -= len(value) + 1 if isinstance(value, str) else 1
        if self.left < 0:
            raise BadRow(TOO_LARGE)
        if depth > MAX_DEPTH:
            raise BadRow(TOO_DEEP)
        if isinstance(value, Unreadable):
            raise BadRow(value.cause)
        if isinstance(value, str):
            if cause := bad_encoding(value):
                raise BadRow(cause)
            return value
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            return {self.checked(str(key), depth): self.checked(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.checked(item, depth + 1) for item in value]
        if isinstance(value, Decimal):
            return WrittenNumber(str(value))
        if isinstance(value, np.ndarray | np.generic) and value.dtype in (np.float16, np.float32):
            value = widened(np.asarray(value))
        if hasattr(value, "tolist"):  # numpy's arrays and scalars
            return self.checked(value.tolist(), depth + 1)
        raise BadRow(f"the row holds a value of type {type(value).__name__}, which is not text")


def checked(value: Any) -> Any:
    return Budget().checked(value)
