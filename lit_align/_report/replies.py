"""Measures what goes wrong in generated replies: no end, no content, loops, sameness, lost tool calls."""

from collections import Counter
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from lit_align._generation.sampling import Reply
from lit_align._report import stats
from lit_align._report.stats import Estimate

NGRAM = 3
LOOPING = 0.2  # a model whose greedy replies repeat this share of their trigrams already loops
WHOLE_ENOUGH = 32  # tokens. A reply that was cut sooner may differ from another later on


class Measure(TypedDict):
    """A mean before and after, and its change on the same prompts."""

    before: float
    after: float
    change: Estimate


class Replies(TypedDict):
    """What the two models' replies show."""

    prompts: int
    max_new_tokens: int
    stopped: Measure
    empty: Measure
    repetition: Measure
    tokens: Measure
    same: Measure  # the share that give the commonest reply
    tool_calls: Measure | None  # the share that make a whole call, where the data wants one
    sampled: bool  # `stopped` and `repetition` are of sampled replies, because the greedy ones looped before training
    desirable_tokens: float  # the median, in the data
    same_chance: float  # the new model's probability of its commonest reply, on the prompts that get it
    desirable_same: float  # the share of the data's desirable replies that are its commonest
    end_logp_change: Estimate | None
    drift: Estimate | None  # on bare prompts: the nats per token by which the old replies became less likely


def repetition(ids: Sequence[int]) -> float:
    """Return the share of token trigrams that occurred earlier in the same reply."""
    grams = [tuple(ids[i : i + NGRAM]) for i in range(len(ids) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def loops(replies: Sequence[Reply]) -> bool:
    """Return whether these greedy replies loop so much that any change to the model would shuffle their repetition."""
    return bool(np.mean([repetition(reply.ids) for reply in replies]) >= LOOPING)


def measure(before: Sequence[float], after: Sequence[float]) -> Measure:
    """Return the means of one value for each prompt, and their change."""
    old, new = np.array(before, float), np.array(after, float)
    return Measure(before=float(old.mean()), after=float(new.mean()), change=stats.mean(new - old))


def is_commonest(texts: Sequence[str | None]) -> list[bool]:
    """Return which texts are the one that occurs most. None equals nothing."""
    counts = Counter(text for text in texts if text is not None).most_common(1)
    return [bool(counts) and counts[0][1] > 1 and text == counts[0][0] for text in texts]


def gives_commonest(replies: Sequence[Reply]) -> list[bool]:
    """Return which replies are the one that occurs most. A short start of a cut reply equals nothing."""
    return is_commonest([r.text.strip() if r.stopped or len(r.ids) >= WHOLE_ENOUGH else None for r in replies])


def summarize(
    before: Sequence[Reply],
    after: Sequence[Reply],
    max_new_tokens: int,
    sampled: tuple[Sequence[Reply], Sequence[Reply]] | None = None,
) -> Replies:
    """Return the measures that need nothing but the replies."""
    greedy = (before, after)
    fluent = sampled or greedy
    return Replies(
        prompts=len(before),
        max_new_tokens=max_new_tokens,
        stopped=measure(*([reply.stopped for reply in side] for side in fluent)),
        empty=measure(*([not reply.text.strip() for reply in side] for side in greedy)),
        repetition=measure(*([repetition(reply.ids) for reply in side] for side in fluent)),
        tokens=measure(*([len(reply.ids) for reply in side] for side in greedy)),
        same=measure(*map(gives_commonest, greedy)),
        tool_calls=None,
        sampled=sampled is not None,
        desirable_tokens=0.0,
        same_chance=0.0,
        desirable_same=0.0,
        end_logp_change=None,
        drift=None,
    )
