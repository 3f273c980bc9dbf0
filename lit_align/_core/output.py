"""A job's output. The job is given a local path, and what it writes there is published if the user named a URL."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path

from lit_align._core import disk, remote
from lit_align._core.errors import UserError

_MARKS = ("config.json", "adapter_config.json", "report.json")  # each says that a model or a report is whole
_STAMP = attrgetter("st_ino", "st_size", "st_mtime_ns")  # changes when a file is replaced or appended to
_OURS = (".lock", ".partial", ".claim")  # a folder that holds only these is still empty


class Publisher:
    """The uploader of what a job changes in a copy from now on. Checkpoints have their own, `Uploads`.

    `check` is called before each change to the bucket, and may refuse it.
    """

    def __init__(self, path: Path, check: Callable[[], None] = lambda: None) -> None:
        self._path, self._check = path, check
        self._published = self._stamps()

    def _stamps(self) -> dict[Path, tuple[int, ...]]:
        files = remote.local_files(self._path) if remote.is_copy(self._path) else []
        own = [file for file in files if not any(part.endswith(".ckpt") for part in file.relative_to(self._path).parts)]
        return {file: _STAMP(file.stat()) for file in own}

    def publish(self, wanted: Callable[[Path], bool] = lambda _: True) -> None:
        """Upload the changes. The old marks go first and the new ones last, so no mark lies beside other files."""
        stamps = self._stamps()
        changed = sorted(file for file in stamps if wanted(file) and stamps[file] != self._published.get(file))
        marks = [file for file in changed if file.name in _MARKS]
        if marks:
            outdated = [file for file in self._published if file in marks or file not in stamps]
            for file in sorted(outdated, key=_order, reverse=True):
                self._check()
                remote.delete(file)
                del self._published[file]
        for file in sorted(changed, key=_order):
            self._check()
            remote.upload(file, file)
            self._published[file] = stamps[file]


def _order(file: Path) -> int:
    return _MARKS.index(file.name) if file.name in _MARKS else -1


@contextmanager
def writing(name: str | os.PathLike) -> Iterator[Path]:
    """Yield the path of a file or folder to change. A URL is fetched first, and published if the block ends well."""
    path = remote.located(name)
    if not remote.is_url(name):
        yield path
        return
    publisher = Publisher(remote.fetched(path))
    yield path
    publisher.publish()


def read_text(folder: str | os.PathLike, name: str) -> str:
    """Return the text of one file in an output folder."""
    return remote.fetched(remote.located(folder) / name).read_text(encoding="utf-8")


@contextmanager
def new_output(
    name: str | os.PathLike, *, folder: bool, may_hold: Callable[[set[str]], bool] = lambda _: False
) -> Iterator[Path]:
    """Claim an `--output` that does not exist yet, before the work. Of two jobs on one disk, the second is refused.

    `may_hold` accepts a folder by the names in it, such as one that an earlier attempt has begun.
    """
    path = remote.located(name)
    _require_new(path, may_hold, folder=folder)
    remote.require_writable(path if folder else path.parent, "the output")
    marker = disk.beside(path, ".lock")
    with disk.job_lock(marker, f"Another job is writing {path}. Wait for it, or give another --output."):
        try:
            _require_new(path, may_hold, folder=folder)
            with writing(name):
                yield path
            if remote.is_url(name):
                disk.remove(path)
        finally:
            marker.unlink(missing_ok=True)


def _require_new(path: Path, may_hold: Callable[[set[str]], bool], *, folder: bool) -> None:
    """Refuse an `--output` that is taken. An empty folder is not taken."""
    names = {name for name in remote.names_in(path) if not name.endswith(_OURS)}
    if remote.is_copy(path):
        is_in_the_way = path in remote.listing(path)
    else:
        is_in_the_way = path.is_file() if folder else path.exists()
    if is_in_the_way or (names and not may_hold(names)):
        raise UserError(f"{path} already exists. Remove it, or give another --output.")
