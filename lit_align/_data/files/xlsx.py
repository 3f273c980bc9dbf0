"""Rows of a workbook's sheets, with each cell as the spreadsheet shows it."""

import datetime
import re
import warnings
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any
from xml.etree import ElementTree
from zipfile import ZipFile

from lit_align._data.files.splits import choose_split, splits_of
from lit_align._data.files.tables import HEADER_WITHIN, Knows, find_header, named_rows
from lit_align._data.files.text_files import BadFile, Lines, open_bytes
from lit_align._data.formats.labels import word_meaning
from lit_align._data.formats.limits import MAX_LINE, TOO_LARGE, Unreadable

_LAST_ROW = 1_048_576  # of any sheet that Excel opens
_MOST_SHARED_BYTES, _MOST_COMPRESSION = 1 << 27, 100
_CELL_END = re.compile(rb"[/:](?:c|si|row)>")
# openpyxl stores no result with a formula. XlsxWriter stores 0, and asks Excel to calculate when it opens the file.
_NO_RESULT = re.compile(rb'<c r="\w+"(?: s="\d+")?><f>[^<]*+</f>(?:<v ?/>|<v></v>|</c>)')
_ZERO_RESULT = b"</f><v>0</v>"
_ASKS_TO_CALCULATE = b'fullCalcOnLoad="1"'
# What XML cannot hold. openpyxl has already dropped the mark of a typed "_x2024_", so its `unescape` would garble that.
_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF])_", re.IGNORECASE)
_RATING_NAMES = {"label", "rating", "score", "winner"}
_LEGEND_TITLE = re.compile(r"legend\w*|key|code ?book|read ?me|glossary|(data )?dictionary", re.IGNORECASE)


def sheet_titles(path: Path) -> list[str]:
    """Return the titles of a workbook's sheets without reading their cells. Damage is reported when they are read."""
    with suppress(Exception), open_bytes(path) as file, ZipFile(file) as archive:
        with archive.open("xl/workbook.xml") as part:
            book = ElementTree.fromstring(part.read(MAX_LINE))
        return [sheet.attrib["name"] for sheet in book.iterfind("{*}sheets/{*}sheet")]
    return []


class Sheet:
    """One sheet. `formulas` is the same sheet with its formulas, where some have no stored result."""

    def __init__(self, values: Any, formulas: Any, knows: Knows) -> None:
        self.title: str = values.title
        self._values = values
        self._formulas = formulas
        self._knows = knows
        with closing(self._cells()) as rows:
            self._head = list(islice(rows, HEADER_WITHIN))
        self.likeness, self._header_at = find_header(self._head, knows)
        self.header = self._head[self._header_at] if self._head else []
        self.known = {name.strip().lower() for name in self.header if knows(name)}

    def rows(self) -> Lines:
        """Return the rows below the header, each with its number in the sheet."""
        return named_rows(enumerate(self._cells(), 1), self._header_at, self._knows, padded=True)

    def is_legend(self) -> bool:
        """Return whether this is a short sheet that explains the data, by its title or by listing column names."""
        if len(self._head) == HEADER_WITHIN:
            return False
        firsts = {row[0] for row in self._head if row and row[0].strip()}
        names = sum(map(self._knows, firsts))
        return bool(_LEGEND_TITLE.fullmatch(self.title.strip())) or (names > 2 and 3 * names >= len(firsts))

    def has_columns_like(self, best: "Sheet") -> bool:
        """Return whether the header is that of examples. A summary of ratings has names that we know too."""
        if self.header == best.header or (self.known and self.known == best.known):
            return True
        return len(self.known) > 1 and not self.known <= _RATING_NAMES

    def width(self) -> int:
        """Return the number of the last column that holds something."""
        return max((at for row in self._head for at, cell in enumerate(row, 1) if cell.strip()), default=0)

    def thumb_columns(self) -> set[int]:
        """Return the columns that hold nothing but yes and no below the header."""
        rows = self._head[self._header_at + 1 :] or self._head
        filled = [(at, cell) for row in rows for at, cell in enumerate(row) if cell.strip()]
        others = {at for at, cell in filled if cell not in ("1", "0", "-1") and word_meaning(cell) is None}
        return {at for at, _ in filled} - others

    def _cells(self) -> Generator[list[str], None, None]:
        """Yield each row as a list of texts."""
        if self._formulas is None:
            yield from ([_shown(cell) for cell in row] for row in _sheet_rows(self._values))
            return
        for values, formulas in zip(_sheet_rows(self._values), _sheet_rows(self._formulas), strict=True):
            yield [_shown_or_typed(value, formula) for value, formula in zip(values, formulas, strict=True)]


@contextmanager
def open_sheets(path: Path, knows: Knows) -> Iterator[list[Sheet]]:
    """Yield a workbook's sheets, which can be read until the block ends."""
    import openpyxl

    with open_bytes(path) as file, ExitStack() as books:

        def load(*, data_only: bool) -> list[Any]:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which we do not read
                book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            return books.enter_context(closing(book)).worksheets

        lacks_results = _look_over(file)
        values = load(data_only=True)
        formulas = load(data_only=False) if lacks_results else [None] * len(values)
        yield [Sheet(*views, knows) for views in zip(values, formulas, strict=True)]


