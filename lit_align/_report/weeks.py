"""Small harms add up. An export carries the sum of each fault's changes since the first model, and no row."""

from typing import Any, TypedDict

from lit_align._core.stats import Estimate
from lit_align._report.replies import FAULTS

_DEVIATIONS = 1.96  # on each side of a 95% interval


class Sum(TypedDict):
    """One fault's changes, each measured on its own run's prompts."""

    change: float
    variance: float
    runs: int


Sums = dict[str, Sum]  # by the keys of FAULTS


def added(earlier: Sums, replies: dict[str, Any] | None) -> Sums:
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


def estimate(total: Sum) -> Estimate:
    """Return a sum with its 95% interval."""
    margin = _DEVIATIONS * total["variance"] ** 0.5
    return {"value": total["change"], "interval": (total["change"] - margin, total["change"] + margin)}
