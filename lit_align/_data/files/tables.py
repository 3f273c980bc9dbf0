"""Rows of tables, and of CSV and TSV files in particular. Every cell is text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from lit_align._data.files.text_files import FENCE, BadFile, Lines, open_text
from lit_align._data.formats.cells import TableRow
from lit_align._data.formats.example import BadRow
from lit_align._data.formats.limits import MAX_CHARACTERS, MAX_COLUMNS, MAX_LINE, TOO_LARGE, bad_encoding

Knows = Callable[[str], bool]  # whether a column's name means something to us, which tells a header from a row

HEADER_WITHIN = 50  # rows
_TOTAL = re.compile(r"\s*((grand |sub-?)?totals?|sum|average)[\s:]*+[\d\s.,%+-]*", re.IGNORECASE)


def find_header(rows: Iterable[list[str]], knows: Knows) -> tuple[tuple[int, int], int]:
    """Return how much a row looks like the header, and its index: the first with the most known names, or widest."""
    scores, names = [], []
    for cells in islice(rows, HEADER_WITHIN):
        known = {cell for cell in cells if len(cell) < 200 and knows(cell)}
        width = max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)
        scores.append((len(known), 0 if len(known) > 1 else width))
        names.append(known)
    if not scores:
        return (0, 0), 0
    best = scores.index(max(scores))
    # Where files were joined, the first may have fewer columns. Its rows are no title.
    earlier = [at for at in range(best - 1) if len(names[at]) > 1 and names[at] <= names[best]]
    return scores[best], min(earlier, default=best)


def named_rows(rows: Lines, header_at: int, knows: Knows, *, padded: bool) -> Lines:
    """`padded` says that a short row only lacks empty cells."""
    line, header = next(islice(rows, header_at, None), (0, []))
    if isinstance(header, BadRow):
        raise BadFile(line, str(header))
    if len(header) > MAX_COLUMNS:
        raise BadFile(line, f"the header has more than the limit of {MAX_COLUMNS:,} columns")
    if cause := bad_encoding(",".join(header)):
        raise BadFile(line, cause)
    used = [name for name in header if knows(name)]
    if twice := [name for name, count in Counter(used).items() if count > 1]:
        raise BadFile(line, f"two columns are named {twice[0]!r}")
    needed = 0 if padded or not used else header.index(used[-1]) + 1
    total = None  # a row that starts with "Total", until we know whether it is the last
    for line, cells in rows:
        if not isinstance(cells, BadRow):
            if not "".join(cells).strip():
                continue
            names = [cell.lstrip("\ufeff") for cell in cells]
            if cells == header or (len(used) > 1 and set(names).issuperset(used)):  # as where files were joined
                if any(first != second for first, second in zip_longest(header, names, fillvalue="")):
                    raise BadFile(line, "a second header has other columns. Give each table its own file or sheet")
                continue
        if total:
            yield total
        total, row = None, _row(header, cells, needed, padded=padded)
        if not isinstance(cells, BadRow) and len(cells) < 1000 and _TOTAL.fullmatch(" ".join(cells)):
            total = line, row
        else:
            yield line, row
    if total:
        yield total[0], BadRow("the last row is a total of the rows above it, and no example. Remove it")


def _row(header: list[str], cells: list[str] | BadRow, needed: int, *, padded: bool) -> TableRow | BadRow:
    if isinstance(cells, BadRow):
        return cells
    if len(cells) == 1 and cells[0].strip() == "```":
        return BadRow(FENCE)
    if len(cells) < needed or (not padded and "".join(cells[len(header) :]).strip()):
        return BadRow(f"the row has {len(cells)} cells, and the header has {len(header)}")
    return TableRow({name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name.strip()})


def read_csv(path: Path, encoding: str, knows: Knows) -> Lines:
    with open_text(path, encoding, newline="") as file:
        head = file.read(1 << 18).removeprefix("\ufeff")
    # Where every line break is CRLF, those inside cells were converted too. Elsewhere they are the text's own.
    newline = "" if re.search(r"(?<!\r)\n", head) else None
    with ExitStack() as stack, open_text(path, encoding, newline) as file:
        stack.callback(csv.field_size_limit, csv.field_size_limit(MAX_CHARACTERS))  # it holds for the whole process
        dialect, header_at = _find_dialect(head, knows)
        if dialect["delimiter"] == "\t" and _never_quotes(file):
            dialect["quoting"] = csv.QUOTE_NONE
        reader = csv.reader(_lines(file), strict=True, **dialect)
        yield from named_rows(_csv_rows(reader), header_at, knows, padded=False)


def _lines(file: TextIO) -> Iterator[str]:
    """From the file's start."""
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
        if len(line) == MAX_LINE:
            raise BadFile(number, TOO_LARGE)
        yield line.removeprefix("\ufeff") if number == 1 else line


def _find_dialect(head: str, knows: Knows) -> tuple[dict[str, Any], int]:
    def rows(delimiter: str) -> Iterator[list[str]]:
        return csv.reader(io.StringIO(head, newline=""), delimiter=delimiter)

    headers = {delimiter: find_header(rows(delimiter), knows) for delimiter in ",;\t|"}
    delimiter = max(headers, key=lambda delimiter: headers[delimiter][0])
    at = headers[delimiter][1]
    # A space after the delimiter is layout only if the header and the next row have it everywhere, except before
    # a cell that needs quotes, where writers leave it out.
    first = [cell for cells in islice(rows(delimiter), at, at + 2) for cell in cells[1:]]
    spaced = all(cell.startswith(" ") or set(cell) & {delimiter, '"', "\n"} for cell in first)
    return {"delimiter": delimiter, "skipinitialspace": spaced}, at


def _never_quotes(file: TextIO) -> bool:
    """Database exports write TSV with no quoting: it fails as CSV, and has as many tabs in every line."""
    with suppress(csv.Error):
        for _ in csv.reader(_lines(file), delimiter="\t", strict=True):
            pass
        return False
    return len({line.count("\t") for line in _lines(file)} - {0}) == 1


def _csv_rows(reader: Any) -> Lines:
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise BadFile(line, f"{TOO_LARGE}, or a quote is never closed") from None
            cause = 'a quote is not closed, or one inside a quoted cell is not doubled ("")'
            if reader.line_num > line:  # it may have swallowed rows, which could not be counted
                raise BadFile(line, cause) from None
            yield line, BadRow(cause)
