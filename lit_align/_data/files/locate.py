"""Finds the source that the user named."""

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from lit_align._core import remote
from lit_align._core.errors import UserError, shown
from lit_align._data.files import demo_images
from lit_align._data.files.folders import Finder
from lit_align._data.files.sources import DEMO, SUFFIXES, ArrowRecords, Files, Records, Source, suffix_of
from lit_align._data.files.splits import require_split
from lit_align._data.formats.limits import widened

# NAME, NAME:SPLIT or NAME:CONFIG:SPLIT. A split may end in a slice, which has a colon of its own.
_WITH_SPLIT = re.compile(r"(?P<name>(?:[A-Za-z]:[\\/])?[^:]+)(?::(?P<config>[\w.-]+)(?=:))?(?::(?P<split>.*))?")
_SLICED = re.compile(r"(?P<name>.+?):?\[(?P<start>-?\d+%?|):(?P<stop>-?\d+%?|)\]")
_WITH_SHEET = re.compile(r"(?P<name>.+\.xlsx):(?P<sheet>[^:]+)", re.IGNORECASE)


def open_source(value: Any, role: str, encoding: str | None = None) -> Source:
    """Return the source that a setting names, without reading its rows.

    `role` is "train", "val" or "test". It chooses the split where the source has several.
    `encoding` is the code page of the text files that are not Unicode.
    """
    import datasets

    name = f"data.{role}"
    finder = Finder(role, encoding)
    if isinstance(value, str | os.PathLike):
        return _named(os.fspath(value), finder)
    if isinstance(value, datasets.DatasetDict):
        split = require_split(value, role, name, None)
        return ArrowRecords(f"{name}:{split}", value[split])
    if isinstance(value, datasets.Dataset):
        return ArrowRecords(name, value)
    if hasattr(value, "iloc"):
        return Records(name, _frame_rows(value))
    if not isinstance(value, list | tuple):
        raise UserError(
            f"{name} must be a path, a Hub name, a datasets.Dataset or a list of dicts, not a {type(value).__name__}."
        )
    if not value or not all(isinstance(item, str | os.PathLike) for item in value):
        return Records(name, value)
    names = [os.fspath(item) for item in value]
    found = [_local(item, finder) or _missing(item, role) for item in map(_fetched, names)]
    files = Files(", ".join(names), [part for each in found for part in each.parts], role, encoding)
    files.notes.extend(note for each in found for note in each.notes)
    return files


def _frame_rows(frame: Any) -> list[dict[str, Any]]:
    """Return the rows of a pandas DataFrame, with None for its gaps."""
    rows = frame.astype(object)
    for at, dtype in enumerate(frame.dtypes):
        if str(dtype).lower() in ("float16", "float32"):
            rows.iloc[:, at] = widened(frame.iloc[:, at].to_numpy(str(dtype).lower(), na_value=float("nan")))
    return rows.where(frame.notna(), None).to_dict("records")


def _named(text: str, finder: Finder) -> Source:
    role = finder.role
    if text == "demo" and not Path(text).is_file():
        return finder.files("demo", [DEMO])
    if text == "demo-images" and not Path(text).exists():
        return Records(text, demo_images.rows())
    text = _fetched(text)
    parts = _WITH_SPLIT.fullmatch(text)
    on_the_hub = parts and parts["split"] and _could_be_on_the_hub(parts["name"])  # `datasets` slices its own splits
    if not on_the_hub and not os.path.exists(text) and (sliced := _SLICED.fullmatch(text)):
        source = _named(sliced["name"], finder)
        source.keep_slice(text, sliced["start"], sliced["stop"])
        return source
    if parts and any(Path(parts["name"], mark).expanduser().is_file() for mark in ("state.json", "dataset_dict.json")):
        return _dataset(text, role, **parts.groupdict(), saved=True)
    if files := _local(text, finder):
        return files
    if parts and _could_be_on_the_hub(parts["name"]):
        return _dataset(text, role, **parts.groupdict(), saved=False)
    return _missing(text, role)


