"""Tells from the names of files, sheets and a data set's parts which split each belongs to."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from lit_align._core.errors import UserError

# For each role, the names of the split that suits it, the best first.
SPLITS = {
    "train": ("train",),
    "val": ("validation", "val", "valid", "dev", "eval", "test"),
    "test": ("test",),
    "feedback": ("train",),
}
_WORDS = {word: word for word in SPLITS["train"] + SPLITS["val"]} | {"training": "train"}
# These mean a split only in a name that leaves no doubt.
_RARE_WORDS = {"testing": "test", "holdout": "test", "heldout": "test", "evaluation": "eval"}
_FILLERS = {"data", "dataset", "set", "split", "part", "shard", "of", "rows", "examples", "v", "k"}
_SHARD_HASH = re.compile(r"(?<=\d{5})-[0-9a-f]{16}")


class _Name(NamedTuple):
    """What a name says about its split."""

    word: str | None  # as it is spelled
    rest: tuple[str, ...]  # the words beside it, without numbers and fillers
    is_last: bool  # whether the split's word ends the name, as in "chat_test"
    after_dot: bool  # as in "chat.test"

    @property
    def split(self) -> str | None:
        return (_WORDS | _RARE_WORDS).get(self.word or "")


def _read_part(part: str) -> _Name:
    """Return what one name of a file, a folder or a sheet says."""
    part = _SHARD_HASH.sub("", part.lower())
    words = [word for word in re.findall(r"[^\W\d_]+", part) if word not in _FILLERS]
    for word in words:
        if word in _WORDS or word in _RARE_WORDS:
            rest = tuple(other for other in words if other != word)
            return _Name(word, rest, is_last=word == words[-1], after_dot=word in part.split(".")[1:])
    return _Name(None, tuple(words), is_last=False, after_dot=False)


def _read_path(parts: Sequence[str]) -> _Name:
    """Return what a path says. A part that is only a split's name decides, and else the innermost that holds one."""
    names = [_read_part(part) for part in reversed(parts)]
    with_word = [name for name in names if name.word]
    with_word_alone = [name for name in with_word if not name.rest]
    return (with_word_alone or with_word or names)[0]


def splits_of(paths: Sequence[Sequence[str]]) -> tuple[list[str], list[int]]:
    """Return the split of each path, and the indices of the paths whose word may mean something else.

    A path is a list of names, without the file's suffix. One that names no split is training data.
    """
    names = [_read_path(path) for path in paths]
    training = [name for name in names if name.split == "train"]
    training_rests = {name.rest for name in names if name.split in (None, "train")}
    train_is_last = any(name.is_last and name.rest for name in training)

    def is_clear(name: _Name) -> bool:
        if name.word == "dev" and not training:  # beside "prod", it is a kind of server
            return False
        return not name.rest or name.after_dot or name.rest in training_rests or (name.is_last and train_is_last)

    splits, doubtful = [], []
    for at, name in enumerate(names):
        if name.split in (None, "train") or (name.word in _RARE_WORDS and not is_clear(name)):
            splits.append("train")
            continue
        splits.append(name.split)
        if not is_clear(name):
            doubtful.append(at)
    return splits, doubtful


def choose_split(splits: Collection[str], role: str) -> str | None:
    """Return the one split that suits "train", "val" or "test", or None."""
    if len(splits) == 1:
        return next(iter(splits))
    for word in SPLITS[role]:
        if word in splits:
            return word
        matches = [split for split in splits if _read_part(split).split == word]
        if len(matches) == 1:
            return matches[0]
    return None


def require_split(splits: Collection[str], role: str, source: str, asked: str | None) -> str:
    """Return the split that the user asked for, or else the one that suits the role. Refuse a source without it."""
    chosen = asked or choose_split(splits, role)
    if chosen is None or chosen not in splits:
        names = ", ".join(sorted(splits))
        raise UserError(f"data.{role}: {source} has the splits {names}. Choose one: as {source}:SPLIT, or by its key.")
    return chosen
