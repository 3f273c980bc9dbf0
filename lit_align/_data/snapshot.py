"""Each source as it stood when a job first looked at it. All ranks and all stores then mean the same rows."""

from pathlib import Path
from typing import NamedTuple

from lit_align._core.cache import remove_leftovers
from lit_align._core.identity import hash_of
from lit_align._data.files.locate import open_source
from lit_align._data.files.reader import Reader
from lit_align._data.files.score_table import read_feedback
from lit_align._data.files.sources import Files, Source, digest_of_rows
from lit_align._data.formats.feedback import Feedback
from lit_align._data.settings import DataSettings


class Snapshot(NamedTuple):
    """A source, and the identity of the rows that it gives."""

    source: Source
    identity: str
    origin: str | None  # a hash of its name and place, which stay when it grows. Rows in memory have none
    feedback: Feedback | None


Snapshots = dict[str, Snapshot]  # by "train", "val", "test" or "ROLE/NAME"


def take_snapshots(settings: DataSettings, known: Snapshots | None = None) -> Snapshots:
    """Return a snapshot of every source in the settings. Those that are `known` stay as they are."""
    remove_leftovers()
    known = known or {}
    named = [(role, key, value) for role in ("train", "val", "test") for key, value in settings.sources(role).items()]
    # Every source is found before any is read, so that a mistyped name costs no wait.
    new = {key: open_source(value, role, settings.encoding) for role, key, value in named if key not in known}
    feedback = read_feedback(settings) if new else None
    taken = dict(known)
    for key, source in new.items():
        taken[key] = Snapshot(source, _identity(source, settings, feedback), _origin(key, source), feedback)
    return {key: taken[key] for _, key, _ in named}


def _origin(key: str, source: Source) -> str | None:
    if source.name.startswith("data.") and not isinstance(source, Files):
        return None
    start = Path() if source.folder_of(0).is_absolute() else Path.cwd()
    return hash_of([key, start / source.name])


def _identity(source: Source, settings: DataSettings, feedback: Feedback | None) -> str:
    """A transform is known by the rows that it returns, since its code may import anything and read any file."""
    parts = [source.digest(), source.slice]
    if settings.transform is not None:
        with source.frozen():
            parts.append(digest_of_rows(record.rows for record in Reader(source, settings)))
    if feedback:
        parts.append(hash_of(list(feedback.scores.items())))
    return hash_of(parts)
