"""The user's own function from a raw row to the rows that we read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lit_align._core.errors import UserError
from lit_align._core.user_code import imported
from lit_align._data.formats.example import BadRow, quote


class Transform:
    """`data.transform`, given as a function or as its import path."""

    def __init__(self, given: Callable[[Any], Any] | str) -> None:
        self.function = imported(given, "data.transform") if isinstance(given, str) else given
        if not callable(self.function):
            raise UserError(f"data.transform must be a function of one row, and {given!r} is not.")

    def __call__(self, row: Any) -> list[Any]:
        try:
            rows = self.function(row)
            rows = list(rows) if isinstance(rows, Iterator) else rows
        except Exception as error:  # the user's code may raise anything
            raise BadRow(f"data.transform raised {type(error).__name__}: {error}") from error
        rows = [] if rows is None else [rows] if isinstance(rows, Mapping) else rows
        if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping | None) for row in rows):
            raise BadRow(f"data.transform must give a row, a list of rows or None, and gave {quote(rows)}")
        return [row for row in rows if row is not None]
