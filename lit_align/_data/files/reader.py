"""A source's records after the user's transform, each with its place and its columns beside the text."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._core.user_code import imported
from lit_align._data.files.sources import Records, Source
from lit_align._data.formats.cells import ArrowRow
from lit_align._data.formats.columns import Columns, Seen, ids_of, value_at
from lit_align._data.formats.example import BadRow, Found, quote
from lit_align._data.formats.labels import as_number
from lit_align._data.formats.parser import Parser
from lit_align._data.settings import DataSettings

SOURCE_ROW = "source_row"  # a column that holds the row from which a prompt was taken


class RecordOrigin(NamedTuple):
    """Where a record stands in its source."""

    file: int
    line: int
    record: int
    own_ids: str | None = None  # its id columns, as JSON
    side_values: str | None = None  # of one of its rows, as `_side_values` gives them


class Record(NamedTuple):
    """What one record of a source became: its rows, or why it has none."""

    place: RecordOrigin
    rows: list[Any] | BadRow
    side_values: Sequence[str | None] = ()  # for each row

    def source_row(self, index: int) -> dict[str, Any]:
        """Return one of its rows, as the transform left it. What that took out must reach no output and no judge."""
        parts = [] if isinstance(self.rows, BadRow) else self.rows[index : index + 1]
        row = {name: value for part in parts if isinstance(part, Mapping) for name, value in part.items()}
        return row[SOURCE_ROW] if isinstance(row.get(SOURCE_ROW), dict) else row


class Reader:
    """The reader of one source's records, which also knows what becomes of a malformed one."""

    def __init__(self, source: Source, settings: DataSettings, *, lean: bool = False) -> None:
        self._lean = lean and settings.transform is None  # so nobody looks into an unknown column, such as an embedding
        self.source, self.settings = source, settings
        self.columns = Columns(settings.columns, shared=settings.has_named_sets)
        given = settings.transform
        self.transform = imported(given, "data.transform") if isinstance(given, str) else given
        if given is not None and not callable(self.transform):
            raise UserError(f"data.transform must be a function of one row, and {given!r} is not.")

    def __iter__(self) -> Iterator[Record]:
        with closing(self.source.records(self.columns.knows, self._lean)) as records:
            for file, line, number, row in records:
                record = self._record(RecordOrigin(file, line, number), row)
                yield record
                if isinstance(record.rows, BadRow) and not self.settings.skip_bad_rows:
                    return  # finding the next row may take long, as behind an endless line

    def _record(self, origin: RecordOrigin, row: Any) -> Record:
        rows = row if isinstance(row, BadRow) else self._transformed(row)
        if isinstance(rows, BadRow):
            return Record(origin, rows)
        try:
            side_values = [_side_values(self.settings, each, row) for each in rows]
        except BadRow as error:
            return Record(origin, error)
        # The ids are written beside predictions, so they are those that a transform has left, in all of its rows.
        ids = {ids_of(each) for each in rows}
        return Record(origin._replace(own_ids=ids.pop() if len(ids) == 1 else None), rows, side_values)

    def _transformed(self, row: Any) -> list[Any] | BadRow:
        if self.transform is None:
            return [row]
        try:
            rows = self.transform(deepcopy(row) if type(self.source) is Records else row)  # it may change its row
            rows = list(rows) if isinstance(rows, Iterator) else rows
        except Exception as cause:  # the user's code may raise anything
            error = BadRow(f"data.transform raised {type(cause).__name__}: {cause}")
            error.__cause__ = cause
            return error
        rows = rows if isinstance(rows, list | tuple) else [rows]
        if not all(isinstance(each, Mapping | None) for each in rows):
            return BadRow(f"data.transform must give a row, a list of rows or None, and gave {quote(rows)}")
        rows = [each for each in rows if each is not None]
        return [ArrowRow(each) for each in rows] if isinstance(row, ArrowRow) else rows

    def parsed(self, record: Record, parser: Parser, seen: Seen) -> list[list[Found]]:
        """Return what each of a record's rows holds."""
        if isinstance(record.rows, BadRow):
            raise record.rows
        file = record.place.file
        return [parser.parse(row, file, self.source.folder_of(file), seen) for row in record.rows]

    @contextmanager
    def at(self, place: RecordOrigin, seen: Seen) -> Iterator[None]:
        """An error in the block names the place. A malformed row is counted in `seen`, if such rows are skipped."""
        name = f"{self.source.files[place.file]}:{place.line}"
        try:
            yield
        except BadRow as error:
            if not self.settings.skip_bad_rows:
                remedy = "To skip and list such rows, set data.skip_bad_rows: true"
                raise UserError(f"{name}: {error}. {remedy}.") from error.__cause__
            seen["malformed", (place.file, place.line, str(error))] += 1
            seen["dropped", ("malformed", "unknown")] += 1
        except UserError as error:  # a fault of the settings, which skipping rows must not hide
            raise UserError(f"{name}: {error}") from error


def side_columns(settings: DataSettings) -> list[str]:
    """Return the columns that a row carries beside its text: a slice, a user, a time, or numbers for the loss."""
    named = [settings.slice_by, settings.hold_out_by, settings.hold_out_latest, *(settings.extra_columns or ())]
    return list(filter(None, named))


def _side_values(settings: DataSettings, row: object, raw: object) -> str | None:
    """Return those columns' values as JSON, by setting. One that a transform has left out comes from the `raw` row."""
    if not side_columns(settings):
        return None

    def read(name: str | None) -> Any:
        for each in (row, raw):
            value = value_at(each, name) if name and isinstance(each, Mapping) else None
            if value is not None and value == value and value != "":
                return value
        return None

    values = {
        "slice_by": _as_name(read(settings.slice_by)),
        "hold_out_by": _as_name(read(settings.hold_out_by)),
        "hold_out_latest": as_time(read(settings.hold_out_latest)),
        "extra_columns": {name: _as_finite(read(name), name) for name in settings.extra_columns or ()},
    }
    return json.dumps(values)


def _as_name(value: object) -> str | None:
    """Return a value as text, so that 7 in one file and 7.0 or "7" in another are the same."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return None if value is None else str(value).strip()[:200]


def as_time(value: object, needed_by: str = "data.hold_out_latest") -> float | None:
    """Return a time in seconds. A number stays as it is."""
    if value is None:
        return None
    if (number := as_number(value)) is not None:
        return float(number)
    try:
        moment = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value).strip())
    except ValueError:
        raise BadRow(f"{needed_by} needs a number or a time such as 2026-01-31T09:00, not {quote(value)}") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()


def _as_finite(value: Any, name: str) -> float:
    number = value if isinstance(value, bool) else as_number(value if isinstance(value, int | float) else str(value))
    if number is None or not math.isfinite(number):
        raise BadRow(f"data.extra_columns names {name!r}, which must hold a finite number, and holds {quote(value)}")
    return float(number)
