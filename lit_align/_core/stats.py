"""Estimates with 95% intervals. Rows that share a prompt are not independent, so whole prompts are resampled."""

import operator
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NotRequired, TypedDict

import numpy as np

RESAMPLES = 1000
TAIL = 0.025
SLICES_TAIL = 0.01  # the chance that any unharmed slice seems harmed
MIN_PROMPTS = 5  # with fewer, resampling says nothing
FITTED = 4  # about how many prompts' worth of freedom a fit to length takes
KEPT = 400  # resampled values that a report keeps of the figure that decides


class Estimate(TypedDict):
    """A value and its 95% interval."""

    value: float
    interval: tuple[float, float] | None  # None when there are too few prompts
    resamples: NotRequired[list[float]]  # two estimates on the same prompts have drawn the same ones


def above(estimate: Estimate | None, bound: float) -> bool:
    """Whether the whole interval lies above `bound`."""
    return bool(estimate and estimate["interval"] and estimate["interval"][0] > bound)


def below(estimate: Estimate | None, bound: float) -> bool:
    """Whether the whole interval lies below `bound`."""
    return bool(estimate and estimate["interval"] and estimate["interval"][1] < bound)


def among(estimate: Estimate | None, count: int) -> Estimate | None:
    """Return the estimate with the wider interval that it needs as one of `count`, any of which can fail a run."""
    return estimate and stretched(estimate, NormalDist().inv_cdf(SLICES_TAIL / count) / NormalDist().inv_cdf(TAIL))


def stretched(estimate: Estimate, factor: float, within: tuple[float, float] = (-np.inf, np.inf)) -> Estimate:
    """Return the estimate with an interval that is so many times as wide."""
    if not estimate["interval"]:
        return estimate
    low, high = np.clip(estimate["value"] + factor * np.subtract(estimate["interval"], estimate["value"]), *within)
    return estimate | {"interval": (float(low), float(high))}


def spans(estimate: Estimate | None, value: float) -> bool:
    """Return whether a value lies inside the interval, so that the truth may be on either side of it."""
    return bool(estimate and estimate["interval"] and estimate["interval"][0] < value < estimate["interval"][1])


def leads(first: Estimate, second: Estimate) -> bool:
    """Whether `first` is the greater beyond chance. A prompt that is hard for both does not count against that."""
    gaps = list(map(operator.sub, first.get("resamples", ()), second.get("resamples", ())))
    return bool(gaps and np.quantile(gaps, TAIL) > 0)


