"""The area under the ROC curve. Not torchmetrics' own, whose sigmoid turns large scores into ties."""

from collections.abc import Callable

import numpy as np


def auroc(scores: np.ndarray, desirable: np.ndarray) -> float | None:
    """How often a desirable row outscores an undesirable one. A tie counts half. None without both labels."""
    return None if desirable.all() or not desirable.any() else weighted_auroc(scores, desirable)(np.ones(len(scores)))


def weighted_auroc(scores: np.ndarray, desirable: np.ndarray) -> Callable[[np.ndarray], float]:
    """The same as a function of each row's weight, so that resampling sorts only once. NaN without both labels."""
    levels, level = np.unique(scores, return_inverse=True)

    def statistic(weights: np.ndarray) -> float:
        good = np.bincount(level, weights * desirable, len(levels))
        bad = np.bincount(level, weights * ~desirable, len(levels))
        comparisons = good.sum() * bad.sum()
        wins = min(good @ (bad.cumsum() - bad / 2), comparisons)  # rounding can take it past all of them
        return float(wins / comparisons) if comparisons else np.nan

    return statistic
