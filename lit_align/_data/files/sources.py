"""The three kinds of source, files, a `datasets.Dataset` and a list, behind one way to hash and to read them."""

import json
import os
import re
import sys
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from lit_align._core.disk import cache_folder, lock, prepare_to_write
from lit_align._core.errors import UserError, shown
from lit_align._data.files.parquet import arrow_rows, read_parquet
from lit_align._data.files.tables import Knows, read_csv
from lit_align._data.files.text_files import BadFile, find_encoding, open_bytes, read_json
from lit_align._data.files.xlsx import choose_sheets, open_sheets, sheet_titles

_BLOCK = 1 << 22
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx")
DEMO = Path(__file__).with_name("demo.jsonl")  # which messages call by the name of its source
OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")

_COMPRESSED = re.compile(r"\.(gz|bz2|xz|lzma|zst|lz4)$")
# What logrotate and Python's logging add to a name: ".1", "-20260131" or ".2026-01-31_09".
_ROTATED = re.compile(rf"(.*(?:{'|'.join(map(re.escape, SUFFIXES))}))[._-]\d[\dtz:._-]*")
_PACKED_STARTS = {b"\x1f\x8b": "ends in .gz", b"\x28\xb5\x2f\xfd": "ends in .zst, with zstandard installed"}


class Content(NamedTuple):
    """What a file held at one moment. A log may grow, or be rotated, while we read it."""

    size: int
    digest: str


def _content_of(path: Path, size: int | None = None, copy_to: IO[bytes] | None = None) -> Content:
    """Return the file's first `size` bytes, or all that it holds now."""
    digest, done = sha256(), 0
    try:
        size = path.stat().st_size if size is None else size
        file = path.open("rb")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    with file:
        while block := file.read(min(_BLOCK, size - done)):
            digest.update(block)
            done += len(block)
            if copy_to:
                copy_to.write(block)
    return Content(done, digest.hexdigest())


def bare_name(path: Path) -> Path:
    """Return a file's name in lower case, without what compression and log rotation have added."""
    name = _COMPRESSED.sub("", path.name.lower())
    rotated = _ROTATED.fullmatch(name)
    return Path(rotated[1] if rotated else name)


def suffix_of(path: Path) -> str:
    """Return the suffix that names a file's format: ".jsonl" for feedback.jsonl.2.gz."""
    return bare_name(path).suffix


def writable(name: str) -> str:
    """Return a name that any UTF-8 file can hold. The bytes of a Latin-1 file name are spelled out."""
    return shown(name).encode(errors="surrogateescape").decode(errors="backslashreplace")


class Source(ABC):
    """Where rows come from."""

    def __init__(self, name: str, files: list[str] | None = None) -> None:
        self.name = writable(name)
        self.files = [writable(file) for file in files or [name]]  # a workbook with several sheets has one for each
        self.notes: list[str] = []  # on what was chosen when the source was found
        self.remarks: list[tuple[int, str]] = []  # on how a file was read, by its index in `files`
        self.slice = ("", "")  # the records to read, as the user wrote the two ends: "", "100", "-100" or "10%"

    @abstractmethod
    def digest(self) -> str:
        """Return a hash of the content, wherever it lies."""

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Within the block, read exactly the content that `digest` stands for."""
        yield

    def leave_out(self, what: str, paths: list[Path]) -> None:
        """Note the paths that were left out when the source was found, if there are any."""
        if paths:
            more = f" and {len(paths) - 5:,} more" if len(paths) > 5 else ""
            self.notes.append(f"{what} are left out: {', '.join(path.name for path in paths[:5])}{more}")

    def keep_slice(self, name: str, start: str, stop: str) -> None:
        """Read only some records from now on."""
        self.name = writable(name)
        self.slice = (start, stop)

    @abstractmethod
    def read(self, knows: Knows, lean: bool) -> Generator[tuple[int, int, Any], None, None]:
        """Yield each row, or BadRow, behind its file's index and its line. A `lean` one may lack unknown bulk."""

    def records(self, knows: Knows, lean: bool = False) -> Generator[tuple[int, int, int, Any], None, None]:
        """Each row, or BadRow, behind its file's index, its line and its number. Without lines, rows count from 1."""
        start, stop = self._bounds(knows)
        with closing(self.read(knows, lean)) as rows:
            for number, (file, line, row) in islice(enumerate(rows), start, stop):
                yield file, line, number, row

    def _bounds(self, knows: Knows) -> tuple[int, int]:
        """`slice` in records, rounded as `datasets` does."""
        count = sys.maxsize
        if not all(bound.isdigit() or not bound for bound in self.slice):  # only then must the rows be counted
            count = sum(1 for _ in self.read(knows, lean=True))
        ends = (round(float(end[:-1]) * count / 100) if "%" in end else int(end) if end else None for end in self.slice)
        return slice(*ends).indices(count)[:2]

    def folder_of(self, file: int) -> Path:
        """Return the folder at which a file's relative paths start."""
        return Path()


