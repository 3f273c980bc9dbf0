"""Chooses the files that a path, a glob or a folder stands for."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from lit_align._core.errors import UserError
from lit_align._data.files.sources import OTHER_SPREADSHEETS, SUFFIXES, Files, Part, bare_name, suffix_of
from lit_align._data.files.splits import require_split, splits_of
from lit_align._data.formats.columns import is_known, normalized

_METADATA = ("dataset_info.json", "dataset_infos.json", "state.json")
_NEVER_ROWS = re.compile(r"(\.(md|rst|py|ipynb|sh|ya?ml|html|pdf|png|jpe?g|gif|webp|lock|bak|orig|tmp|swp)|~)$")
_PACKED_ROWS = re.compile(rf"({'|'.join(map(re.escape, SUFFIXES))})\.(zip|7z|rar)$")


class Finder:
    """The finder of the local files for one of "train", "val" and "test"."""

    def __init__(self, role: str, encoding: str | None) -> None:
        self.role = role
        self.encoding = encoding

    def find(self, text: str, split: str | None = None) -> Files | None:
        """Return the files that `text` names, or None. Only a folder or a workbook has a split other than train."""
        path = Path(os.path.expanduser(text))
        if text and os.path.isdir(path):
            return self._in_folder(text, path, split)
        if split and os.path.isfile(path) and suffix_of(path) == ".xlsx":
            return Files(f"{text}:{split}", [Part(path, split)], self.role)
        if split not in (None, "train"):
            return None
        if os.path.isfile(path):
            return self.files(text, [path])
        return self._matching(text, path)

    def files(self, name: str, paths: Iterable[Path]) -> Files:
        """Return whole files as one source."""
        return Files(name, map(Part, paths), self.role, self.encoding)

    def _matching(self, text: str, pattern: Path) -> Files | None:
        """Return a glob's data files, and its other files that hold rows. A bare * also matches a README."""
        matches = [Path(match) for match in sorted(glob.glob(str(pattern), recursive=True))]
        candidates = [match for match in matches if not match.is_dir() and not _is_ignored(match.name)]
        data = [match for match in candidates if suffix_of(match) in SUFFIXES]
        if not data:
            everything = [match for match in matches if match.is_file()]
            return self.files(text, everything) if everything else None
        kept = {*data, *self._others_with_rows(candidates, data)}
        files = self.files(text, [match for match in candidates if match in kept])
        files.leave_out("files that hold no rows", [match for match in candidates if match not in kept])
        if "**" not in text:
            files.leave_out("folders, which only ** enters,", [match for match in matches if match.is_dir()])
        return files

    def _in_folder(self, text: str, folder: Path, split: str | None) -> Files:
        """Return the data files below a folder that belong to the split, or to the one that suits the role."""
        found = self._walk(folder)
        data = [file for file in found if suffix_of(file) in SUFFIXES]
        if not data:
            raise UserError(f"data.{self.role}: the folder {text} holds no file that ends in {', '.join(SUFFIXES)}.")
        everything = os.path.join(glob.escape(text), "**", "*")
        if others := self._others_with_rows(found, data):
            raise UserError(
                f"data.{self.role}: {others[0]} may hold rows too, and its name is not that of a data file. "
                f"To read it, give {everything!r}. To leave it out, give {everything + suffix_of(data[0])!r}."
            )
        splits, doubtful = splits_of([(*file.relative_to(folder).parent.parts, bare_name(file).stem) for file in data])
        names = ", ".join(sorted(set(splits)))
        if doubtful and not split and len(set(splits)) > 1:
            raise UserError(
                f"data.{self.role}: it is not clear whether {data[doubtful[0]]} is a {splits[doubtful[0]]} split. "
                f"To read every file, give {everything!r}. To read one of the splits {names}, give {text}:SPLIT."
            )
        chosen = require_split(set(splits), self.role, text, split)
        split_of = dict(zip(data, splits, strict=True))
        files = self.files(text, [file for file in data if split_of[file] == chosen])
        files.leave_out("files of other splits", [file for file in data if split_of[file] != chosen])
        files.leave_out("files that hold no rows", [file for file in found if file not in split_of])
        return files

    def _walk(self, folder: Path) -> list[Path]:
        """Return the files below a folder, in order. Links are followed, except those that lead back up."""

        def refuse(error: OSError) -> None:
            raise UserError(f"data.{self.role}: {error.filename} cannot be read: {error.strerror}.")

        found = []
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            here = Path(parent)
            above = {path.resolve() for path in (here, *here.parents)}
            folders[:] = [name for name in folders if not _is_ignored(name) and (here / name).resolve() not in above]
            found += [here / name for name in names if not _is_ignored(name)]
        for path in found:
            if not path.exists() and suffix_of(path) in ("", *SUFFIXES):
                raise UserError(f"data.{self.role}: {path} is a link to {path.readlink()}, which does not exist.")
        return sorted(path for path in found if path.is_file())

    def _others_with_rows(self, files: list[Path], data: list[Path]) -> list[Path]:
        """Return the files that hold rows, or may do so, though they are not named like the `data` files."""
        others = [file for file in files if suffix_of(file) not in SUFFIXES and file.is_file()]
        others = [file for file in others if not _NEVER_ROWS.search(file.name.lower())]
        if not others:
            return []
        saved_again = {file.with_name(file.name.partition(".")[0]) for file in data}
        usual_columns = self._first_columns(data[0])

        def has_rows(file: Path) -> bool:
            if suffix_of(file) in OTHER_SPREADSHEETS or _PACKED_ROWS.search(file.name.lower()):
                return file.with_name(file.name.partition(".")[0]) not in saved_again
            columns = self._first_columns(file)
            return sum(map(is_known, columns)) > 1 or (bool(columns) and columns == usual_columns)

        return [file for file in others if has_rows(file)]

    def _first_columns(self, file: Path) -> set[str]:
        """Return the column names of a file's first row. A file that cannot be read has none."""
        with suppress(UserError), closing(self.files(file.name, [file]).records(is_known)) as records:
            for *_, row in records:
                return set(map(normalized, row)) if isinstance(row, dict) else set()
        return set()


def _is_ignored(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX")) or name in _METADATA
