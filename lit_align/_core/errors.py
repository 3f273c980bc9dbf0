"""The error that a user can mend, and helpers for its messages."""

import difflib
import re
from collections.abc import Collection


class UserError(ValueError):
    """A mistake that the user can mend. The command line prints its message and no traceback."""


def visible(text: object) -> str:
    """Return the text with its control characters spelled out, so that a file's name cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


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
