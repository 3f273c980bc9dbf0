"""What only a source's other rows can tell: how to read a row, and whether reading it was a guess."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._data.formats.columns import Seen, normalized
from lit_align._data.formats.example import quote
from lit_align._data.formats.labels import as_number, word_meaning

_RATING_NAME = re.compile(r"(.*[_.])?(feedback|vote|thumbs?(_up)?|liked?|reaction|rated|rating|helpful|verdict)(\..*)?")
_THUMBS_DOWN = re.compile(r"(thumbs?_?)?down(vote)?|disliked?|👎.*")


class Learned(NamedTuple):
    """What some rows of a source show about the meaning of the others."""

    zero_is_tie: bool = False  # the labels hold -1, so 0 lies between good and bad
    has_ratings: bool = False  # so a row without the rating's column is unrated

    @staticmethod
    def from_rows(seen: Seen) -> "Learned":
        """Return the facts that change how some row in `seen` is read."""
        return Learned(
            zero_is_tie=bool(seen["number", 0] and seen["number", -1]),
            has_ratings=bool(seen["label", True] and seen["label", False]),
        )


class ReadAgain(Exception):
    """The source must be read from its start, with what has been learned about it."""

    def __init__(self, learned: Learned) -> None:
        self.learned = learned


def refuse_guesses(seen: Seen, source: str) -> None:
    """Refuse a source whose rows, taken together, can be read in two ways."""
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


def refuse_unread_rating(row: Mapping[Any, Any]) -> None:
    """Refuse to train a row as desirable if a column that we do not read gives it a thumbs-down."""
    for path, value in _leaves(row):
        if _is_thumbs_down(path, value):
            raise UserError(
                f"The column {path!r} holds {quote(value)}, and SFT would train this row as desirable. If that column "
                f"rates the reply, set data.columns: {{label: {path}}}. If not, set data.columns: {{label: null}}."
            )


def _leaves(row: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the row's values, and those one level further in, with their dotted paths."""
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{key}", item) for key, item in value.items())
        else:
            yield str(name), value


def _is_thumbs_down(path: str, value: Any) -> bool:
    is_word = isinstance(value, str) and len(value) < 20
    if is_word and _THUMBS_DOWN.fullmatch(normalized(value)) and word_meaning(value) is False:
        return not normalized(path).endswith(("completion", "response", "output", "prompt", "input"))
    if not _RATING_NAME.fullmatch(normalized(path)):
        return False
    return value is False or as_number(value) == -1 or (is_word and word_meaning(value) is False)
