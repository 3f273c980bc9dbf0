"""Transfers between a URL and its copy on this machine. fsspec and its drivers bring credentials and retries.

Models and checkpoints need real files, so each URL has a copy under the cache folder, and all other code works on that
path. The bucket is the truth: a copy is brought up to date before it is read.
"""

import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from lit_align._core import disk
from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of
from lit_align._core.secrets import without_secrets

_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+)://(?P<host>[^/]*)(?P<path>.*)", re.DOTALL)
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_NO_VERSION = {"name", "size", "type", "url", "mimetype"}  # a listing with only these cannot tell that a file changed
_ONLY_HERE = (".lock", ".partial", ".journal")

Listing = dict[Path, dict[str, Any]]  # what the store says of each file, by the path of its copy
_urls: dict[Path, str] = {}  # of each bucket that was named, and of each signed address, by its copy


class StoreError(UserError):
    """A bucket or server that did not do what was asked."""


def is_url(name: object) -> bool:
    """Return whether this is the address of something on another machine."""
    return isinstance(name, str) and bool(_URL.fullmatch(name)) and not name.startswith("file://")


def copy_of(url: str) -> Path:
    """Return the path of a URL's copy. Nothing is transferred."""
    parts = _URL.fullmatch(url)
    assert parts is not None
    scheme, host, path = parts.groups()
    _require_driver(scheme)
    query = ""
    if scheme.startswith("http"):
        path, query = path.partition("?")[0], without_secrets(url).partition("?")[2]
    if ".." in (host, *path.split("/")) or "::" in path:
        raise UserError(f"Cannot use {without_secrets(url)}: write it without `..` and `::`.")
    disk.prepare_to_write("copies")
    # A container, a user or a query can each name other files on the same host.
    login, _, server = host.rpartition("@")
    account = f"-{hash_of([login.partition(':')[0], query])[:8]}" if login or query else ""
    bucket = disk.cache_folder("copies").resolve() / scheme / f"{server or '-'}{account}"
    _urls[bucket] = f"{scheme}://{host}"
    copy = bucket / path.strip("/")
    if scheme.startswith("http") and "?" in url:
        _urls[copy] = url
    return copy


def _require_driver(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"Run: pip install {_DRIVERS[scheme]}" if scheme in _DRIVERS else str(error)
        raise UserError(f"{scheme}:// needs a driver that is not installed. {remedy}") from None
    except ValueError:
        raise UserError(f"{scheme}:// is no known kind of storage. Use a path, s3://, gs:// or az://.") from None


def url_of(path: Path) -> str | None:
    """Return the URL of which this path is the copy, or None for any other path."""
    for known in (path, *path.parents):
        if known in _urls:
            return "/".join([_urls[known], *path.relative_to(known).parts])
    return None


def shown(text: object) -> str:
    """Return a path or a message with each copy's URL in place of its path, and without passwords."""
    text = str(text)
    for copy in sorted(_urls, key=lambda copy: -len(str(copy))):
        text = text.replace(str(copy), without_secrets(_urls[copy]))
    return text


@contextmanager
def _store(path: Path, verb: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of a copy's URL, and the name there. Each driver raises errors of its own."""
    url = str(url_of(path))
    try:
        store, name = fsspec.url_to_fs(url)
        store.invalidate_cache()
        yield store, name
    except UserError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).replace(url, shown(path)).split())[:300]}"
        raise StoreError(visible(f"Cannot {verb} {shown(path)}. {cause}")) from None


def listing(path: Path) -> Listing:
    """Return the file of that name, or else all files below it."""
    with _store(path, "read") as (store, name), suppress(FileNotFoundError):
        facts = store.info(name)
        return {path: facts} if facts["type"] == "file" else _below(path, name, store.find(name, detail=True))
    return {}


def _below(folder: Path, name: str, found: Mapping[str, dict[str, Any]]) -> Listing:
    """Return a folder's files. Some tools write an empty object for each folder, and a key may be any text."""
    inside = {key.removeprefix(name).lstrip("/"): facts for key, facts in found.items() if facts["type"] == "file"}
    return {folder / key: facts for key, facts in inside.items() if not {"", ".."} & set(key.split("/"))}