def _fetched(text: str) -> str:
    """Return a source's name with the path of its fresh copy in place of a URL."""
    if not (remote.is_url(text) or text.startswith("file://")):
        return text
    sliced = _SLICED.fullmatch(text)
    name = sliced["name"] if sliced else text
    path = remote.located(name)
    if remote.is_copy(path):
        whole = path.with_name(path.name.partition(":")[0]) if path.name.partition(":")[0] else path.parent
        remote.fetched(path)
        if not path.exists() and glob.has_magic(remote.name_of(path)) and not name.startswith("http"):
            remote.fetch_matching(path)
        elif not path.exists() and whole != path:  # a split or a sheet follows the colon
            remote.fetched(whole)
    return str(path) + text.removeprefix(name)


def _local(text: str, finder: Finder) -> Files | None:
    """Return the files of PATH, PATH:SPLIT or WORKBOOK:SHEET, or None if there are none."""
    if files := finder.find(text):
        return files
    if sheet := _WITH_SHEET.fullmatch(text):
        return finder.find(sheet["name"], sheet["sheet"])
    parts = _WITH_SPLIT.fullmatch(text)
    if parts and parts["split"] and not parts["config"]:
        return finder.find(parts["name"], parts["split"])
    return None


def _missing(text: str, role: str) -> NoReturn:
    where = "" if os.path.isabs(os.path.expanduser(text)) else f" (looked in {Path.cwd()})"
    what = "no file matches" if re.search(r"[*?]", text) else "there is no file or folder"
    raise UserError(f"data.{role}: {what} {shown(text)!r}{where}.")


def _could_be_on_the_hub(name: str) -> bool:
    """Return False if the name looks like a path, so that a typing mistake is not answered by the network."""
    match = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(@[\w./-]+)?", name)
    if match is None or suffix_of(Path(name)) in (*SUFFIXES, ".txt", ".xls", ".arrow"):
        return False
    return not Path(match[1]).parent.is_dir()


def _dataset(text: str, role: str, name: str, config: str | None, split: str | None, *, saved: bool) -> Source:
    import datasets

    try:
        if saved:
            data = datasets.load_from_disk(os.path.expanduser(name))
        else:
            data = _from_the_hub(name, config, split or None)
    except Exception as error:  # the Hub's client, the network and each file format have their own
        if saved:
            raise UserError(f"data.{role}: {name} cannot be loaded: {error}") from error
        raise UserError(f"data.{role}: there is no file or folder {name!r}, and the Hub gave none: {error}") from error
    if not isinstance(data, Mapping):
        return ArrowRecords(text, data)
    prefix = f"{name}:{config}" if config else name
    split = require_split(data, role, prefix, split)
    return ArrowRecords(f"{prefix}:{split}", data[split])


def _from_the_hub(name: str, config: str | None, split: str | None) -> Any:
    """With no network, `datasets` retries for 20 s before it looks in its cache. One request tells us sooner."""
    import datasets
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    name, _, revision = name.partition("@")
    pinned = {"revision": revision} if revision else {}
    offline = datasets.config.HF_HUB_OFFLINE
    try:
        try:
            HfApi().dataset_info(name, timeout=10, expand=["sha"])
        except Exception as error:
            datasets.config.HF_HUB_OFFLINE = not isinstance(error, HfHubHTTPError)
        data = datasets.load_dataset(name, config, split=split, **pinned)
        if revision and datasets.config.HF_HUB_OFFLINE:
            _require_revision(data, revision)
        return data
    finally:
        datasets.config.HF_HUB_OFFLINE = offline


def _require_revision(data: Any, revision: str) -> None:
    """Refuse another commit: offline, `datasets` takes its newest copy, from a folder that the commit names."""
    parts = data.values() if isinstance(data, Mapping) else [data]
    folders = {Path(file["filename"]).parent.name for part in parts for file in part.cache_files}
    if not all(folder.startswith(revision) for folder in folders):
        raise ConnectionError(
            f"the Hub cannot be reached, and the cached copy is of the commit {min(folders)}, not of {revision!r}"
        )
