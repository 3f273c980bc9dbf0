"""What the caches hold, and when it goes."""

import glob
import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lit_align._core import disk
from lit_align._core.disk import Busy, cache_folder, job_lock
from lit_align._core.errors import UserError

KINDS = {
    "data": "Tokens",
    "reference": "Reference scores",
    "images": "Images",
    "judge": "Answers of judges",
    "copies": "Copies from buckets",
}
_OURS = re.compile(r"\.?v\d+(-[0-9a-f]{32})+\.(arrow|image|jsonl?|safetensors)(\.partial)?")


def mark_used(path: Path) -> None:
    """Keeps an entry from being pruned. Many file systems record no time of reading."""
    with suppress(OSError):
        os.utime(path)


def remove_leftovers() -> None:
    """Remove the raw text that killed jobs have left: their copies of a source, and half-written tokens."""
    folder = cache_folder("data")
    # A copy's folder gets its subfolders only once its lock is held. Its job may be removing it right now, so nothing
    # is made in it, and it is listed by `glob`, which passes over a folder that has gone.
    for part in glob.glob(".copy-*/*/", root_dir=folder):
        copy = (folder / part).parent
        with suppress(OSError):  # its job is running, or the cache is read-only
            with suppress(FileNotFoundError):
                disk.remove_unless_held(copy / ".lock")
            disk.remove(copy)
    for file in folder.glob(".v*.arrow.partial"):
        with suppress(UserError, OSError), job_lock(folder / f"{file.name.split('.')[1]}.lock", "in use"):
            disk.remove(file)


def supersede(entry: Path, origin: str, identity: str) -> None:
    """Note that tokens come from a named source, and remove those of its other contents, unless a job holds them."""
    notes = cache_folder("data") / "origins" / origin
    with suppress(OSError):  # the cache may be read-only
        notes.mkdir(parents=True, exist_ok=True)
        (notes / f"{entry.stem}.{identity}").touch()
    for note in notes.glob("v*"):
        earlier = entry.with_stem(note.stem)
        if note.suffix != f".{identity}":
            with suppress(UserError, OSError), job_lock(earlier.with_suffix(".lock"), "in use"):
                if earlier.exists():
                    disk.remove_unless_held(earlier)
                earlier.with_suffix(".json").unlink(missing_ok=True)
                note.unlink()


class Entry(NamedTuple):
    """The files of one cached split."""

    name: str
    files: list[Path]
    size: int
    used: float
    lock: Path  # held by whoever writes the entry

    @property
    def source(self) -> str | None:
        """The data that the tokens were made from."""
        with suppress(OSError, ValueError, AttributeError):
            return json.loads(self.files[0].with_name(f"{self.name}.json").read_bytes()).get("source")
        return None

    def remove(self) -> bool:
        """Returns False, and removes nothing, while a job is writing it."""
        try:
            with job_lock(self.lock, "in use"):
                for file in self.files:
                    file.unlink(missing_ok=True)
        except Busy:
            return False
        except OSError as error:
            raise UserError(f"Cannot remove {self.files[0]}: {error.strerror}.") from error
        return True


def entries(kind: str) -> list[Entry]:
    """The most recently used first. What an interrupted write left behind is an entry too."""
    folder, groups, found = cache_folder(kind), defaultdict(list), []
    for file in filter(Path.is_file, folder.glob("[!.]*/**/*" if kind == "copies" else "*.*")):
        if kind == "copies" and file.suffix != ".lock":  # each folder of copies is an entry
            groups[file.parent.relative_to(folder).as_posix(), folder / ".lock"].append(file)
        elif _OURS.fullmatch(file.name):
            name = file.name.lstrip(".").partition(".")[0]
            groups[name, (folder / name if kind == "data" else folder).with_suffix(".lock")].append(file)
    for (name, lock), files in groups.items():
        with suppress(FileNotFoundError):  # a job has just renamed it
            stats = [file.stat() for file in files]
            found.append(Entry(name, files, sum(s.st_size for s in stats), max(s.st_mtime for s in stats), lock))
    return sorted(found, key=lambda entry: -entry.used)
