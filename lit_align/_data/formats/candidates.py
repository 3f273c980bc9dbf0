"""Several replies to one prompt: how a row holds them, which of two won, and which pairs they make."""

import json
import re
from collections import defaultdict
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._data.formats.cells import decoded
from lit_align._data.formats.columns import Fields, normalized
from lit_align._data.formats.example import BadRow, Dropped, Example, Generated, Scored, quote
from lit_align._data.formats.labels import TIE, UNRATED, as_number, as_score, read_label, word_meaning
from lit_align._data.formats.limits import MAX_PAIRED, MAX_TURNS

# The keys of a reply that comes as a mapping, the likeliest first.
_TEXT_KEYS = ("response", "completion", "answer", "output", "text", "content")
_SCORE_KEYS = ("score", "overall_score", "fine-grained_score", "rating", "reward", "rank")
_SIDE = re.compile(r"(?:(?:model|response|output|answer)_)?(?:(a|left|first)|b|right|second)(?:_is_better|_wins|vote)?")
_COMPARISON = re.compile(r"([ab])_?(>+|<+|=+)_?(?!\1)[ab]")
_TIE = re.compile(r"(tie|both|neither|same).*")


class Candidates(NamedTuple):
    """The replies of one row, and what it says of each."""

    replies: list[Any]
    marks: list[Any] | None  # as the row has them. None if it has none
    ranked: bool  # whether the lowest mark is the best
    by: str  # the column or key of the marks

    def scores(self) -> list[float | None]:
        scores = [as_score(mark) for mark in self.marks or [None] * len(self.replies)]
        return [-score if self.ranked and score is not None else score for score in scores]


def read_candidates(fields: Fields, column: str) -> Candidates:
    items = _list(fields, column)
    if len(items) > MAX_TURNS:
        raise BadRow(f"the row has more than the limit of {MAX_TURNS:,} replies")
    replies = [_reply(fields, column, item) for item in items]
    names = sorted(("scores", "ranks", "score", "label"), key=lambda name: not fields.is_mapped(name))
    for name in filter(fields.filled, names):
        if name in ("scores", "ranks") or fields.is_mapped(name) or isinstance(fields[name], list):
            marks = _list(fields, name)
            if len(marks) != len(replies):
                raise BadRow(f"there are {len(replies)} replies, and {len(marks)} values in {fields.name(name)!r}")
            return Candidates(replies, marks, name == "ranks", fields.name(name))
    if not any(map(fields.is_mapped, names)):
        for key in _SCORE_KEYS:
            marks = [item.get(key) if isinstance(item, dict) else None for item in items]
            if any(mark is not None for mark in marks):
                return Candidates(replies, marks, key == "rank", f"{fields.name(column)}.{key}")
    return Candidates(replies, [None] * len(replies) if any(map(fields.has_column, names)) else None, False, "nothing")


def read_generated(fields: Fields, replies: list[Any]) -> dict[str, Generated] | None:
    """Return how a row's replies were generated, where the row says so, or the replies show it."""
    if "ended" in fields:
        ended = _list(fields, "ended")
        ids = _list(fields, "completion_ids") if "completion_ids" in fields else [None] * len(replies)
        if not len(ended) == len(ids) == len(replies) or not all(isinstance(each, bool) for each in ended):
            raise BadRow("`ended` and `completion_ids` need one value for each reply, as `sample` writes them")
        written = zip(replies, ids, ended, strict=True)
        return {reply: Generated(own, ends) for reply, own, ends in written if isinstance(reply, str)}
    if not all(isinstance(reply, str) for reply in replies):
        return None
    # Replies that close a block of reasoning which they never opened came straight from a model. The others were cut.
    closing = ["</think>" in reply and "<think>" not in reply for reply in replies]
    cut = [reply for reply in replies if "</think>" not in reply]
    return dict.fromkeys(cut, Generated(None, ended=False)) if any(closing) and cut else None


def _list(fields: Fields, column: str) -> list[Any]:
    value = decoded(fields[column])
    if column == "completions" and not isinstance(value, list):
        with fields.reading(column):
            raise BadRow(f"expected a list of replies, and found {quote(value)}")
    return value if isinstance(value, list) else [value]


def _reply(fields: Fields, column: str, item: Any) -> Any:
    if not isinstance(item, dict) or item.keys() & {"role", "from"}:
        return item
    if any(map(item.get, ("tool_calls", "function_call", "reasoning_content"))):
        return {"role": "assistant"} | item
    for key in _TEXT_KEYS:
        if item.get(key) is not None:
            return item[key]
    name = fields.name(column)
    raise BadRow(
        f"a reply in {name!r} has the keys {', '.join(list(item)[:20])}. "
        f"Name that of its text, as in data.columns: {{completions: {name}.KEY, scores: {name}.KEY}}"
    )


def prompt_key(example: Example) -> str:
    """Equal for examples whose replies answer the same thing."""
    return hash_of([example.prompt, example.tools, example.template_kwargs])


def vote_of(example: Example) -> tuple[str, bool]:
    """Return a key that the votes on one reply or pair share, and which way this one goes."""
    replies = [json.dumps(reply, sort_keys=True) for reply in example.completions]
    return hash_of([prompt_key(example), sorted(replies)]), example.desirable and replies == sorted(replies)


def make_pairs(scored: Scored, pairing: str, min_gap: float) -> list[tuple[int, Example | Dropped]]:
    """Each pair, or why there is none, with the index of its better reply. A repeated reply gets its mean score."""
    examples, repeats = scored.examples, defaultdict(list)
    for at, example in enumerate(examples):
        repeats[json.dumps(example.completions, sort_keys=True)].append(at)
    score = {places[0]: fmean(scored.scores[at] for at in places) for places in repeats.values()}
    if len(score) == 1:
        return [(0, TIE if len(examples) > 1 else Dropped("no other reply"))]
    if pairing == "all" and len(score) > MAX_PAIRED:
        raise UserError(
            f"A prompt has {len(score):,} replies, and data.pairing: all takes at most {MAX_PAIRED}. Use best_worst."
        )
    ranking = sorted(score, key=lambda at: -score[at])
    worst = min(ranking[1:], key=score.__getitem__)
    pairs: list[tuple[int, Example | Dropped]] = []
    for better, worse in combinations(ranking, 2) if pairing == "all" else [(ranking[0], worst)]:
        gap = float(f"{score[better] - score[worse]:.10g}")  # 0.3 - 0.1 is 0.2
        if not gap > 0:
            pairs.append((better, TIE))
        elif gap < min_gap:
            pairs.append((better, Dropped("closer than data.min_gap")))
        else:
            replies = examples[better].completions + examples[worse].completions
            ended = examples[better].ended and examples[worse].ended
            pairs.append((better, examples[better]._replace(completions=replies, ended=ended)))
    return pairs


def a_wins(fields: Fields) -> bool | Dropped:
    """Return whether `output_a` is the better reply, or why nobody can say.

    A number says so only where its direction is known, since a wrong guess reverses all.
    """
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
        fields.seen["winner", as_number(value)] += 1  # 0 is a tie, if the source holds both of the others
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
