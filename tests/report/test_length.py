"""The ranking with length taken out, on rewards whose dependence on length and label is known."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from lit_align._core import stats
from lit_align._report import ranking
from lit_align._report.ranking import level

pytestmark = pytest.mark.usefixtures("few_resamples")


def replies(seed, *, size=120, lean=-2, slope=-0.3, power=1.0, gain=0.0):
    """The odds of a desirable label go as length to the power `lean`. `gain` is in standard deviations of the noise."""
    rng = np.random.default_rng(seed)
    length = np.exp(rng.normal(3.5, 0.7, size)).astype(int) + 1
    desirable = rng.random(size) < 1 / (1 + (length / 33) ** -lean)
    reward = slope * length**power + 0.5 * length**0.5 * (rng.normal(size=size) + gain * desirable)
    return ranking.Rewarded(reward, length, desirable, np.arange(size))


@pytest.mark.parametrize("seed", range(5))
def test_the_weights_give_both_labels_the_same_lengths(seed):
    made = replies(seed)
    weight, good = level(*made[:3])[1], made.desirable
    assert np.average(made.length[good], weights=weight[good]) == pytest.approx(
        np.average(made.length[~good], weights=weight[~good]), rel=1e-3
    )


def test_the_weighted_auroc_equals_scikit_learn():
    made = replies(0, gain=1)
    reward, weight = level(*made[:3])
    expected = roc_auc_score(made.desirable, reward, sample_weight=weight)
    assert ranking.beyond_length(made)["value"] == pytest.approx(expected)


@pytest.mark.parametrize(("lean", "slope", "power"), [(-2, -0.3, 1), (2, -0.3, 1), (-2, 0.66, 1), (-2, -3, 0.6)])
def test_a_reward_that_follows_only_length_fools_the_plain_auroc_and_not_ours(lean, slope, power):
    cases = [replies(seed, lean=lean, slope=slope, power=power) for seed in range(50)]
    assert np.mean([abs(roc_auc_score(made.desirable, made.reward) - 0.5) for made in cases]) > 0.2
    figures = [ranking.beyond_length(made) for made in cases]
    assert sum(stats.above(figure, 0.5) or stats.below(figure, 0.5) for figure in figures) <= 5  # 2.5 expected


@pytest.mark.parametrize("lean", [-2, 0, 2])
def test_a_preference_under_a_trend_in_length_gets_the_auroc_that_it_has_alone(lean):
    figure = ranking.beyond_length(replies(0, size=2000, lean=lean, gain=1))
    assert figure["value"] == pytest.approx(norm.cdf(1 / 2**0.5), abs=0.03)


@pytest.mark.parametrize("band", [(0, 33), (33, 9999), (20, 50)])
def test_labels_that_length_decides_give_no_interval_even_to_a_reward_that_knows_them(band):
    made = replies(0, size=400)
    desirable = (band[0] < made.length) & (made.length <= band[1])
    assert ranking.beyond_length(made._replace(reward=desirable * 5.0, desirable=desirable)) is None


def test_two_models_on_the_same_prompts_are_told_apart_though_their_intervals_overlap():
    weak, strong = (ranking.beyond_length(replies(0, gain=gain)) for gain in (0.5, 0.8))
    assert strong["interval"][0] < weak["interval"][1]
    assert (stats.leads(strong, weak), stats.leads(weak, strong), stats.leads(weak, weak)) == (True, False, False)
