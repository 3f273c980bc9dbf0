"""The error that a user can mend, and helpers for its messages."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path

_names: dict[str, str] = {}  # under which the user knows a file or folder of ours, by its path


class UserError(ValueError):
    """A mistake that the user can mend. The command line prints its message and no traceback."""

    def __init__(self, message: object) -> None:
        super().__init__("\n".join(map(visible, str(message).split("\n"))))  # it may quote a file's name


class StoreError(UserError):
    """A bucket or server that did not do what was asked."""


def show_as(path: Path, name: str) -> None:
    """Have all messages and reports call a path by the user's name for it, as for the local copy of a URL."""
    _names[str(path)] = name


def shown(text: object) -> str:
    """Return a path or a message with the user's own names in it."""
    text = str(text)
    for path in sorted(_names, key=len, reverse=True):
        text = text.replace(path, _names[path])
    return text


def visible(text: object) -> str:
    """Return the text with its control characters spelled out, so that a file's name cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown(text))


def folded(name: str) -> str:
    """Return a name without its letter case and separators."""
    return re.sub(r"[-_]", "", name).lower()


def did_you_mean(given: str, names: Collection[str]) -> str:
    """Return a question to append to a message, or nothing if no name is near."""
    by_fold = {folded(name): name for name in names}
    wanted = folded(given)
    close = difflib.get_close_matches(wanted, by_fold, 1, 0.75)
    close = close or sorted((name for name in by_fold if len(wanted) > 2 and wanted in name), key=len)
    close = close or difflib.get_close_matches(wanted, by_fold, 1, 0.65)
    return f" Did you mean {by_fold[close[0]]}?" if close else ""
