"""Finds the source that the user named."""

import glob
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from lit_align._data.read.sources import SUFFIXES, ArrowRecords, Files, Records, Source, suffix_of
from lit_align._errors import UserError

# For each role, the names of the split that suits it, the best first.
_SPLITS = {
    "train": ("train", "training"),
    "val": ("validation", "val", "valid", "dev", "eval", "test"),
    "test": ("test",),
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLITS['train'] + _SPLITS['val'])})(?![a-z])")
# NAME, NAME:SPLIT or NAME:CONFIG:SPLIT. A split may end in a slice, which has a colon of its own.
_WITH_SPLIT = re.compile(r"(?P<name>(?:[A-Za-z]:[\\/])?[^:]+)(?::(?P<config>[\w.-]+)(?=:))?(?::(?P<split>.*))?")
_SLICED = re.compile(r"(?P<name>.+?):?\[(?P<start>-?\d+%?|):(?P<stop>-?\d+%?|)\]")
_METADATA = ("dataset_info.json", "dataset_infos.json", "state.json")


def open_source(value: Any, role: str, encoding: str | None = None) -> Source:
    """`role` is "train", "val" or "test". It chooses the split where the source has several."""
    import datasets

    name = f"data.{role}"
    if isinstance(value, str | os.PathLike):
        return _named(os.fspath(value), role)
    if isinstance(value, datasets.DatasetDict):
        split = _choose_split(value, role, name)
        return ArrowRecords(f"{name}:{split}", value[split])
    if isinstance(value, datasets.Dataset):
        return ArrowRecords(name, value)
    if hasattr(value, "iloc"):  # pandas, whose gaps are NaN
        return Records(name, value.astype(object).where(value.notna(), None).to_dict("records"))
    if not isinstance(value, list | tuple):
        raise UserError(
            f"{name} must be a path, a Hub name, a datasets.Dataset or a list of dicts, not a {type(value).__name__}."
        )
    if not value or not all(isinstance(item, str | os.PathLike) for item in value):
        return Records(name, value)
    names = [os.fspath(item) for item in value]
    found = [_local(item, role) or _missing(item, role) for item in names]
    return Files(", ".join(names), list(dict.fromkeys(path for files in found for path in files.paths)))


def _named(text: str, role: str) -> Source:
    if text == "demo" and not Path(text).is_file():
        return Files("demo", [Path(__file__).with_name("demo.jsonl")], ["demo"])
    parts = _WITH_SPLIT.fullmatch(text)
    on_the_hub = parts and parts["split"] and _could_be_on_the_hub(parts["name"])  # `datasets` slices its own splits
    if not on_the_hub and not os.path.exists(text) and (sliced := _SLICED.fullmatch(text)):
        source = _named(sliced["name"], role)
        source.name, source.slice = text, (sliced["start"], sliced["stop"])
        return source
    if parts and any(Path(parts["name"], mark).expanduser().is_file() for mark in ("state.json", "dataset_dict.json")):
        return _dataset(text, role, **parts.groupdict(), saved=True)
    if files := _local(text, role):
        return files
    if parts and parts["split"] and not parts["config"] and (files := _local(parts["name"], role, parts["split"])):
        return files
    if parts and _could_be_on_the_hub(parts["name"]):
        return _dataset(text, role, **parts.groupdict(), saved=False)
    return _missing(text, role)


def _missing(text: str, role: str) -> Files:
    where = "" if os.path.isabs(os.path.expanduser(text)) else f" (looked in {Path.cwd()})"
    what = "no file matches" if re.search(r"[*?]", text) else "there is no file or folder"
    raise UserError(f"data.{role}: {what} {text!r}{where}.")


