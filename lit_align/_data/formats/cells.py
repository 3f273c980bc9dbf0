"""Lists and mappings that were saved as text, as they are in a table's cells."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lit_align._data.formats.example import BadRow
from lit_align._data.formats.limits import MAX_PRINTED, checked

_TOKENS = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|,\s*+dtype=[^()]*+|[\w.+-]++\(?|\S""")
_CONSTRUCTOR = re.compile(r"(array|np\.\w+)\(")
_LITERAL = re.compile(r"""(?s)['"].+|[][{}(),:]|True|False|None|[+-]?[\d.]++(e[+-]?\d++)?""")


class TableRow(dict[str, Any]):
    """A row of a CSV file or a sheet. Its cells can hold nothing but text."""


class ArrowRow(dict[str, Any]):
    """A row of a Parquet file or a `datasets.Dataset`. Its mappings have every key that any row has, with nulls."""


def decoded(value: Any) -> Any:
    """A list or mapping that was saved as a string: as JSON, or as Python or numpy print it. Anything else stays."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _printed):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return checked(parse(value))
    return value


def as_list(value: Any) -> list[Any]:
    """Return a list's items, or a single value as one item. Each may have been saved as a string."""
    value = decoded(value)
    return [decoded(item) for item in value] if isinstance(value, list) else [value]


def _printed(text: str) -> Any:
    """Return what Python or numpy printed. numpy puts no commas between items, and Python reads ['a' 'b'] as ['ab']."""
    tokens: list[str] = []
    after_value = False
    for match in _TOKENS.finditer(text):
        token = match[0]
        if token.startswith(",") and token != ",":  # the dtype
            continue
        if _CONSTRUCTOR.fullmatch(token):
            token = "("
        elif token == "nan":
            token = "None"
        elif not _LITERAL.fullmatch(token):  # prose, or a quote that is never closed
            raise ValueError(token)
        if len(tokens) == MAX_PRINTED:
            raise BadRow(f"a printed list has more than the limit of {MAX_PRINTED:,} values and brackets")
        if after_value and token not in "]}),:":
            token = "," + token
        tokens.append(token)
        after_value = token[-1] not in "[{(,:"
    return ast.literal_eval("".join(tokens))


def without_nulls(value: Any) -> Any:
    """The value without the keys that hold null, at any depth."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
