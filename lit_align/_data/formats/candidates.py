"""Several replies to one prompt: how a row holds them, and which pairs they make."""

import json
from collections import defaultdict
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._data.formats.cells import decoded
from lit_align._data.formats.columns import Fields
from lit_align._data.formats.example import BadRow, Dropped, Example, Generated, Scored, quote
from lit_align._data.formats.labels import TIE, as_score
from lit_align._data.formats.limits import MAX_PAIRED, MAX_TURNS

# The keys of a reply that comes as a mapping, the likeliest first.
_TEXT_KEYS = ("response", "completion", "answer", "output", "text", "content")
_SCORE_KEYS = ("score", "overall_score", "fine-grained_score", "rating", "reward", "rank")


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
            pairs.append((better, examples[better]._replace(completions=replies)))
    return pairs
