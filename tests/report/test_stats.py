import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from lit_align._core import stats
from lit_align._core.stats import weighted_auroc
from lit_align._report import ranking


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans(), st.integers(0, 3)), min_size=2, max_size=40))
def test_auroc_equals_scikit_learn_with_ties(rows):
    scores, labels, group = map(np.array, zip(*rows, strict=True))
    assume(labels.any() and not labels.all())
    assert stats.auroc(scores, labels, group)["value"] == pytest.approx(roc_auc_score(labels, scores))


def test_auroc_interval_equals_scikit_learn_on_the_same_resampled_prompts(monkeypatch):
    monkeypatch.setattr(stats, "RESAMPLES", 100)
    data = np.random.default_rng(1)
    group, labels = np.arange(90) % 30, data.random(90) < 0.6
    scores = np.round(data.normal(labels, 1))
    rng, draws = np.random.default_rng(0), []
    for _ in range(100):
        rows = np.concatenate([np.flatnonzero(group == prompt) for prompt in rng.integers(30, size=30)])
        draws.append(roc_auc_score(labels[rows], scores[rows]))
    assert stats.auroc(scores, labels, group)["interval"] == pytest.approx(np.quantile(draws, [0.025, 0.975]))


def test_rounding_does_not_take_a_perfect_ranking_past_1():
    statistic = weighted_auroc(np.arange(44), np.arange(44) >= 22)
    values = [statistic(weights) for weights in np.random.default_rng(0).random((100, 44))]
    assert 1 - 1e-12 < min(values) <= max(values) <= 1


def test_one_label_has_no_auroc():
    assert stats.auroc(np.arange(9), np.ones(9, bool), np.arange(9)) is None


def test_copies_of_a_prompt_do_not_narrow_the_interval():
    values = np.random.default_rng(0).normal(size=200)
    once = stats.mean(values)["interval"]
    assert stats.mean(values.repeat(6), np.arange(200).repeat(6))["interval"] == pytest.approx(once)
    assert once[1] - once[0] == pytest.approx(2 * 1.96 * values.std() / 200**0.5, rel=0.1)


@pytest.mark.parametrize("prompts", [5, 6, 40])
def test_a_perfect_score_gets_the_exact_binomial_interval(prompts):
    interval = stats.win_rate(np.ones(prompts), np.zeros(prompts))["interval"]
    assert interval == pytest.approx(tuple(binomtest(prompts, prompts).proportion_ci()))


def test_too_few_prompts_show_nothing():
    estimate = stats.win_rate(np.ones(40), np.zeros(40), np.arange(40) % 4)
    assert estimate == {"value": 1.0, "interval": None}
    assert not stats.above(estimate, 0.5)


def test_noise_is_rarely_above_chance(monkeypatch):
    monkeypatch.setattr(stats, "RESAMPLES", 200)
    rng, group = np.random.default_rng(0), np.arange(120) // 4
    # Both the score and the label follow the prompt, which fools an interval that resamples rows.
    trials = [stats.auroc(rng.normal(size=30)[group], (rng.random(30) < 0.5)[group], group) for _ in range(200)]
    assert sum(stats.above(trial, 0.5) for trial in trials) <= 10


def test_summary_of_pairs_by_hand():
    reward, length = np.array([2.0, 1, -3, 6, -4, 1, 0, 0]), np.array([2, 2, 2, 6, 1, 1, 1, 7])
    summary = ranking.summarize(ranking.Rewarded(reward, length, np.arange(8) < 4, np.arange(8) % 4, paired=True))
    assert (summary["metric"], summary["reward"]["value"], summary["length"]["value"]) == ("pair accuracy", 0.625, 0.75)
    assert [change["value"] for change in summary["logp_per_token_change"].values()] == [6 / 12, -3 / 10]
    assert sum(summary["histogram"]["desirable"]) == sum(summary["histogram"]["undesirable"]) == 4
