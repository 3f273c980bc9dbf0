"""What only a source's other rows can tell: how to read a row, and whether reading it was a guess."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._data.formats.columns import Seen, normalized
from lit_align._data.formats.example import quote
from lit_align._data.formats.labels import as_number, word_meaning
from lit_align._data.formats.unread import snake_case

# A name that starts with "has", as `has_feedback` does, says only whether there is a rating.
_RATING_NAME = re.compile(
    r"(?!(.*\.)?(has|had|needs?|allows?|show|num|n)_)(.*[_.])?"
    r"(feedback|vote|upvoted?|thumbs?(_up)?|liked?|reaction|rating|helpful|csat|satisfied|satisfaction|stars?)"
    r"([_.](value|score|label|type|rating))?"
)
_THUMBS_DOWN = re.compile(r"thumbs?_?down|downvoted?|disliked?|👎.*")
_SUGGESTS_RATING = re.compile(r"(?i)feedback|vote|thumb|like|rating|helpful|stars|score|assessment")
_NO_RATING = re.compile(r"(?i)(\b|_)(id|n|count|stdev|errors|valid|at|time\w*)$")
_TEXT_NAMES = ("completion", "response", "output", "prompt", "input", "content", "text", ".value")


class Learned(NamedTuple):
    """What some rows of a source show about the meaning of the others."""

    zero_is_tie: bool = False  # the labels hold -1, so 0 lies between good and bad
    has_ratings: bool = False  # so a row without the rating's column is unrated
    only_replies_linked: bool = False  # no question names a parent, so one with a null parent is no new start

    def require_current(self, seen: Seen) -> None:
        """Raise `ReadAgain` if the rows in `seen` show a new fact that changes how one of them is read."""
        learned = Learned(
            self.zero_is_tie or bool(seen["number", 0] and seen["number", -1]),
            self.has_ratings or bool(seen["label", True] and seen["label", False]),
            self.only_replies_linked or (seen["question", "loose"] > 1 and not seen["question", "linked"]),
        )
        if learned != self:
            raise ReadAgain(learned)


class ReadAgain(Exception):
    """The source must be read from its start. The argument is what has been `Learned` about it."""


def refuse_guesses(seen: Seen, source: str) -> None:
    """Refuse a source whose rows, taken together, can be read in two ways."""
    zeros, negatives = seen["number", 0], seen["number", -1]
    if negatives and zeros >= 10 * negatives:
        raise UserError(
            f"{source}: the label is 0 in {zeros:,} rows and -1 in {negatives:,}, so 0 may be a thumb down or no "
            "rating. If it is a thumb down, set data.label_threshold: 1. If not, make it null with data.transform."
        )
    marks = seen.of("unread mark")
    for path, number in marks:
        top = max(other for name, other in marks if name == path)
        if number <= max(top, 5 if "star" in path.lower() else 0) / 2:
            raise _unread_rating(path, number)
    if seen["winner", 0] and not (seen["winner", 1] and seen["winner", 2]):
        raise UserError(
            f"{source}: the winner is 0 in some rows, which may be a tie or the first reply. If the numbers count from "
            "0, name their column as data.columns: {b_wins: NAME}. If 0 is a tie, drop those rows with data.transform."
        )
    if seen["serialized turns", True] and not seen["serialized turns", False]:
        raise UserError(
            f"{source}: every row has a string that holds turns as JSON, which may be meant as turns or as text. For a "
            "prompt's turns, name their column as data.columns: {messages: NAME}. Otherwise make the turns with "
            "data.transform."
        )


def rating_paths(row: Mapping[Any, Any]) -> Iterator[str]:
    """Yield the dotted paths of the values that look like a rating, to suggest them for `data.columns`."""
    for name, column in row.items():
        if _SUGGESTS_RATING.search(str(name)):
            for path, value in _leaves(column, str(name)):
                is_label = isinstance(value, bool) or (isinstance(value, str) and word_meaning(value) in (True, False))
                if (is_label or as_number(value) is not None) and not _NO_RATING.search(path):
                    yield path[:80]


def refuse_unread_rating(row: Mapping[Any, Any], seen: Seen) -> None:
    """Refuse to train a row as desirable if a column that we do not read gives it a thumbs-down.

    Whether a number is a low mark depends on its scale, so it is left in `seen` for `refuse_guesses`.
    """
    for path, value in _leaves(row):
        name = snake_case(path)
        word = normalized(value) if isinstance(value, str) and len(value) < 20 else ""
        number = value if isinstance(value, bool) else as_number(value)
        if _THUMBS_DOWN.fullmatch(name.rpartition(".")[2].removeprefix("is_")):
            if number == 1 or word_meaning(word) is True:
                raise _unread_rating(path, value, remedy="make a label of it with data.transform")
        elif _RATING_NAME.fullmatch(name):
            if word_meaning(word) is False or (number is not None and number <= 0):
                raise _unread_rating(path, value)
            if number is not None and math.isfinite(number):
                seen["unread mark", (path, round(number, 1))] += 1
        elif _THUMBS_DOWN.fullmatch(word) and not name.endswith(_TEXT_NAMES):
            raise _unread_rating(path, value)


def _unread_rating(path: str, value: Any, remedy: str | None = None) -> UserError:
    return UserError(
        f"The column {path!r} holds {quote(value)}, and SFT would train such a row as desirable. If that column rates "
        f"the reply, {remedy or f'set data.columns: {{label: {path}}}'}. If not, set data.columns: {{label: null}}."
    )


def _leaves(value: Any, path: str = "", depth: int = 5) -> Iterator[tuple[str, Any]]:
    """Yield the values in a row with their dotted paths, through mappings, lists of them, and lists of one value."""
    if isinstance(value, Mapping) and depth:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else str(key), depth - 1)
    elif isinstance(value, list) and depth and value and (len(value) == 1 or isinstance(value[0], Mapping)):
        for item in value:
            yield from _leaves(item, path, depth - 1)
    else:
        yield path, value
