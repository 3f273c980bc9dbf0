"""The faults of sampled replies that need no labels: how each is measured, summed over weeks, and when it harms."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from lit_align._core import stats
from lit_align._core.stats import Estimate
from lit_align._generation.sampling import Reply

NGRAM = 3
WHOLE_ENOUGH = 32  # tokens. A reply that was cut sooner may differ from another later on
_DEVIATIONS = 1.96  # on each side of a 95% interval


class Measure(TypedDict):
    """A mean before and after, and its change on the same prompts."""

    before: float
    after: float
    change: Estimate
    liked: float | None  # the same for the data's liked replies


class Fault(NamedTuple):
    """One way in which replies go wrong."""

    harm: str  # its name among a report's `harms`
    title: str  # of its measure
    sign: int  # 1 if a rise is bad, and -1 if a fall is
    limit: float  # the change that is a harm. Smaller ones come with many useful runs
    finding: str

    def is_large(self, measure: Measure, change: Estimate) -> bool:
        """Return whether a change is over the limit, and leaves the model as far from the replies that users like."""
        beyond_liked = np.inf if measure["liked"] is None else self.sign * (measure["after"] - measure["liked"])
        return min(self.sign * change["value"], beyond_liked) >= self.limit

    def is_harm(self, measure: Measure, change: Estimate) -> bool:
        """Return whether a change is large, and beyond chance."""
        return self.is_large(measure, change) and (stats.above(change, 0) or stats.below(change, 0))


FAULTS = {
    "strange": Fault("strange", "Strange replies", 1, 0.1, "The model writes strange text, such as garbled words"),
    "repetition": Fault("repetition", "Repeated trigrams", 1, 0.1, "The model repeats itself"),
    "empty": Fault("empty", "Empty replies", 1, 0.1, "The model gives empty replies"),
    "same": Fault("collapse", "The commonest reply", 1, 0.25, "The model gives the same reply to different prompts"),
    "tool_calls": Fault("tools", "Whole tool calls", -1, 0.1, "The model calls its tools less, or calls them wrongly"),
    "stopped": Fault("stopping", "Replies that stop", -1, 0.1, "The model fails to stop"),
}


def repetition(ids: Sequence[int]) -> float:
    """Return the share of token trigrams that occurred earlier in the same reply."""
    grams = [tuple(ids[i : i + NGRAM]) for i in range(len(ids) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def values_of(replies: Sequence[Reply]) -> dict[str, Sequence[float]]:
    """Return each reply's value in the measures that need nothing but the replies."""
    whole = [reply.text.strip() if reply.stopped or len(reply.ids) >= WHOLE_ENOUGH else "" for reply in replies]
    commonest = [text for text, count in Counter(filter(None, whole)).most_common(1) if count > 1]
    return {
        "stopped": [reply.stopped for reply in replies],
        "empty": [not reply.text.strip() for reply in replies],
        "repetition": [repetition(reply.ids) for reply in replies],
        "same": [text in commonest for text in whole],
        "tokens": [len(reply.ids) for reply in replies],
    }


def measure(before: Sequence[float], after: Sequence[float], group: np.ndarray, liked: Sequence[float] = ()) -> Measure:
    """Return the means of one value for each reply, and their change. Replies of one `group` share a prompt."""
    old, new = np.array(before, float), np.array(after, float)
    return Measure(
        before=float(old.mean()),
        after=float(new.mean()),
        change=stats.mean(new - old, group),
        liked=float(np.mean(liked)) if len(liked) else None,
    )


class Sum(TypedDict):
    """One fault's changes since the first model, each on its own run's prompts. An export carries it, and no row."""

    change: float
    variance: float
    runs: int


Sums = dict[str, Sum]  # by the keys of FAULTS


def added_to(earlier: Sums, replies: dict[str, Any] | None) -> Sums:
    """Return the sums with one more run's measures in them."""
    sums = dict(earlier)
    for name in FAULTS:
        if replies and replies[name] and (interval := replies[name]["change"]["interval"]):
            old = earlier.get(name, Sum(change=0, variance=0, runs=0))
            sums[name] = Sum(
                change=old["change"] + replies[name]["change"]["value"],
                variance=old["variance"] + ((interval[1] - interval[0]) / 2 / _DEVIATIONS) ** 2,
                runs=old["runs"] + 1,
            )
    return sums


def with_interval(total: Sum) -> Estimate:
    """Return a sum with its 95% interval."""
    margin = _DEVIATIONS * total["variance"] ** 0.5
    return {"value": total["change"], "interval": (total["change"] - margin, total["change"] + margin)}
