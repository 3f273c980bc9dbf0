"""Proves an export: loads its folder as a server would, and measures how much of the validated gain it keeps."""

from typing import Any

import numpy as np

from lit_align._core import stats
from lit_align._report.contender import Contender, LogpsBySide

ROWS = 64  # the same rows are scored twice, so few give a narrow interval
LEAST_KEPT = 0.9  # a share whose whole interval lies below this is a problem


def prove(
    before: Contender, trained: LogpsBySide | None, served: tuple[Contender, Contender], max_rows: int | None
) -> dict[str, Any]:
    """Return the gain on some held-out rows: as validated, as the folder gives it, and the share that is kept.

    `before` is the starting model in the run's precision, and `trained` are the policy's log-probs in the validation of
    the exported step, if there was one. `served` are that model and the folder, both in the folder's dtype.
    """
    split, supervised = before.split, before.spec.supervised
    assert split is not None
    rows = split.in_turns(np.arange(len(split)))[: min(ROWS, max_rows or ROWS)]
    group = split.group[rows]
    served_before, served_after = (_logps(contender, rows) for contender in served)
    gain = _gains(served_before, served_after, split.desirable[rows], supervised)
    proof: dict[str, Any] = {"rows": len(rows), "finite": False, "gain": None, "validated_gain": None, "kept": None}
    if not np.isfinite(gain).all():
        return proof
    proof |= {"finite": True, "gain": stats.mean(gain, group)}
    if trained is None:
        return proof
    start = served_before if served[0] is before else _logps(before, rows)
    end = {side: logp[rows] for side, logp in trained.items()}
    validated = _gains(start, end, split.desirable[rows], supervised)
    if np.isfinite(validated).all():
        proof["validated_gain"] = stats.mean(validated, group)
    if stats.above(proof["validated_gain"], 0):  # a share of no gain means nothing
        proof["kept"] = stats.mean(gain, group, per=validated)
    return proof


def _logps(contender: Contender, rows: np.ndarray) -> LogpsBySide:
    try:
        return contender.held_out_logps(rows)
    finally:
        contender.unload()


def _gains(before: LogpsBySide, after: LogpsBySide, desirable: np.ndarray, supervised: bool) -> np.ndarray:
    """Return one value for each row, whose mean is the gain in margin. After SFT it is the gain in log-probability."""
    reward = {side: after[side].astype(np.float64) - before[side] for side in after}
    if "rejected" in reward:
        return reward["reply"] - reward["rejected"]
    if supervised:
        return reward["reply"]
    share_of_label = np.where(desirable, desirable.mean(), 1 - desirable.mean())
    return np.where(desirable, 1, -1) * reward["reply"] / share_of_label


def summary(proof: dict[str, Any] | None) -> str | None:
    """Return the sentence for the terminal and the page, if there is a share to give."""
    if not (proof and proof["kept"]):
        return None
    return (
        f"Loaded in {proof['dtype']}, as a server loads it, the export keeps {stats.show(proof['kept'], '.0%')} of the "
        f"validated gain: {proof['gain']['value']:.3g} of {proof['validated_gain']['value']:.3g} nats, on "
        f"{proof['rows']} held-out rows."
    )


def problems(proof: dict[str, Any]) -> list[str]:
    """Return what is wrong with the folder, if it is not the model that was judged."""
    if not proof["finite"]:
        return [f"Loaded in {proof['dtype']}, the export gives scores that are not finite."]
    if stats.below(proof["kept"], LEAST_KEPT):
        return [f"The export keeps only {proof['kept']['value']:.0%} of the validated gain once a server loads it."]
    return []
