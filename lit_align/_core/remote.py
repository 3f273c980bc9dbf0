"""Transfers between a URL and its copy on this machine. fsspec and its drivers bring credentials and retries.

Models and checkpoints need real files, so each URL has a copy under the cache folder, and all other code works on that
path. The bucket is the truth: `fetched` brings a copy up to date before a job, and `output.py` publishes what it wrote.
"""

import glob
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from lit_align._core import disk
from lit_align._core.errors import StoreError, UserError, show_as, shown, visible
from lit_align._core.identity import hash_of
from lit_align._core.secrets import without_secrets

_URL = re.compile(r"(?!file:)(?P<scheme>[A-Za-z][\w+.-]+)://(?P<host>[^/]*)(?P<path>.*)", re.DOTALL)
_DRIVERS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs"}
_NO_VERSION = {"name", "size", "type", "url", "mimetype"}  # a listing with only these cannot tell that a file changed
_ONLY_HERE = (".lock", ".partial", ".journal")
SILENCE = 300  # seconds for which a web server may send nothing. A download may take any time

Listing = dict[Path, dict[str, Any]]  # what the store says of each file, by the path of its copy
_urls: dict[Path, str] = {}  # of each bucket that was named, and of each address with a query, by its copy


def is_url(name: object) -> bool:
    """Return whether this is the address of something on another machine."""
    return isinstance(name, str) and bool(_URL.fullmatch(name))


def located(name: str | os.PathLike) -> Path:
    """Return the path for a name, which for a URL is that of its copy. Nothing is transferred."""
    url = os.fspath(name)
    parts = _URL.fullmatch(url)
    if parts is None:
        return Path(url.removeprefix("file://"))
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
    copy = bucket / path.strip("/")
    _remember(bucket, f"{scheme}://{host}")
    if scheme.startswith("http") and "?" in url:
        _remember(copy, url)
    return copy


def _remember(copy: Path, url: str) -> None:
    _urls[copy] = url
    show_as(copy, without_secrets(url))


