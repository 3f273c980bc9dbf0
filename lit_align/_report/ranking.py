"""What the held-out labels show: does the implicit reward rank them, and how did their likelihood move?"""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from lit_align._core import stats
from lit_align._core.stats import Estimate
from lit_align._report.length import Levelled, level

ROUNDING = 1e-3  # a reward this small is arithmetic noise, which can follow length and so the labels
BINS = 24
OWN_FIT = 30  # replies that a stratum needs for its own fit to length


class Rewarded(NamedTuple):
    """The held-out replies, with one entry for each. A pair gives a desirable and an undesirable one."""

    reward: np.ndarray  # the log-prob after, less that before
    length: np.ndarray  # scored tokens
    desirable: np.ndarray
    group: np.ndarray  # the prompt
    paired: bool = False  # the nth desirable reply was chosen over the nth undesirable one
    characters: np.ndarray | None = None  # the length that a person sees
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
    """Return the reward's AUROC with length taken out. None where no length has replies of both labels.

    Labels can lean on tokens or on characters, so each is taken out in turn, and the less certain figure counts.
    """
    reward, weight = _levelled(replies, replies.length)
    first = stats.auroc(reward, replies.desirable, replies.group, weight, replies.stratum)
    if first is None or replies.characters is None:
        return first
    by_characters = _levelled(replies, replies.characters).weight
    second = stats.auroc(reward, replies.desirable, replies.group, by_characters, replies.stratum)
    if second is None:
        return None
    side = 1 if first["value"] >= 0.5 else -1
    return min(first, second, key=lambda figure: min(side * end for end in figure["interval"] or [-side * np.inf]))


def _strata(replies: Rewarded) -> list[np.ndarray]:
    if replies.stratum is None:
        return [np.ones(len(replies.reward), bool)]
    return [replies.stratum == stratum for stratum in np.unique(replies.stratum)]


def _levelled(replies: Rewarded, length: np.ndarray) -> Levelled:
    """Take length out within each stratum. Those that are too small for a fit of their own share one."""
    reward, weight = np.zeros(len(length)), np.zeros(len(length))
    large = [mask for mask in _strata(replies) if mask.sum() >= OWN_FIT]
    small = ~np.any([np.zeros(len(length), bool), *large], axis=0)
    for mask in [*large, small] if small.any() else large:
        reward[mask], weight[mask] = level(replies.reward[mask], length[mask], replies.desirable[mask])
    return Levelled(reward, weight)


def _margin(replies: Rewarded) -> float | None:
    weight = _levelled(replies, replies.length).weight
    margins, sizes = [], []
    for mask in _strata(replies):
        good, bad = weight * (mask & replies.desirable), weight * (mask & ~replies.desirable)
        if good.sum() and bad.sum():
            margins.append(good @ replies.reward / good.sum() - bad @ replies.reward / bad.sum())
            sizes.append(min(good.sum(), bad.sum()))
    return float(np.average(margins, weights=sizes)) if margins else None
