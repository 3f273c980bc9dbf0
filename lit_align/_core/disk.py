"""Files and folders on this machine: renames that leave them whole or absent, and locks."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from lit_align._core.errors import UserError

if sys.platform != "win32":
    import fcntl


def staging(path: Path) -> Path:
    """The hidden name under which `path` is written. It is fixed, so the next attempt clears what a kill left."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write a file or folder to, which becomes `path` if the block ends well."""
    staged = staging(path)
    remove(staged)
    staged.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield staged
        put_in_place(staged, path)
    finally:
        remove(staged)


def write_text(path: Path, text: str) -> None:
    """Write a whole file of UTF-8."""
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8", errors="replace", newline="")


def beside(path: Path, suffix: str) -> Path:
    """Return a hidden name for our own use: inside `path` if that is a folder, whose parent may be read-only."""
    path = path.absolute()
    return path / suffix if path.is_dir() else path.with_name(f".{path.name}{suffix}")


def put_in_place(staged: Path, path: Path) -> None:
    """Rename, after a flush: otherwise a power cut could leave a whole name on half a file."""
    for file in staged.rglob("*") if staged.is_dir() else [staged]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
    old = path.with_name(f".{path.name}.old")
    if path.is_dir() or (staged.is_dir() and path.exists()):  # a rename replaces only a file, by a file
        remove(old)
        path.rename(old)
    staged.replace(path)
    remove(old)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.lexists(path):
        path.unlink(missing_ok=True)


def require_writable(folder: Path, what: str, remedy: str) -> None:
    """Refuse a folder that cannot be made or written to. It makes nothing that stays."""
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write {what} to {folder}: {error.strerror} ({nearest}). {remedy}") from error


class Busy(UserError):
    """Another job holds the lock."""


def lock(path: Path) -> BaseFileLock:
    """Return a lock that waits for its turn. On a disk without `flock` it is a marker, which a dead holder loses."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path)


@contextmanager
def job_lock(path: Path, busy: str) -> Iterator[None]:
    """Hold a lock for the length of a job, or raise `Busy` with that message."""
    try:
        held = lock(path)
        held.acquire(timeout=0.2)  # a stale marker is broken at the first attempt, and taken at the second
    except Timeout:
        raise Busy(busy) from None
    except OSError as error:
        raise UserError(f"Cannot write to {path.parent}: {error.strerror}.") from error
    try:
        yield
    finally:
        held.release()


def hold(path: Path) -> int:
    """Return a descriptor that marks a file as in use until it is closed. Many jobs can hold one file."""
    descriptor = os.open(path, os.O_RDONLY)
    if sys.platform != "win32":  # which itself refuses to remove an open file
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor


def remove_unless_held(path: Path) -> None:
    """Remove a file, or raise OSError if a job may be holding it."""
    if sys.platform != "win32":
        with path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    path.unlink()


def is_disk_full(error: BaseException) -> bool:
    """Return whether a write failed for lack of room. Libraries in C++ and Rust say so only in their message."""
    signs = ("No space left", "File too large", "file write failed", "unexpected pos", "quota exceeded")
    return any(sign in str(error) for sign in signs)


def cache_folder(kind: str) -> Path:
    """Return the folder of one cache. It lies in that of `datasets`, so HF_HOME and HF_DATASETS_CACHE move it too."""
    import datasets

    return Path(datasets.config.HF_DATASETS_CACHE) / "lit_align" / kind


def prepare_to_write(kind: str) -> None:
    """Make a cache's folder, before the work whose result goes there. One that is only read need not be writable."""
    folder = cache_folder(kind)
    require_writable(folder, f"the {kind} cache", "Set HF_DATASETS_CACHE to a folder that you can write to.")
    folder.mkdir(parents=True, exist_ok=True)
    # A cache holds the rows' text, so only its owner may enter it.
    with suppress(PermissionError):  # a folder that another user made is theirs to open or close
        folder.chmod(0o700)
