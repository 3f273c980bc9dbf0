"""Where caches live, and what they hold."""

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lit_align._core.errors import UserError
from lit_align._core.storage import Busy, job_lock, require_writable

KINDS = {"data": "Tokens", "reference": "Reference scores"}
_OURS = re.compile(r"\.?v\d+(-[0-9a-f]{32})+\.(arrow|json|safetensors)(\.partial)?")


def cache_folder(kind: str) -> Path:
    """Beside the `datasets` cache, so that HF_HOME and HF_DATASETS_CACHE move it too."""
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE) / "lit_align" / kind


def prepare_to_write(kind: str) -> None:
    """Call this before the work whose result goes into a cache. One that is only read need not be writable."""
    require_writable(
        cache_folder(kind), f"the {kind} cache", "Set HF_DATASETS_CACHE to a folder that you can write to."
    )
    cache_folder(kind).mkdir(parents=True, exist_ok=True)
    # The token cache holds the rows' text, so only its owner may enter it.
    with suppress(PermissionError):  # a folder that another user made is theirs to open or close
        cache_folder(kind).chmod(0o700)


def mark_used(path: Path) -> None:
    """Keeps an entry from being pruned. Many file systems record no time of reading."""
    with suppress(OSError):
        os.utime(path)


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
    for file in folder.glob("*.*"):
        if file.is_file() and _OURS.fullmatch(file.name):
            groups[file.name.lstrip(".").partition(".")[0]].append(file)
    for name, files in groups.items():
        lock = (folder / name if kind == "data" else folder).with_suffix(".lock")
        with suppress(FileNotFoundError):  # a job has just renamed it
            stats = [file.stat() for file in files]
            found.append(Entry(name, files, sum(s.st_size for s in stats), max(s.st_mtime for s in stats), lock))
    return sorted(found, key=lambda entry: -entry.used)
