"""What the held-out labels show: does the implicit reward rank them, and how did their likelihood move?"""

from typing import Any, NamedTuple, TypedDict

import numpy as np

from lit_align._core import stats
from lit_align._core.stats import Estimate

ROUNDING = 1e-3  # a reward this small is arithmetic noise, which can follow length and so the labels
BINS = 24
RIDGE = 1e-6  # keeps the fit finite where length decides the label
NEWTON_STEPS = 40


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
    _, weight = level(replies.reward, replies.length, replies.desirable)
    good, bad = weight * replies.desirable, weight * ~replies.desirable
    if not (good.sum() and bad.sum()):
        return None
    return float(good @ replies.reward / good.sum() - bad @ replies.reward / bad.sum())


def level(reward: np.ndarray, length: np.ndarray, desirable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rewards less their trend in length, and weights under which both labels have the same lengths.

    Any harm to a model lowers the log-probability of long replies most, and real labels lean on length, so a plain
    AUROC can rise when nothing was learned. Either correction guards against that if its curve fits. An overlap weight
    is the chance of the other label at a reply's length, so it is near 0 where there is nothing to compare with.
    """
    curves = _curves(length, desirable)
    weight = np.abs(desirable - _chance_of_desirable(curves, desirable))
    spread = np.sqrt(length)  # of a sum over tokens
    scale = np.sqrt(weight) / spread
    trend = curves @ np.linalg.lstsq(curves * scale[:, None], reward * scale, rcond=1e-9)[0]
    return np.round((reward - trend) / spread, 7), weight  # rounding errors may follow length too


def _curves(length: np.ndarray, desirable: np.ndarray) -> np.ndarray:
    """[replies, curves]: a broken line in length, finer with more replies, and a step where the labels turn most."""
    knots = np.unique(np.quantile(length, np.linspace(0, 1, np.clip(round(len(length) ** 0.5 / 2), 2, 40))))
    lines = [np.interp(length, knots, peak) for peak in np.eye(len(knots))]
    lengths, which = np.unique(length, return_inverse=True)
    surplus = np.bincount(which, desirable - desirable.mean()).cumsum()
    steps = [length <= lengths[turn] for turn in (surplus.argmin(), surplus.argmax())]
    return np.column_stack(lines + steps)


def _chance_of_desirable(curves: np.ndarray, desirable: np.ndarray) -> np.ndarray:
    """Logistic regression, by Newton's method. A step that does not lower the loss is halved."""

    def loss(slopes: np.ndarray) -> float:
        return np.logaddexp(0, np.where(desirable, -1, 1) * (curves @ slopes)).sum() + RIDGE * slopes @ slopes / 2

    slopes = np.zeros(curves.shape[1])
    for _ in range(NEWTON_STEPS):
        chance = (1 + np.tanh(curves @ slopes / 2)) / 2
        curvature = curves.T * (chance * (1 - chance)) @ curves + RIDGE * np.eye(len(slopes))
        step = np.linalg.solve(curvature, curves.T @ (desirable - chance) - RIDGE * slopes)
        while loss(slopes + step) > loss(slopes):
            step /= 2
        slopes += step
    return chance
