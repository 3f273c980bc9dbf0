"""Which of two replies won. A number says so only where its direction is known, since a wrong guess reverses all."""

import re
from typing import Any

from lit_align._core.errors import UserError
from lit_align._data.formats.columns import Fields, normalized
from lit_align._data.formats.example import BadRow, Dropped, quote
from lit_align._data.formats.labels import TIE, UNRATED, as_number, as_score, read_label, word_meaning

_SIDE = re.compile(r"(?:(?:model|response|output|answer)_)?(?:(a|left|first)|b|right|second)(?:_is_better|_wins|vote)?")
_COMPARISON = re.compile(r"([ab])_?(>+|<+|=+)_?(?!\1)[ab]")
_TIE = re.compile(r"(tie|both|neither|same).*")


def a_wins(fields: Fields) -> bool | Dropped:
    """Whether `output_a` is the better reply, or why nobody can say."""
    rewards = [as_number(fields.get(name)) for name in ("reward_a", "reward_b")]
    if rewards[0] is not None and rewards[0] == rewards[1]:
        return TIE
    is_flagged = fields.filled("a_wins") or fields.filled("b_wins")
    is_mapped = any(map(fields.is_mapped, ("winner", "a_wins", "b_wins")))
    if fields.filled("label") and not is_mapped:
        if (side := _named_side(fields, fields["label"])) is not None:
            return side
        if normalized(fields.name("label")).endswith(("_id", "_idx", "_index")):
            return _by_winner(fields, "label")
        if normalized(fields.name("output_a")) == "output_a" and not fields.is_mapped("label"):  # as in HALOs
            return _by_flags(fields["label"], None)
        if not is_flagged:
            raise _a_guess(fields, "label")
    if fields.filled("winner") and not fields.is_mapped("a_wins"):
        return _by_winner(fields, "winner")
    if is_flagged:
        return _by_flags(fields.get("a_wins"), fields.get("b_wins"))
    if fields.has_column("label") or rewards[0] is None or rewards[1] is None:
        return UNRATED
    return rewards[0] > rewards[1]


def _by_flags(a: Any, b: Any) -> bool | Dropped:
    """From whether A won and whether B did. Either may be unknown."""
    flags = []
    for value in a, b:
        if as_number(value) == 0.5:
            return TIE
        if as_number(value) is not None and as_score(value) not in (None, 0, 1):
            raise BadRow(f"the label {quote(value)} must be 1 (A is better), 0 (B is better) or 0.5 (a tie)")
        flags.append(read_label(value))
    if TIE in flags or (flags[0] == flags[1] and flags[0] != UNRATED):
        return TIE
    return not flags[1] if flags[0] == UNRATED and flags[1] != UNRATED else flags[0]


def _by_winner(fields: Fields, ours: str) -> bool | Dropped:
    value = fields[ours]
    if (side := _named_side(fields, value)) is not None:
        return side
    if as_number(value) is None and not isinstance(value, bool):
        raise BadRow(f"the winner {quote(value)} is not one of a, b, model_a, model_b or tie")
    # A number names a reply only where the replies' columns end in numbers, as response_0 and response_1 do.
    ends = [re.search(r"\d+$", fields.name(name)) for name in ("output_a", "output_b")]
    numbers = [int(end[0]) for end in ends if end]
    if sorted(numbers) == [1, 2] and as_number(value) in (0, 1, 2):
        fields.note("winner", as_number(value))  # 0 is a tie, if the source holds both of the others
        if as_number(value) == 0:
            return TIE
    if len(set(numbers)) < 2 or as_number(value) not in numbers:
        raise _a_guess(fields, ours)
    return as_number(value) == numbers[0]


def _named_side(fields: Fields, value: Any) -> bool | Dropped | None:
    """What a value says by itself, whichever way its column runs."""
    if value is None or value != value:
        return UNRATED
    if not isinstance(value, str):
        return TIE if value == 0.5 else None
    word = normalized(value)
    if side := _SIDE.fullmatch(word):
        return bool(side[1])
    if comparison := _COMPARISON.fullmatch(word):
        return TIE if "=" in comparison[2] else (comparison[1] == "a") == (">" in comparison[2])
    if word in (names := [normalized(fields.name(name)) for name in ("output_a", "output_b")]):
        return word == names[0]
    if _TIE.fullmatch(word) or as_number(value) == 0.5:
        return TIE
    meaning = word_meaning(value)
    return meaning if isinstance(meaning, Dropped) else None


def _a_guess(fields: Fields, ours: str) -> UserError:
    name, first, second = (fields.name(column) for column in (ours, "output_a", "output_b"))
    return UserError(
        f"The column {name!r} holds {quote(fields[ours])}, and which reply that favours would be a guess. Say it in "
        f"data.columns: {{a_wins: {name}}} if 1 means that {first!r} is better, or {{b_wins: {name}}} if it means "
        f"{second!r}. For any other scale, use data.transform."
    )
