"""A source's records, each with its place, after the user's transform."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._data.files.sources import Records, Source
from lit_align._data.files.tables import Wanted
from lit_align._data.files.transform import Transform
from lit_align._data.formats.cells import ArrowRow
from lit_align._data.formats.columns import Columns, ids_of, is_id
from lit_align._data.formats.example import BadRow


class RecordOrigin(NamedTuple):
    """Where a record stands in its source."""

    file: int
    line: int
    record: int
    own_ids: str | None = None  # its id columns, as JSON
    shares_line: bool = False  # with the record before, as in JSON on one line


class Record(NamedTuple):
    """What one record of a source became: its rows, or why it has none."""

    place: RecordOrigin
    rows: list[Any] | BadRow


class Reader:
    """The reader of one source's records, which also knows what becomes of a malformed one."""

    def __init__(self, source: Source, columns: Columns, transform: Transform | None, *, skip_bad_rows: bool) -> None:
        self.source, self.columns, self.transform, self.skip_bad_rows = source, columns, transform, skip_bad_rows

    def __iter__(self) -> Iterator[Record]:
        knows, previous = self.columns.knows, None
        wanted = Wanted(knows, lambda name: self.transform is not None or knows(name) or is_id(name))
        with closing(self.source.records(wanted)) as records:
            for file, line, number, row in records:
                rows = row if isinstance(row, BadRow) else self._transformed(row)
                ids = None if isinstance(rows, BadRow) else ids_of(row, *rows[: len(rows) == 1 and rows[0] is not row])
                yield Record(RecordOrigin(file, line, number, ids, previous == (file, line)), rows)
                if isinstance(rows, BadRow) and not self.skip_bad_rows:
                    return  # finding the next row may take long, as behind an endless line
                previous = file, line

    def _transformed(self, row: Any) -> list[Any] | BadRow:
        if self.transform is None:
            return [row]
        try:
            rows = self.transform(deepcopy(row) if type(self.source) is Records else row)  # it may change its row
        except BadRow as error:
            return error
        return [ArrowRow(each) for each in rows] if isinstance(row, ArrowRow) else rows

    @contextmanager
    def at(self, place: RecordOrigin, malformed: list[dict[str, Any]]) -> Iterator[None]:
        """An error in the block names the place. A malformed row is added to the list, if such rows are skipped."""
        try:
            yield
        except BadRow as error:
            cause = f"record {place.record + 1:,}: " * place.shares_line + str(error)
            if not self.skip_bad_rows:
                raise UserError(
                    f"{self._name(place)}: {cause}. To skip and list such rows, set data.skip_bad_rows: true."
                ) from error.__cause__
            malformed.append({"file": place.file, "line": place.line, "cause": cause})
        except UserError as error:  # a fault of the settings, which skipping rows must not hide
            raise UserError(f"{self._name(place)}: {error}") from error

    def _name(self, place: RecordOrigin) -> str:
        return f"{self.source.files[place.file]}:{place.line}"