class Part(NamedTuple):
    """A file, or the one sheet of it that the user named."""

    path: Path
    sheet: str | None = None


class Files(Source):
    """One or more files. `role` chooses among the splits inside a file. One with several names is read once."""

    def __init__(self, name: str, parts: Iterable[Part], role: str, encoding: str | None = None) -> None:
        first_names: dict[tuple[str, str | None], Part] = {}
        for part in parts:
            first_names.setdefault((os.path.realpath(part.path), part.sheet), part)
        self.parts = list(first_names.values())
        self.paths = [part.path for part in self.parts]
        self._role = role
        self._encoding = encoding
        self._contents: dict[Path, Content] = {}
        self._copies: dict[Path, Path] = {}  # that are read in place of the files, while those are frozen
        self._places: list[tuple[Part, str | None]] = []  # for each of `files`, its part and its sheet's title
        for part in self.parts:
            titles = sheet_titles(part.path) if suffix_of(part.path) in (".xlsx", ".xlsm") else []
            self._places += [(part, title) for title in (None, *(titles if len(titles) > 1 else ()))]
        self._index = {place: number for number, place in enumerate(self._places)}
        files = [f"{part.path}:{title}" if title else str(part.path) for part, title in self._places]
        super().__init__(name, None if self.paths == [DEMO] else files)

    def digest(self) -> str:
        digests = []
        for path, sheet in self.parts:
            digests.append(suffix_of(path) + self._content(path).digest)
            if sheet:
                digests.append(f"sheet {sheet}")
            if self._role != "train" and suffix_of(path) not in (".jsonl", ".csv", ".parquet"):  # it may hold splits
                digests.append(self._role)
        return " ".join(digests)

    def folder_of(self, file: int) -> Path:
        return self._places[file][0].path.parent

    def _content(self, path: Path) -> Content:
        """Return what the file held when we first looked."""
        if path not in self._contents:
            self._contents[path] = _content_of(path)
        return self._contents[path]

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Within the block, read a private copy of each file as it was. What was appended since is left out."""
        prepare_to_write("data")
        # Once the lock is released, another job may take the folder for a leftover, and remove it at the same time.
        temporary = tempfile.TemporaryDirectory(prefix=".copy-", dir=cache_folder("data"), ignore_cleanup_errors=True)
        with temporary as folder, lock(Path(folder, ".lock")):
            try:
                for number, path in enumerate(dict.fromkeys(self.paths)):
                    content = self._content(path)
                    self._copies[path] = Path(folder, str(number), path.name)
                    self._copies[path].parent.mkdir()
                    with self._copies[path].open("wb") as copy:
                        if _content_of(path, content.size, copy) != content:
                            raise UserError(f"{path} was rewritten while this job was reading it. Start the job again.")
                yield
            finally:
                self._copies = {}

    def read(self, knows: Knows, lean: bool) -> Generator[tuple[int, int, Any], None, None]:
        self.remarks.clear()
        for part in self.parts:
            file = self._index[part, None]
            with self._naming(file):
                path = self._copies.get(part.path, part.path)
                kind = _kind_of(path)
                if kind == "xlsx":
                    yield from self._read_workbook(part, path, knows)
                    continue
                if kind == "parquet":
                    rows = read_parquet(path, knows if lean else lambda _: True)
                elif kind == "json":
                    is_lines = suffix_of(path) != ".json"
                    rows = read_json(path, find_encoding(path, self._encoding), self._role, lines=is_lines)
                else:
                    rows = read_csv(path, find_encoding(path, self._encoding), knows)
                yield from ((file, line, row) for line, row in rows)

    @contextmanager
    def _naming(self, file: int) -> Iterator[None]:
        """Turn an error in the block into a message that names the file."""
        try:
            yield
        except UserError:
            raise
        except BadFile as error:
            line, cause = error.args
            raise UserError(f"{self.files[file]}{f':{line}' if line else ''}: {cause}.") from None
        except Exception as error:  # on a damaged file, gzip, Arrow and openpyxl raise a dozen kinds between them
            raise UserError(f"{self.files[file]} is damaged, or is not what its name says: {error}") from error

    def _read_workbook(self, part: Part, path: Path, knows: Knows) -> Iterator[tuple[int, int, Any]]:
        workbook = self._index[part, None]
        with open_sheets(path, knows) as sheets:
            chosen = choose_sheets(sheets, self._role, part.sheet)
            others = [repr(sheet.title) for sheet in sheets if sheet not in chosen and sheet.width()]
            if others and not part.sheet:
                self.remarks.append((workbook, f"sheets of other columns or splits are left out: {', '.join(others)}"))
            for sheet in chosen:
                file = self._index.get((part, sheet.title), workbook)
                with self._naming(file):
                    yield from ((file, line, row) for line, row in sheet.rows())


def _kind_of(path: Path) -> str:
    """Return "parquet", "xlsx", "json" or "csv", by the file's first bytes and its name."""
    suffix = suffix_of(path)
    if suffix in (".zip", ".7z", ".rar", ".tar", ".tgz"):
        raise BadFile(None, "an archive cannot be read. Unpack it, and give its folder")
    with open_bytes(path) as stream:
        start = stream.read(4)
    for mark, condition in _PACKED_STARTS.items():
        if start.startswith(mark):
            raise BadFile(None, f"it is compressed, and is unpacked only if its name {condition}")
    if start == b"PAR1" or suffix == ".parquet":
        return "parquet"
    if start == b"\xd0\xcf\x11\xe0" or suffix in OTHER_SPREADSHEETS:
        raise BadFile(None, "this kind of spreadsheet cannot be read. Save it as xlsx or CSV, with no password")
    if start == b"PK\x03\x04" or suffix == ".xlsx":
        return "xlsx"
    looks_like_json = start.removeprefix(b"\xef\xbb\xbf").startswith((b"{", b"["))
    if "json" in suffix or (suffix not in SUFFIXES and looks_like_json):
        return "json"
    return "csv"


