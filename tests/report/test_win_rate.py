"""Length is taken out of a judge's win rate, and nothing else is."""

import numpy as np
import pytest

from lit_align._core import stats
from lit_align._report import win_rate


class Reply:
    def __init__(self, characters):
        self.ids, self.text = [0] * 16, "x" * characters


def corrected(scores, lengths):
    return win_rate.beyond_length(
        np.array(scores), [[Reply(n) for n in side] for side in lengths], np.arange(len(scores[0]))
    )


@pytest.mark.parametrize("flipped", [False, True])
def test_a_few_large_differences_do_not_drown_a_win_at_every_length(flipped):
    rng = np.random.default_rng(0)
    old, new = rng.integers(40, 80, 60), rng.integers(45, 85, 60)
    old[:15] = 20  # short, and very bad
    scores, lengths = [np.where(old == 20, -8, -0.01 * rng.uniform(1, 2, 60)), np.full(60, -0.001)], [old, new]
    order = slice(None, None, -1 if flipped else 1)
    assert corrected(scores[order], lengths[order])["value"] == (0 if flipped else 1)


@pytest.mark.parametrize("longer_by", [5, 15, 40])
def test_a_noisy_liking_for_length_is_seldom_a_win(longer_by):
    rng, wins = np.random.default_rng(0), 0
    for _ in range(20):
        lengths = rng.integers(40, 80, (2, 48)) + [[0], [longer_by]]
        wins += stats.above(corrected(lengths + rng.normal(0, 10, (2, 48)), lengths), 0.5)
    assert wins <= 2


def test_a_tie_stays_a_tie_though_the_length_changed():
    rng = np.random.default_rng(0)
    old = rng.integers(60, 90, 100)
    new = old - np.where(np.arange(100) < 15, 50, rng.integers(1, 9, 100))
    assert corrected([np.ones(100), np.arange(100) >= 15], [old, new])["value"] <= 0.5 + 0.15 / 2
