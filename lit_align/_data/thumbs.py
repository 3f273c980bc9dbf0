"""What a log's thumbs follow, apart from the quality of the replies. `inspect` tells it."""

from collections import defaultdict
from typing import Any

import numpy as np

from lit_align._core.stats import plain_auroc
from lit_align._data.tokens.families import Keys
from lit_align._data.tokens.split import Split

_MOST_ROWS = 10_000
_LAST_TOKENS = 256  # of a prompt. A long one ends with its question
_FOLDS = 5
_DOUBT = 10  # a token that so many prompts hold gets half of its weight


def by_slice(split: Split) -> dict[str, dict[str, Any]]:
    """Return the number of rows and the share of thumbs up for each value of `data.slice_by`, the largest first."""
    labels = defaultdict(list)
    for name, desirable in zip(Keys([split.keys]).side_values("slice_by"), split.desirable, strict=True):
        if name is not None:
            labels[name].append(desirable)
    names = sorted(labels, key=lambda name: -len(labels[name]))
    return {name: {"rows": len(labels[name]), "desirable": float(np.mean(labels[name]))} for name in names}


def prompt_auroc(split: Split) -> float | None:
    """Return how well the prompt's tokens alone predict the thumbs of other conversations, or None for too few rows.

    A token's weight is how much more often than usual the prompts that hold it got a thumb up.
    """
    rows = np.random.default_rng(0).permutation(len(split))[:_MOST_ROWS]
    desirable, fold = split.desirable[rows], split.conversation[rows] % _FOLDS
    if min(desirable.sum(), (~desirable).sum()) < 4 * _FOLDS:
        return None
    bags = [np.unique(split[row].prompt.tokens[-_LAST_TOKENS:]) for row in rows]
    sizes = np.array([len(bag) for bag in bags])
    tokens, owner = np.concatenate(bags), np.repeat(np.arange(len(rows)), sizes)
    results = []
    for held_out in (fold == number for number in range(_FOLDS)):
        known = ~held_out[owner]
        if not (held_out.any() and known.any()):
            continue
        surprise = desirable - desirable[~held_out].mean()
        weights = np.bincount(tokens, known * surprise[owner]) / (np.bincount(tokens, known) + _DOUBT)
        scores = np.bincount(owner, weights[tokens], len(rows)) / np.sqrt(np.maximum(sizes, 1))
        if (result := plain_auroc(scores[held_out], desirable[held_out])) is not None:
            results.append(result)
    return float(np.mean(results)) if results else None


def log_lines(turns: dict[str, int]) -> list[tuple[str, str]]:
    """Return the lines on a log's replies, from the counts in its read report."""
    if not turns.get("replies"):
        return []
    rated, replies = turns.get("rated", 0), turns["replies"]
    lines = [("rated", f"{rated:,} of {replies:,} replies ({rated / replies:.1%})")]
    for kind, title in (("retry", "retries"), ("edit", "edits")):
        if count := turns.get(kind):
            agree, both = _agreement(turns, kind)
            check = f"they agree with {agree:,} of the {both:,} thumbs on the same replies ({agree / max(both, 1):.0%})"
            lines.append((title, f"{count:,}; {check if both else 'no thumb is on the same reply'}"))
    return lines


def trusted_signals(turns: dict[str, int]) -> list[str]:
    """Return the signals that agree with the thumbs clearly more often than chance."""
    trusted = []
    for kind in ("retry", "edit"):
        agree, both = _agreement(turns, kind)
        if both >= 20 and agree >= 0.75 * both:
            trusted.append(kind)
    return trusted


def _agreement(turns: dict[str, int], kind: str) -> tuple[int, int]:
    """Return how many thumbs agree with a signal, and how many are on a reply that has it."""
    agree = turns.get(f"{kind} agrees", 0)
    return agree, agree + turns.get(f"{kind} disagrees", 0)
