"""Labels, read by what they mean."""

import math
import re

from lit_align._core.errors import UserError
from lit_align._data.formats.example import BadRow, Dropped, quote

UNRATED, TIE = Dropped("unrated"), Dropped("tie")
_WORDS: dict[bool | Dropped, str] = {
    True: "true t yes y up thumbsup thumbup upvote good like liked positive desirable chosen accepted helpful 👍",
    False: "false f no n down thumbsdown thumbdown downvote bad dislike disliked negative undesirable rejected 👎 "
    "unhelpful nothelpful",
    UNRATED: "none null nan na n/a #n/a unrated skip skipped",
    TIE: "tie draw equal neutral",
}
_MEANINGS = {word: meaning for meaning, words in _WORDS.items() for word in words.split()} | {"": UNRATED}
_DECORATION = re.compile("[\\s_:\\-\ufe0f\U0001f3fb-\U0001f3ff]")  # the last are emoji variants and skin tones
_NUMBER = re.compile(r"[+-]?(\d+|\d*\.\d+|\d+,\d{1,2})(e[+-]?\d+)?")


def word_meaning(word: str) -> bool | Dropped | None:
    return _MEANINGS.get(_DECORATION.sub("", word.lower()))


def as_number(value: object) -> float | None:
    if isinstance(value, str):
        text = value.strip().lower().replace("\N{MINUS SIGN}", "-")
        return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def as_score(value: object) -> float | None:
    """A number that is higher for a better reply, or None for an unrated one. A yes is 1, and a no 0."""
    if (number := as_number(value)) is not None:
        return None if number != number else number
    meaning = value if isinstance(value, bool) else word_meaning(value) if isinstance(value, str) else None
    if value is None or meaning == UNRATED:
        return None
    if not isinstance(meaning, bool):
        raise BadRow(f"the score {quote(value)} is not a number")
    return float(meaning)


def read_label(value: object, threshold: float | None = None) -> bool | Dropped:
    """Return whether the reply is desirable, or why nobody can say."""
    if isinstance(value, bool):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return UNRATED
    if (number := as_number(value)) is not None:
        if threshold is not None:
            return number >= threshold
        if number not in (1, 0, -1):
            # Not a bad row: skipping these would keep a scale's 1, its worst mark, as a thumbs-up.
            raise UserError(
                f"The label {quote(value)} is a score, not a yes or a no. "
                "Set data.label_threshold: scores at or above it are desirable."
            )
        return number == 1
    meaning = word_meaning(value) if isinstance(value, str) else None
    if meaning is None:
        raise BadRow(f"the label {quote(value)} is not one of true/false, 1/0, 1/-1, yes/no, up/down or good/bad")
    return meaning