def _could_be_on_the_hub(name: str) -> bool:
    """Not if it looks like a path, so that a typing mistake is not answered by the network."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
        and suffix_of(Path(name)) not in (*SUFFIXES, ".txt", ".xls", ".arrow")
        and not Path(name).parent.is_dir()
    )


def _local(text: str, role: str, split: str | None = None) -> Files | None:
    """A file or a glob has one split, which `datasets` calls train."""
    path = Path(os.path.expanduser(text))
    if split not in (None, "train") and not os.path.isdir(path):
        return None
    if os.path.isfile(path):
        return Files(text, [path])
    if not text or not os.path.isdir(path):
        matches = [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)]
        # A bare * also matches a README or a lock file.
        matches = [match for match in matches if _is_data(Path(match.name))] or matches
        return Files(text, matches) if matches else None

    found = [file for file in sorted(path.rglob("*")) if file.is_file() and _is_data(file.relative_to(path))]
    if not found:
        raise UserError(f"data.{role}: the folder {text} holds no file that ends in {', '.join(SUFFIXES)}.")
    splits = {file: _split_word(str(file.relative_to(path))) or "train" for file in found}
    if split and split not in splits.values():
        raise UserError(
            f"data.{role}: {text} has the splits {', '.join(sorted({*splits.values()}))}, and no {split!r}."
        )
    chosen = split or _choose_split(set(splits.values()), role, text, f"Choose one, as in {text}:SPLIT")
    files = Files(text, [file for file in found if splits[file] == chosen])
    if others := [file.name for file in found if splits[file] != chosen]:
        files.notes.append(f"files of other splits are left out: {', '.join(others[:5])}{', ...' * (len(others) > 5)}")
    return files


def _is_data(path: Path) -> bool:
    hidden = any(part.startswith((".", "~$", "__MACOSX")) for part in path.parts)
    return suffix_of(path) in SUFFIXES and not hidden and path.name not in _METADATA


def _split_word(name: str) -> str | None:
    word = _SPLIT_WORD.search(name.lower())
    return word[1].removesuffix("ing") if word else None


def _choose_split(splits: Collection[str], role: str, name: str, fix: str = "Choose one") -> str:
    if len(splits) == 1:
        return next(iter(splits))
    for word in _SPLITS[role]:
        matches = [word] if word in splits else [split for split in splits if _split_word(split) == word]
        if len(matches) == 1:
            return matches[0]
    raise UserError(f"data.{role}: {name} has the splits {', '.join(sorted(splits))}. {fix}.")


def _dataset(text: str, role: str, name: str, config: str | None, split: str | None, *, saved: bool) -> Source:
    import datasets

    try:
        if saved:
            data = datasets.load_from_disk(os.path.expanduser(name))
        else:
            data = _from_the_hub(name, config, split or None)
    except Exception as error:  # the Hub's client, the network and each file format have their own
        what = (
            f"{name} cannot be loaded"
            if saved
            else f"there is no file or folder {name!r}, and no such Hub data set was loaded"
        )
        raise UserError(f"data.{role}: {what}: {error}") from error
    if not isinstance(data, Mapping):
        return ArrowRecords(text, data)
    if split and split not in data:
        raise UserError(f"data.{role}: {name} has the splits {', '.join(data)}, and no {split!r}.")
    prefix = f"{name}:{config}" if config else name
    split = split or _choose_split(data, role, name, f"Choose one, as in {prefix}:SPLIT")
    return ArrowRecords(f"{prefix}:{split}", data[split])


def _from_the_hub(name: str, config: str | None, split: str | None) -> Any:
    """With no network, `datasets` retries for 20 s before it looks in its cache. One request tells us sooner."""
    import datasets
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    offline = datasets.config.HF_HUB_OFFLINE
    try:
        try:
            HfApi().dataset_info(name, timeout=10, expand=["sha"])
        except Exception as error:
            datasets.config.HF_HUB_OFFLINE = not isinstance(error, HfHubHTTPError)
        return datasets.load_dataset(name, config, split=split)
    finally:
        datasets.config.HF_HUB_OFFLINE = offline