def without_resamples(value: Any) -> Any:
    """A copy of nested mappings in which each estimate is only its value and interval."""
    if isinstance(value, list):
        return [without_resamples(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {key: without_resamples(item) for key, item in value.items() if key != "resamples"}


def show(estimate: Estimate, spec: str = ".2f") -> str:
    interval = estimate["interval"]
    if interval and interval[0] == interval[1]:
        return f"{estimate['value']:{spec}} (the same for every prompt)"
    spread = f"{interval[0]:{spec}} to {interval[1]:{spec}}" if interval else "too few prompts for an interval"
    return f"{estimate['value']:{spec}} ({spread})"


def mean(values: np.ndarray, group: np.ndarray | None = None, per: np.ndarray | None = None) -> Estimate:
    """The mean of `values`, or their sum over the sum of `per`. Without `group`, each row has its own prompt."""
    group = np.arange(len(values)) if group is None else group
    counts = np.ones(len(values)) if per is None else per
    return resample(lambda weights: (weights @ values) / (weights @ counts), group, len(np.unique(group)))


def win_rate(first: np.ndarray, second: np.ndarray, group: np.ndarray | None = None) -> Estimate:
    """How often `first` is the greater. A tie counts half."""
    wins = (first > second) + 0.5 * (first == second)
    return widen(mean(wins, group), len(wins if group is None else np.unique(group)))


def auroc(
    scores: np.ndarray,
    desirable: np.ndarray,
    group: np.ndarray,
    weight: np.ndarray | None = None,
    stratum: np.ndarray | None = None,
) -> Estimate | None:
    """How often a desirable row outscores an undesirable one. A tie counts half. None without both labels.

    A row counts by its `weight`, and as a whole row towards the prompts that are needed from a half up. Weights are
    taken to be fitted to these very rows, which resampling does not see, so the interval of a few is stretched.
    """
    weights = np.ones(len(scores)) if weight is None else weight
    if stratum is not None:  # one with a single label has nothing to compare
        weights = weights * np.isin(stratum, np.intersect1d(stratum[desirable], stratum[~desirable]))
    member = np.unique(group, return_inverse=True)[1]
    prompts = min(
        round(np.bincount(member, 2 * weights * label).clip(max=1).sum()) for label in (desirable, ~desirable)
    )
    if not prompts:
        return None
    statistic = weighted_auroc(scores, desirable, stratum)
    estimate = resample(lambda drawn: statistic(drawn * weights), group, prompts)
    if weight is not None:
        estimate = stretched(estimate, 1 + FITTED / prompts, within=(0, 1))
    return widen(estimate, prompts)


def resample(statistic: Callable[[np.ndarray], float], group: np.ndarray, prompts: int, error: float = 0) -> Estimate:
    """Return a percentile bootstrap. `statistic` is given how many times each row was drawn.

    `error` is the standard deviation of a further error, which does not come from these rows.
    """
    value = float(statistic(np.ones(len(group))))
    if prompts < MIN_PROMPTS:
        return {"value": value, "interval": None}
    distinct, member = np.unique(group, return_inverse=True)
    size, rng = len(distinct), np.random.default_rng(0)
    draws = [statistic(np.bincount(rng.integers(size, size=size), minlength=size)[member]) for _ in range(RESAMPLES)]
    draws = list(draws + error * rng.standard_normal(RESAMPLES))
    low, high = np.nanquantile(draws, [TAIL, 1 - TAIL])
    kept = np.nan_to_num(draws[:KEPT], nan=value).round(5).tolist()
    return {"value": value, "interval": (float(low), float(high)), "resamples": kept}


def widen(share: Estimate, prompts: int) -> Estimate:
    """A perfect score resamples to an interval of no width. Claim no more than the exact bound for n wins in n."""
    if share["interval"] is None:
        return share
    low, high = share["interval"]
    limit = TAIL ** (1 / prompts)
    return share | {"interval": (min(low, limit), max(high, 1 - limit))}


def plain_auroc(scores: np.ndarray, desirable: np.ndarray) -> float | None:
    """Return how often a desirable row outscores an undesirable one. A tie counts half. None without both labels.

    torchmetrics' own AUROC applies a sigmoid, which turns large scores into ties.
    """
    if desirable.all() or not desirable.any():
        return None
    return weighted_auroc(scores, desirable)(np.ones(len(scores)))


def weighted_auroc(
    scores: np.ndarray, desirable: np.ndarray, stratum: np.ndarray | None = None
) -> Callable[[np.ndarray], float]:
    """Return the AUROC as a function of each row's weight, so that resampling sorts only once.

    Rows are compared only within their `stratum`, and each stratum counts by its size. NaN without both labels.
    """
    stratum = np.zeros(len(scores), np.int64) if stratum is None else np.unique(stratum, return_inverse=True)[1]
    ranks = np.unique(scores, return_inverse=True)[1]
    levels, level = np.unique(stratum * len(scores) + ranks, return_inverse=True)
    stratum_of_level = levels // len(scores)

    def statistic(weights: np.ndarray) -> float:
        good = np.bincount(level, weights * desirable, len(levels))
        bad = np.bincount(level, weights * ~desirable, len(levels))
        goods, bads = np.bincount(stratum_of_level, good), np.bincount(stratum_of_level, bad)
        beaten = bad.cumsum() - bad / 2 - (bads.cumsum() - bads)[stratum_of_level]
        scale = 1 / np.maximum(goods + bads, 1e-300)
        comparisons = (goods * bads) @ scale
        wins = np.bincount(stratum_of_level, good * beaten) @ scale
        return float(np.clip(wins / comparisons, 0, 1)) if comparisons else np.nan

    return statistic
