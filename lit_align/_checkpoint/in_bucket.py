"""Checkpoints in a bucket, which has no rename.

A checkpoint of one file is whole once it exists. A sharded one counts only once its marker, which is written last,
lists its files. If it is saved again under the same name, the files go to another place, and the marker then moves.
"""

import json
import re
from collections.abc import Collection
from pathlib import Path

from lit_align._core import remote
from lit_align._core.errors import UserError

MARKER = "whole.json"
OWNER = ".owner"  # names the last job that has opened a run folder in the bucket
_PLACES = (".", "again")


def free_place(checkpoint: Path) -> str:
    """Return the subfolder to which a sharded checkpoint can go, while an earlier one of that name stays whole."""
    marker = _marker(checkpoint)
    return _PLACES[bool(marker) and marker["place"] == _PLACES[0]]


def mark_whole(checkpoint: Path, place: Path, files: Collection[str]) -> None:
    """Write the marker, and then remove all files that it does not list."""
    marker = {"place": place.relative_to(checkpoint).as_posix(), "files": sorted(files)}
    remote.upload(json.dumps(marker, indent=2).encode(), checkpoint / MARKER)
    for file in remote.listing(checkpoint).keys() - {checkpoint / MARKER, *(place / name for name in files)}:
        remote.delete(file)


def remove(checkpoint: Path) -> None:
    """Remove a checkpoint from the bucket, its marker first."""
    for file in sorted(remote.listing(checkpoint), key=lambda file: file.name != MARKER):
        remote.delete(file)


def furthest(folder: Path) -> list[Path]:
    """Return a folder's whole checkpoints of the highest step, by their names. Each costs a download to read."""
    files = remote.listing(folder)
    named = {folder / file.relative_to(folder).parts[0] for file in files if file != folder}
    checkpoints = sorted(path for path in named if path.suffix == ".ckpt")
    whole = [path for path in checkpoints if path in files or path / MARKER in files]
    if checkpoints and not whole and not _was_begun_here(checkpoints[0]):
        raise UserError(
            f"{folder} was copied to the bucket, so nothing says that its checkpoints are whole. "
            f"If the copy is complete, name one: --ckpt_path {checkpoints[-1]}"
        )
    steps = {path: int(found[1]) for path in whole if (found := re.search(r"step=(\d+)", path.name))}
    return [path for path in steps if steps[path] == max(steps.values())] or whole


def fetch(checkpoint: Path) -> None:
    """Make a checkpoint's copy ready to be read, with the config.yaml of its run. Any other path is ready."""
    if not remote.is_copy(checkpoint):
        return
    files, marker = remote.listing(checkpoint), _marker(checkpoint)
    sources = {}
    if marker:
        sources = {checkpoint / name: checkpoint / marker["place"] / name for name in marker["files"]}
        if missing := sorted(set(sources.values()) - files.keys()):
            raise UserError(f"The checkpoint {checkpoint} has lost its file {missing[0].name}.")
        files = {file: files[source] for file, source in sources.items()}
    elif files and checkpoint not in files and _was_begun_here(checkpoint):
        raise UserError(f"The upload of {checkpoint} never ended. Give an earlier checkpoint, or --ckpt_path last.")
    if not files:
        raise UserError(f"There is no checkpoint at {checkpoint}.")
    remote.update(files, remote.local_files(checkpoint), sources)
    if checkpoint.parent.name == "checkpoints":
        remote.fetched(checkpoint.parent.parent / "config.yaml")


def report_beside(checkpoint: Path) -> dict:
    """Return the report of a checkpoint's run, wherever that lies, or nothing."""
    file = remote.fetched(checkpoint.parent.parent / "report.json")
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _marker(checkpoint: Path) -> dict:
    return json.loads(remote.read_bytes(checkpoint / MARKER) or "{}")


def _was_begun_here(checkpoint: Path) -> bool:
    owner = checkpoint.parent.parent / OWNER
    return remote.is_copy(owner) and remote.read_bytes(owner) is not None
