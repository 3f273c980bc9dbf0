"""What the held-out labels show: does the implicit reward rank them, and how did their likelihood move?"""

from typing import Any

import numpy as np

from lit_align._report import stats

ROUNDING = 1e-3  # a reward this small is arithmetic noise, which can follow length and so the labels
BINS = 24


def summarize(
    before: np.ndarray, after: np.ndarray, length: np.ndarray, desirable: np.ndarray, group: np.ndarray
) -> dict[str, Any]:
    """`before` and `after` are finite log-probs. They and `length` are [rows, 1], or [rows, 2] for pairs."""
    reward = after.astype(np.float64) - before
    paired = reward.shape[1] == 2
    good = np.tile([True, False], (len(reward), 1)) if paired else desirable[:, None]
    prompt = np.broadcast_to(group[:, None], reward.shape)

    def rank(scores: np.ndarray) -> stats.Estimate | None:
        if paired:
            return stats.win_rate(scores[:, 0], scores[:, 1], group)
        return stats.auroc(scores[:, 0], desirable, group)

    def moved(mask: np.ndarray) -> stats.Estimate | None:
        return stats.mean(reward[mask], prompt[mask], per=length[mask]) if mask.any() else None

    edges = np.histogram_bin_edges(reward, BINS)
    return {
        "metric": "pair accuracy" if paired else "AUROC",
        "reward": rank(reward),
        "length": rank(length),
        "changed": bool(np.abs(reward).max() > ROUNDING),
        "logp_per_token_change": {"desirable": moved(good), "undesirable": moved(~good)},
        "histogram": {
            "edges": edges.tolist(),
            "desirable": np.histogram(reward[good], edges)[0].tolist(),
            "undesirable": np.histogram(reward[~good], edges)[0].tolist(),
        },
    }
