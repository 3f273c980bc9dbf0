"""The area under the ROC curve. Not torchmetrics' own, whose sigmoid turns large scores into ties."""

from collections.abc import Callable

import numpy as np


def auroc(scores: np.ndarray, desirable: np.ndarray) -> float | None:
    """Return how often a desirable row outscores an undesirable one. A tie counts half. None without both labels."""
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
