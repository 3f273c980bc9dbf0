"""A source's records, each with its place, after the user's transform."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._core.user_code import imported
from lit_align._data.files.sources import Records, Source
from lit_align._data.files.tables import Wanted
from lit_align._data.formats.cells import ArrowRow
from lit_align._data.formats.columns import Columns, Seen, ids_of, is_id
from lit_align._data.formats.envelopes import is_trace_column
from lit_align._data.formats.example import BadRow, Found, quote
from lit_align._data.formats.exports import is_export_column
from lit_align._data.formats.parser import Parser
from lit_align._data.formats.pictures import is_image_column
from lit_align._data.formats.side_columns import SideColumns
from lit_align._data.formats.unread import snake_case
from lit_align._data.formats.whole_source import may_rate
from lit_align._data.settings import DataSettings

SOURCE_ROW = "source_row"  # a column that holds the row from which a prompt was taken


class RecordOrigin(NamedTuple):
    """Where a record stands in its source."""

    file: int
    line: int
    record: int
    own_ids: str | None = None  # its id columns, as JSON
    shares_line: bool = False  # with the record before, as in JSON on one line
    side_values: str | None = None  # of one of its rows, as `SideColumns.values` gives them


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

    def __init__(self, source: Source, settings: DataSettings, *, keeps_raw: bool = False) -> None:
        self.source = source
        self.columns = Columns(settings.columns, shared=settings.has_named_sets)
        self.side = SideColumns(settings)
        self.skip_bad_rows = settings.skip_bad_rows
        self.keeps_raw = keeps_raw
        self._joined_by = [] if settings.feedback is None else ["context", snake_case(settings.feedback_key or "")]
        given = settings.transform
        self.transform = imported(given, "data.transform") if isinstance(given, str) else given
        if given is not None and not callable(self.transform):
            raise UserError(f"data.transform must be a function of one row, and {given!r} is not.")

    def __iter__(self) -> Iterator[Record]:
        previous = None
        with closing(self.source.records(Wanted(self.columns.knows, self._needs))) as records:
            for file, line, number, row in records:
                record = self._record(RecordOrigin(file, line, number, shares_line=previous == (file, line)), row)
                yield record
                if isinstance(record.rows, BadRow) and not self.skip_bad_rows:
                    return  # finding the next row may take long, as behind an endless line
                previous = file, line

    def _needs(self, column: str) -> bool:
        if self.transform is not None or self.keeps_raw or snake_case(column) in self._joined_by:
            return True
        tests = (
            self.columns.knows,
            is_id,
            self.side.reads,
            is_export_column,
            is_image_column,
            is_trace_column,
            may_rate,
        )
        return any(test(column) for test in tests)

    def _record(self, origin: RecordOrigin, row: Any) -> Record:
        rows = row if isinstance(row, BadRow) else self._transformed(row)
        if isinstance(rows, BadRow):
            return Record(origin, rows)
        try:
            side_values = [self.side.values(each, row) for each in rows]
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
        try:
            yield
        except BadRow as error:
            cause = f"record {place.record + 1:,}: " * place.shares_line + str(error)
            if not self.skip_bad_rows:
                raise UserError(
                    f"{self._name(place)}: {cause}. To skip and list such rows, set data.skip_bad_rows: true."
                ) from error.__cause__
            seen["malformed", (place.file, place.line, cause)] += 1
            seen["dropped", ("malformed", "unknown")] += 1
        except UserError as error:  # a fault of the settings, which skipping rows must not hide
            raise UserError(f"{self._name(place)}: {error}") from error

    def _name(self, place: RecordOrigin) -> str:
        return f"{self.source.files[place.file]}:{place.line}"
