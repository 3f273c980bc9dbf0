"""Take length out of a ranking.

Any harm to a model lowers the log-probability of long replies most, and real labels lean on length, so a plain AUROC
can rise when nothing was learned. Two corrections guard against that, and either is enough if its curve fits: the
replies are weighted until both labels have the same lengths, and the reward's trend in length is subtracted.
"""

from typing import NamedTuple

import numpy as np

RIDGE = 1e-6  # keeps the fit finite where length decides the label
NEWTON_STEPS = 40


class Levelled(NamedTuple):
    """Replies that can be ranked as if all were equally long."""

    reward: np.ndarray  # less its trend in length
    weight: np.ndarray  # the chance of the other label at this length: near 0 where there is nothing to compare with


def level(reward: np.ndarray, length: np.ndarray, desirable: np.ndarray) -> Levelled:
    curves, weight = _curves(length, desirable), weights(length, desirable)
    spread = np.sqrt(length)  # of a sum over tokens
    scale = np.sqrt(weight) / spread
    trend = curves @ np.linalg.lstsq(curves * scale[:, None], reward * scale, rcond=1e-9)[0]
    return Levelled(np.round((reward - trend) / spread, 7), weight)  # rounding errors may follow length too


def weights(length: np.ndarray, desirable: np.ndarray) -> np.ndarray:
    """Overlap weights: they give every curve in `_curves` the same mean under both labels."""
    return np.abs(desirable - _chance_of_desirable(_curves(length, desirable), desirable))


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
