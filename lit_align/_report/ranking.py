"""What the held-out labels show: does the implicit reward rank them, and how did their likelihood move?"""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from lit_align._core import stats
from lit_align._core.stats import Estimate
from lit_align._report.length import level, weights

ROUNDING = 1e-3  # a reward this small is arithmetic noise, which can follow length and so the labels
BINS = 24


class Rewarded(NamedTuple):
    """The held-out replies, with one entry for each. A pair gives a desirable and an undesirable one."""

    reward: np.ndarray  # the log-prob after, less that before
    length: np.ndarray  # scored tokens
    desirable: np.ndarray
    group: np.ndarray  # the prompt
    paired: bool = False  # the nth desirable reply was chosen over the nth undesirable one
    stratum: np.ndarray | None = None  # the named set and the slice

    def take(self, mask: np.ndarray) -> "Rewarded":
        """Return some of the replies. Both sides of a pair must be in, or both out."""
        arrays: dict[str, Any] = {name: value[mask] for name, value in self._asdict().items() if np.ndim(value)}
        return self._replace(**arrays)


class Ranking(TypedDict):
    """What some held-out labels show."""

    metric: str
    beyond_length: Estimate | None  # the AUROC that decides
    reward: Estimate | None  # the metric with length left in
    length: Estimate | None  # the metric for length alone
    margin: float | None  # in nats, between desirable and undesirable replies of like length
    gain: float | None  # in nats, of the mean desirable reply
    prompts: dict[str, int]  # by label
    total_prompts: int
    changed: bool
    logp_per_token_change: dict[str, Estimate | None]  # by label
    histogram: dict[str, list[float]]


def summarize(replies: Rewarded) -> Ranking:
    """Return the figures of these replies. Only replies of one stratum are compared."""
    reward, length, desirable, group = replies.reward, replies.length, replies.desirable, replies.group
    labels = {"desirable": desirable, "undesirable": ~desirable}

    def rank(scores: np.ndarray) -> Estimate | None:
        if replies.paired:
            return stats.win_rate(scores[desirable], scores[~desirable], group[desirable])
        return stats.auroc(scores, desirable, group, stratum=replies.stratum)

    def moved(mask: np.ndarray) -> Estimate | None:
        return stats.mean(reward[mask], group[mask], per=length[mask]) if mask.any() else None

    edges = np.histogram_bin_edges(reward, BINS)
    counts = {label: np.histogram(reward[mask], edges)[0].tolist() for label, mask in labels.items()}
    return Ranking(
        metric="pair accuracy" if replies.paired else "AUROC",
        beyond_length=beyond_length(replies),
        reward=rank(reward),
        length=rank(length),
        margin=_margin(replies),
        gain=float(reward[desirable].mean()) if desirable.any() else None,
        prompts={label: len(np.unique(group[mask])) for label, mask in labels.items()},
        total_prompts=len(np.unique(group)),
        changed=bool(np.abs(reward).max() > ROUNDING),
        logp_per_token_change={label: moved(mask) for label, mask in labels.items()},
        histogram={"edges": edges.tolist(), **counts},
    )


def beyond_length(replies: Rewarded) -> Estimate | None:
    """Return the reward's AUROC with length taken out. None where no length has replies of both labels."""
    reward, weight = level(replies.reward, replies.length, replies.desirable)
    return stats.auroc(reward, replies.desirable, replies.group, weight, replies.stratum)


def _margin(replies: Rewarded) -> float | None:
    weight = weights(replies.length, replies.desirable)
    good, bad = weight * replies.desirable, weight * ~replies.desirable
    if not (good.sum() and bad.sum()):
        return None
    return float(good @ replies.reward / good.sum() - bad @ replies.reward / bad.sum())