def names_in(folder: Path) -> list[str]:
    """Return the names of the files and folders directly below a folder."""
    with _store(folder, "read") as (store, name), suppress(FileNotFoundError):
        return [child.rstrip("/").rpartition("/")[2] for child in store.ls(name, detail=False)]
    return []


def read_bytes(path: Path) -> bytes | None:
    """Return a small file's content, or None if there is no such file."""
    with _store(path, "read") as (store, name), suppress(FileNotFoundError):
        return store.cat_file(name)
    return None


def write_bytes(path: Path, content: bytes, *, only_new: bool = False) -> bool:
    """Write a small file. With `only_new`, return False if it exists."""
    with _store(path, "write") as (store, name), suppress(FileExistsError):
        _make_parent(store, name)
        store.pipe_file(name, content, **{"mode": "create"} if only_new else {})
        return True
    return False


def upload(file: Path, path: Path) -> None:
    """Write a local file to the URL of which `path` is the copy."""
    with _store(path, "write") as (store, name):
        _make_parent(store, name)
        store.put_file(str(file), name)


def _make_parent(store: Any, name: str) -> None:
    """Make the folder on a server that has folders. For a bucket's driver, this call would create the bucket."""
    if not store.async_impl:
        store.makedirs(name.rpartition("/")[0], exist_ok=True)


def delete(path: Path) -> None:
    """Delete one file in the store, if it is there."""
    with _store(path, "remove") as (store, name), suppress(FileNotFoundError):
        store.rm_file(name)


def fetch(path: Path, wanted: Callable[[Path], bool] = lambda _: True) -> None:
    """Make the copy of a file or folder equal to the store's. Files that are not `wanted` are left alone."""
    files = {file: facts for file, facts in listing(path).items() if wanted(file)}
    update(files, [file for file in local_files(path) if wanted(file)])


def fetch_matching(pattern: Path) -> None:
    """Make the copies of a glob's files equal to the store's."""
    folder = next(parent for parent in pattern.parents if not glob.has_magic(str(url_of(parent))))
    inside = pattern.relative_to(folder).as_posix()
    with _store(folder, "read") as (store, name):
        files = _below(folder, name, store.glob(f"{name}/{inside}", detail=True))
    present = [folder / match for match in glob.glob(inside, root_dir=folder, recursive=True)]
    update(files, [file for file in present if file.is_file()])


def local_files(path: Path) -> list[Path]:
    """Return the files that a copy holds, without our own locks and scratch files."""
    files = [path, *path.rglob("*")] if path.is_dir() else [path]
    own = [file for file in files if not any(part.endswith(_ONLY_HERE) for part in file.relative_to(path).parts)]
    return [file for file in own if file.is_file()]


def update(files: Listing, present: list[Path], sources: Mapping[Path, Path] | None = None) -> None:
    """Download what has changed, and remove the `present` files that are gone. `sources` are other names to read."""
    with disk.lock(disk.cache_folder("copies") / ".lock"):  # the ranks of one machine download once
        for file in set(present) - files.keys():
            file.unlink(missing_ok=True)
            with suppress(OSError):  # an empty folder would pass for one that exists
                file.parent.rmdir()
        for file, facts in files.items():
            if _is_current(file, facts):
                os.utime(file)  # so that `cache --prune` keeps it
            else:
                _download((sources or {}).get(file, file), file)
            _receipt(file).write_text(_version(file, facts))


def _download(source: Path, file: Path) -> None:
    with _store(source, "read") as (store, name):
        file.parent.mkdir(parents=True, exist_ok=True)
        with disk.replacing(file) as staged:
            store.get_file(name, str(staged))


def _receipt(file: Path) -> Path:
    folder = disk.cache_folder("copies") / ".receipts"
    folder.mkdir(exist_ok=True)
    return folder / hash_of(str(file))


def _version(file: Path, facts: dict[str, Any]) -> str:
    """Return a hash that changes when the store's file or the copy does."""
    stat = file.stat()
    return hash_of([facts, stat.st_size, stat.st_mtime_ns])


def _is_current(file: Path, facts: dict[str, Any]) -> bool:
    if not (facts.keys() - _NO_VERSION and file.is_file() and _receipt(file).is_file()):
        return False
    return _receipt(file).read_text() == _version(file, facts)
