"""How often a judge prefers the new reply, with and without what length explains."""

from collections.abc import Sequence

import numpy as np

from lit_align._generation.sampling import Reply
from lit_align._report import stats
from lit_align._report.stats import Estimate

_ROUNDING = 1e-6  # of the scores' range


def beyond_length(scores: np.ndarray, replies: Sequence[Sequence[Reply]]) -> Estimate:
    """Return the new replies' win rate as if each were as long as the old one. Both arguments hold old, then new.

    The judge's liking for length is the slope of its scores on the measure of length that explains them best.
    """
    counts = [[(len(reply.ids), len(reply.text), len(reply.text.split())) for reply in side] for side in replies]
    measures = list(np.moveaxis(np.array(counts, float), 2, 0))
    gain = scores[1] - scores[0]
    if any(_only_follows(scores.ravel(), length.ravel()) for length in measures):
        return stats.win_rate(0 * gain, 0 * gain)
    longer = [length[1] - length[0] for length in (*measures, *np.log1p(measures))]
    everyone = np.ones(len(gain))
    best = min(longer, key=lambda each: np.var(gain - _slope(gain, each, everyone) * each))

    def statistic(weights: np.ndarray) -> float:
        rest = gain - _slope(gain, best, weights) * best
        wins = np.where(abs(rest) <= _ROUNDING * np.ptp(scores), 0.5, rest > 0)
        return weights @ wins / weights.sum()

    corrected = stats.widen(stats.resample(statistic, np.arange(len(gain)), len(gain)), len(gain))
    return _despite_length(scores, _slope(gain, best, everyone) * best, corrected) or corrected


def _despite_length(scores: np.ndarray, help_of_length: np.ndarray, corrected: Estimate) -> Estimate | None:
    """Return the win rate where length does not help the winning side, if that shows what the correction hides.

    A classifier's scores crowd near their limit. A few large differences then set the slope, which drowns all others.
    """
    plain = stats.win_rate(scores[1], scores[0])
    for is_clear, unhelped in ((stats.above, help_of_length <= 0), (stats.below, help_of_length >= 0)):
        if is_clear(plain, 0.5) and not is_clear(corrected, 0.5) and unhelped.any():
            direct = stats.win_rate(scores[1, unhelped], scores[0, unhelped])
            return direct if is_clear(direct, 0.5) else None
    return None


def _slope(gain: np.ndarray, longer: np.ndarray, weights: np.ndarray) -> float:
    centred = longer - np.average(longer, weights=weights)
    spread = weights @ centred**2
    return weights @ (centred * gain) / spread if spread > 1e-12 else 0.0


def _only_follows(scores: np.ndarray, length: np.ndarray) -> bool:
    """Return whether the length alone decides each score, and always in one direction."""
    order = np.argsort(length, kind="stable")
    steps, same_length = np.diff(scores[order]), np.diff(length[order]) == 0
    return not steps[same_length].any() and bool((steps >= 0).all() or (steps <= 0).all())
