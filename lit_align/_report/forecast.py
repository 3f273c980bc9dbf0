"""The expected change in the share of replies that users like, from a rater's view of both models' replies."""

from typing import NamedTuple, TypedDict

import numpy as np

from lit_align._core import stats
from lit_align._core.stats import Estimate
from lit_align._report.replies import Measure


class Forecast(TypedDict):
    """What the thumbs say about the models' own replies."""

    change: Estimate | None  # None where the rater has no skill
    skill: Estimate | None  # its correlation with unseen thumbs, beyond the prompt. None where the labels are too few
    strange: Measure
    thumbs: int  # labelled replies that the rater was given
    slices: dict[str, Estimate]  # the change in each


class Rated(NamedTuple):
    """One model's replies, as the rater sees them."""

    chance: np.ndarray  # of a thumb up
    error: np.ndarray  # as `Rater.rate` gives it
    sound: np.ndarray  # not strange, and with the tool call that it needs. Any other reply counts as a thumb down


def change(old: Rated, new: Rated, group: np.ndarray, which: np.ndarray) -> Estimate:
    """Return the change among some replies. Its interval covers the prompts, the sampling and the rater's own error."""

    def factors(drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what each old and each new reply counts for."""
        before, after = (drawn * side.sound[which] / drawn.sum() for side in (old, new))
        # Some sound replies always seem strange, so a model that merely takes fewer risks must gain nothing by it.
        return before, after * min(1, before.sum() / max(after.sum(), 1e-9))

    def statistic(drawn: np.ndarray) -> float:
        before, after = factors(drawn)
        return after @ new.chance[which] - before @ old.chance[which]

    before, after = factors(np.ones(which.sum()))
    error = float(np.linalg.norm(after @ new.error[which] - before @ old.error[which]))
    return stats.resample(statistic, group[which], len(np.unique(group[which])), error)