def _require_driver(scheme: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        remedy = f"Run: pip install {_DRIVERS[scheme]}" if scheme in _DRIVERS else str(error)
        raise UserError(f"{scheme}:// needs a driver that is not installed. {remedy}") from None
    except ValueError:
        raise UserError(f"{scheme}:// is no known kind of storage. Use a path, s3://, gs:// or az://.") from None


def name_of(path: Path) -> str:
    """Return the name that `located` takes, on another machine too."""
    for known in (path, *path.parents):
        if known in _urls:
            return "/".join([_urls[known], *path.relative_to(known).parts])
    return str(path)


def is_copy(path: Path) -> bool:
    """Return whether the path is that of a URL's copy."""
    return is_url(name_of(path))


@contextmanager
def _store(path: Path, verb: str) -> Iterator[tuple[Any, str]]:
    """Yield the file system of a copy's URL, and the name there. Each driver raises errors of its own."""
    url, options = name_of(path), {}
    if url.startswith("http"):
        from aiohttp import ClientTimeout

        options["client_kwargs"] = {"timeout": ClientTimeout(connect=SILENCE, sock_read=SILENCE)}
    try:
        store, name = fsspec.url_to_fs(url, **options)
        store.invalidate_cache()
        yield store, name
    except Exception as error:
        # A web server's answer is told without its address, which may be signed.
        text = f"{error.status} {error.message}" if hasattr(error, "request_info") else str(error)  # type: ignore[attr-defined]
        cause = f"{type(error).__name__}: {' '.join(text.replace(url, shown(path)).split())[:300]}"
        raise StoreError(visible(f"Cannot {verb} {path}. {cause}")) from None


def listing(path: Path) -> Listing:
    """Return the file of that name, or else all files below it."""
    with _store(path, "read") as (store, name):
        try:
            facts = store.info(name)
        except FileNotFoundError as error:
            # fsspec says this of any failure of a web server.
            if name.startswith(("http://", "https://")) and getattr(error.__cause__, "status", None) != 404:
                raise (error.__cause__ or error) from None
            return {}
        return {path: facts} if facts["type"] == "file" else _below(path, name, store.find(name, detail=True))


def _below(folder: Path, name: str, found: Mapping[str, dict[str, Any]]) -> Listing:
    """Return a folder's files. Some tools write an empty object for each folder, and a key may be any text."""
    inside = {key.removeprefix(name).lstrip("/"): facts for key, facts in found.items() if facts["type"] == "file"}
    return {folder / key: facts for key, facts in inside.items() if not {"", ".."} & set(key.split("/"))}


def names_in(folder: Path) -> list[str]:
    """Return the names directly below a folder, in its bucket if it has one. A missing folder has none."""
    if not is_copy(folder):
        return os.listdir(folder) if folder.is_dir() else []
    with _store(folder, "read") as (store, name), suppress(FileNotFoundError):
        children = [child.rstrip("/") for child in store.ls(name, detail=False)]
        return [child.rpartition("/")[2] for child in children if child != name]
    return []


def read_bytes(path: Path) -> bytes | None:
    """Return a small file's content, or None if there is no such file."""
    with _store(path, "read") as (store, name), suppress(FileNotFoundError):
        return store.cat_file(name)
    return None


def upload(content: Path | bytes, path: Path) -> None:
    """Write a local file, or bytes, to the URL of which `path` is the copy."""
    with _store(path, "write") as (store, name):
        if not store.async_impl:  # a server with folders. A bucket's driver would create the bucket
            store.makedirs(name.rpartition("/")[0], exist_ok=True)
        if isinstance(content, bytes):
            store.pipe_file(name, content)
        else:
            store.put_file(str(content), name)


def delete(path: Path) -> None:
    """Delete one file in the store, if it is there."""
    with _store(path, "remove") as (store, name), suppress(FileNotFoundError):
        store.rm_file(name)


def require_writable(folder: Path, what: str) -> None:
    """Refuse an `--output` that cannot be written, on this disk or in its bucket. It makes nothing that stays."""
    disk.require_writable(folder, what, "Give another --output.")
    if is_copy(folder):
        probe = folder / f".{uuid.uuid4().hex}.partial"
        upload(b"", probe)
        with suppress(StoreError):  # some buckets take writes, and no deletions
            delete(probe)


def fetched(path: Path, wanted: Callable[[Path], bool] = lambda _: True) -> Path:
    """Return a path, with a copy made equal to the store's. Files that are not `wanted` are left alone."""
    if is_copy(path):
        files = {file: facts for file, facts in listing(path).items() if wanted(file)}
        update(files, [file for file in local_files(path) if wanted(file)])
    return path


def fetch_matching(pattern: Path) -> None:
    """Make the copies of a glob's files equal to the store's."""
    folder = next(parent for parent in pattern.parents if not glob.has_magic(name_of(parent)))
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
        receipts = disk.cache_folder("copies") / ".receipts"
        receipts.mkdir(exist_ok=True)
        for file in set(present) - files.keys():
            file.unlink(missing_ok=True)
            with suppress(OSError):  # an empty folder would pass for one that exists
                file.parent.rmdir()
        for file, facts in files.items():
            receipt = receipts / hash_of(str(file))
            can_tell = facts.keys() - _NO_VERSION and file.is_file() and receipt.is_file()
            if can_tell and receipt.read_text() == _version(file, facts):
                os.utime(file)  # so that `cache --prune` keeps it
            else:
                with _store((sources or {}).get(file, file), "read") as (store, name), disk.replacing(file) as staged:
                    store.get_file(name, str(staged))
            receipt.write_text(_version(file, facts))


def _version(file: Path, facts: dict[str, Any]) -> str:
    """Return a hash that changes when the store's file or the copy does."""
    stat = file.stat()
    return hash_of([facts, stat.st_size, stat.st_mtime_ns])