class Records(Source):
    """Rows in memory."""

    def __init__(self, name: str, rows: Sequence[Any]) -> None:
        super().__init__(name)
        self.rows = rows

    def digest(self) -> str:
        return digest_of_rows(self.rows)

    def read(self, knows: Knows, lean: bool) -> Generator[tuple[int, int, Any], None, None]:
        return ((0, number, row) for number, row in enumerate(self.rows, 1))


def digest_of_rows(rows: Iterable[Any]) -> str:
    """Return a hash of rows in memory."""
    state = sha256()
    for row in rows:
        try:
            text = json.dumps(row, default=_as_plain)
        except TypeError:  # a key that JSON cannot hold
            text = repr(row)
        except (ValueError, RecursionError):  # it has no end, or too many digits, so no cache may stand for it
            text = str(uuid.uuid4())
        state.update(text.encode(errors="backslashreplace") + b"\n")
    return state.hexdigest()


def _as_plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "getexif"):  # an image of pillow, whose repr says nothing of its content
        return [
            value.mode,
            value.size,
            value.getpalette(),
            str(dict(value.getexif())),
            sha256(value.tobytes()).hexdigest(),
        ]
    return repr(value)


class ArrowRecords(Records):
    """A `datasets.Dataset`."""

    rows: Any

    def digest(self) -> str:
        if self.rows.format["type"] == "custom":  # rows are made as they are read
            return super().digest()
        # Its own fingerprint names the steps that made it, and misses a change to what they read.
        state = sha256(repr(self.rows.features).encode())
        for table in self.rows.with_format("arrow").iter(4096):
            for batch in table.to_batches():
                state.update(batch.serialize())
        return state.hexdigest()

    def read(self, knows: Knows, lean: bool) -> Generator[tuple[int, int, Any], None, None]:
        features = self.rows.features
        names = {column: getattr(feature, "names", None) for column, feature in features.items()}
        if self.rows.format["type"] == "custom":  # the features do not describe the rows that it makes
            rows = arrow_rows(self.rows, (), names)
        else:  # as they are stored, so that an image is its bytes or its path
            stored = (row for table in self.rows.with_format("arrow").iter(64) for row in table.to_pylist())
            rows = arrow_rows(stored, features.arrow_schema, names)
        return ((0, number, row) for number, row in enumerate(rows, 1))