def choose_sheets(sheets: list[Sheet], role: str, title: str | None) -> list[Sheet]:
    """Return the sheet with that title, or else all that have the columns and belong to no other split."""
    titles = ", ".join(repr(sheet.title) for sheet in sheets)
    if named := [sheet for sheet in sheets if title and sheet.title.lower() == title.lower()]:
        return named
    if title not in (None, "train"):
        raise BadFile(None, f"it has the sheets {titles}, and no {title!r}")
    sheets = [sheet for sheet in sheets if sheet.width() and not sheet.is_legend()] or sheets
    best = max(sheets, key=lambda sheet: sheet.likeness)
    with_columns = [sheet for sheet in sheets if sheet.has_columns_like(best)]
    for sheet in sheets:
        if sheet not in with_columns and sheet.width() == best.width() and sheet.thumb_columns() & best.thumb_columns():
            raise BadFile(
                None,
                f"the sheet {sheet.title!r} seems to hold rated rows, and lacks the header of {best.title!r}. "
                f"Give it that header, or read one sheet, as in FILE.xlsx:{best.title}",
            )
    splits, doubtful = splits_of([[sheet.title] for sheet in with_columns])
    if doubtful and len(set(splits)) > 1:
        raise BadFile(
            None,
            f"it is not clear whether the sheet {with_columns[doubtful[0]].title!r} is a {splits[doubtful[0]]} split. "
            f"Rename it, or list the sheets to read, as in [FILE.xlsx:{best.title}, ...]",
        )
    chosen = choose_split(set(splits), title or role)
    if chosen is None:
        raise BadFile(None, f"it has the sheets {titles}. Choose one, as in FILE.xlsx:{best.title}")
    return [sheet for sheet, split in zip(with_columns, splits, strict=True) if split == chosen]


def _look_over(file: IO[bytes]) -> bool:
    """Refuse what openpyxl would unpack whole. Return whether there are formulas that were never calculated."""
    no_result = zero_result = asks_to_calculate = False
    with ZipFile(file) as archive:
        for part in archive.infolist():
            if not part.filename.endswith((".xml", ".rels")) or "pivotCache" in part.filename:
                continue
            if "worksheets/" not in part.filename and part.file_size > max(
                _MOST_SHARED_BYTES, _MOST_COMPRESSION * part.compress_size
            ):
                raise BadFile(None, f"{TOO_LARGE}, or the workbook's text unpacks to {part.file_size:,} bytes")
            with archive.open(part) as stream:
                in_one_cell = 0
                text = b""
                while block := stream.read(1 << 20):
                    in_one_cell = 0 if _CELL_END.search(block) else in_one_cell + len(block)
                    if in_one_cell > MAX_LINE:
                        raise BadFile(None, TOO_LARGE.replace("the row", "a cell"))
                    text = text[-(1 << 18) :] + block  # a cell may lie across two blocks
                    no_result = no_result or bool(_NO_RESULT.search(text))
                    zero_result = zero_result or _ZERO_RESULT in text
                    asks_to_calculate = asks_to_calculate or _ASKS_TO_CALCULATE in text
    return no_result or (zero_result and asks_to_calculate)


def _sheet_rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs record a wrong size
    for number, row in enumerate(sheet.iter_rows()):
        if number == _LAST_ROW:
            raise BadFile(None, f"a row's number is above the limit of a sheet, {_LAST_ROW:,}")
        yield row


def _shown_or_typed(value: Any, formula: Any) -> str:
    """Return the cell's text. pandas stores text that starts with = as a formula, which has no result."""
    if formula.data_type != "f" or _shown(value) not in ("", "0"):
        return _shown(value)
    text = formula.value
    uses_its_row = rf"(?<![\w$])\$?[A-Z]{{1,3}}{formula.row}(?!\w)"
    if isinstance(text, str) and not re.search(uses_its_row, text):
        return _unescaped(text)
    return Unreadable(
        str(getattr(text, "text", text)),
        f"the cell {formula.coordinate} holds a formula that was never calculated. If it is one, open and save the "
        "workbook in a spreadsheet program. If it is text, save the rows as CSV",
    )


def _unescaped(text: str) -> str:
    text = _ESCAPE.sub(lambda code: chr(int(code[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")  # joins the halves of an emoji


def _shown(cell: Any) -> str:
    """Return the cell as a spreadsheet shows it."""
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(value, f"the cell {cell.coordinate} holds the spreadsheet error {value}")
    if isinstance(value, str):
        return _unescaped(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(value)
    if zeros := re.fullmatch(r"0+(?:\.(0+))?(%?)", cell.number_format):
        percent = zeros[2]
        number = round(value * 100, 10) if percent else value
        text = f"{number:0{len(zeros[0]) - len(percent)}.{len(zeros[1] or '')}f}"
        if float(text) == number:
            return text + percent
    return f"{value:.15g}"
