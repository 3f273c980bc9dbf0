"""The one way to a user's files and folders, on a disk or behind a URL. What is written is whole or absent.

`located` turns a name into a path. For a URL that is the path of its copy, and the functions here keep both alike.
"""

import os
import uuid
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lit_align._core import disk, remote
from lit_align._core.errors import UserError

_OURS = (".lock", ".partial", ".claim")  # a folder that holds only these is still empty


def located(name: str | os.PathLike) -> Path:
    """Return the path that stands for a name."""
    text = os.fspath(name)
    return remote.copy_of(text) if remote.is_url(text) else Path(text.removeprefix("file://"))


def name_of(path: Path) -> str:
    """Return the name that `located` takes, on another machine too."""
    return remote.url_of(path) or str(path)


def is_remote(path: Path) -> bool:
    """Return whether the path stands for a URL."""
    return remote.url_of(path) is not None


def fetched(path: Path, wanted: Callable[[Path], bool] = lambda _: True) -> Path:
    """Return the path, ready to be read."""
    if is_remote(path):
        remote.fetch(path, wanted)
    return path


def names_in(folder: Path) -> list[str]:
    """Return the names in a folder, or none if it does not exist."""
    if is_remote(folder):
        return remote.names_in(folder)
    return os.listdir(folder) if folder.is_dir() else []


def exists(path: Path) -> bool:
    """Return whether there is such a file or folder."""
    return bool(remote.listing(path)) if is_remote(path) else path.exists()


def make_folder(folder: Path) -> None:
    """Make a folder. In a bucket, a folder exists only while it holds a file."""
    folder.mkdir(parents=True, exist_ok=True)
    if is_remote(folder):
        remote.write_bytes(folder / ".keep", b"")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write a file to, which becomes `path` if the block ends well."""
    with disk.replacing(path) as staged:
        yield staged
        if is_remote(path):
            remote.upload(staged, path)


def write_text(path: Path, text: str) -> None:
    """Write a whole file of UTF-8."""
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="replace", newline="")


def publish(folder: Path, new: Collection[str], stale: Collection[str], marks: Collection[str]) -> None:
    """Upload a folder's `new` files, and delete its `stale` ones. Until the end it lacks the `marks` of a whole one."""
    if not is_remote(folder):
        return
    for name in sorted(set(marks) & {*stale}):
        remote.delete(folder / name)
    for name in sorted(set(new) - set(marks)):
        remote.upload(folder / name, folder / name)
    for name in sorted(set(stale) - {*new, *marks}):
        remote.delete(folder / name)
    for name in sorted(set(new) & set(marks)):
        remote.upload(folder / name, folder / name)


def remove(path: Path) -> None:
    """Remove a file or folder, if it exists."""
    for file in remote.listing(path) if is_remote(path) else ():
        remote.delete(file)
    disk.remove(path)


def drop_copy(path: Path) -> None:
    """Free the disk of a URL's copy. Any other path stays."""
    if is_remote(path):
        disk.remove(path)


def require_writable(folder: Path, what: str, remedy: str) -> None:
    """Refuse a folder that cannot be made or written to. It makes nothing that stays."""
    disk.require_writable(folder, what, remedy)
    if not is_remote(folder):
        return
    probe = folder / f".{uuid.uuid4().hex}.partial"
    remote.write_bytes(probe, b"")
    with suppress(remote.StoreError):  # some buckets take writes, and no deletions
        remote.delete(probe)


def beside(path: Path, suffix: str) -> Path:
    """Return a hidden name for our own use: inside `path` if that is a folder, whose parent may be read-only."""
    path = path.absolute()
    return path / suffix if path.is_dir() else path.with_name(f".{path.name}{suffix}")


@contextmanager
def new_output(output: str | os.PathLike, *, folder: bool) -> Iterator[Path]:
    """Claim an `--output` that does not exist yet, before the work. Of two jobs on one disk, the second is refused."""
    path = located(output)
    _require_new(path, folder=folder)
    disk.require_writable(path if folder else path.parent, "the output", "Give another --output.")
    marker = beside(path, ".lock")
    with disk.job_lock(marker, f"Another job is writing {path}. Wait for it, or give another --output."):
        try:
            _require_new(path, folder=folder)
            require_writable(path if folder else path.parent, "the output", "Give another --output.")
            yield fetched(path)
            drop_copy(path)
        finally:
            marker.unlink(missing_ok=True)


def _require_new(path: Path, *, folder: bool) -> None:
    """Refuse an `--output` that is taken. An empty folder is not taken."""
    if is_remote(path):
        taken = any(not file.name.endswith(_OURS) for file in remote.listing(path))
    else:
        taken = path.exists() and not (folder and path.is_dir() and set(os.listdir(path)) <= set(_OURS))
    if taken:
        raise UserError(f"{remote.shown(path)} already exists. Remove it, or give another --output.")
