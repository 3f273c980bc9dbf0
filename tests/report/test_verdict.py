import numpy as np
import pytest

from lit_align._report.advice import advise
from lit_align._report.evidence import nothing
from lit_align._report.verdict import decide
from tests.report.evidence import EMPTY, ENDLESS, FINE, LABELS, LOOP, NOISE, SIGN, VARIED, make

pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.mark.parametrize(
    ("case", "verdict", "shown", "first_reason"),
    [
        ({}, "better", "ranking", "above chance"),
        ({"reward": NOISE}, "no evidence", "nothing", "within reach of chance"),
        ({"reward": -SIGN}, "worse", "harm", "below chance"),
        ({"reward": SIGN * 1e-5}, "no evidence", "nothing", "has not changed"),
        ({"reward": SIGN - 30}, "worse", "harm", "far less likely: -2.90"),
        ({"reward": SIGN - 5}, "better", "ranking", "above chance"),
        ({"reward": SIGN * 0.02}, "no evidence", "nothing", "right direction, but is too small: 0.04 nats"),
        ({"reward": -SIGN * 0.02}, "no evidence", "nothing", "below chance"),
        ({"before": VARIED}, "worse", "harm", "same reply to different prompts: 0% before, 100% after"),
        ({"before": VARIED, "after": VARIED}, "better", "ranking", "above chance"),
        ({"judge": [0] * 8}, "better", "ranking", "scores the old and the new reply alike"),
        ({"after": LOOP}, "worse", "harm", "repeats itself"),
        ({"before": LOOP, "after": LOOP}, "better", "ranking", "above chance"),
        ({"after": EMPTY}, "worse", "harm", "empty replies: 0% before, 100% after"),
        ({"after": ENDLESS}, "worse", "harm", "fails to stop"),
        ({"after": ENDLESS, "desirable_tokens": 200}, "better", "ranking", "above chance"),
        ({"reward": NOISE, "judge": [1] * 8}, "better", "replies", "prefers the new"),
        ({"judge": [1, -1] * 4}, "better", "ranking", "within reach of chance"),
        ({"judge": [-1] * 8}, "worse", "harm", "prefers the old"),
        ({"judge": [1] * 8, "after": LOOP}, "worse", "harm", "repeats itself"),
        ({"length": np.where(LABELS, 5, 50)}, "no evidence", "nothing", "cannot be told from length"),
        ({"reward": -SIGN, "length": np.where(LABELS, 5, 50)}, "no evidence", "nothing", "cannot be told from length"),
        ({"labels": np.arange(40) > 0}, "no evidence", "nothing", "undesirable: only 1 of the 40 prompts has one"),
        ({"labels": np.arange(40) < 0}, "no evidence", "nothing", "all have one label"),
        ({"sft": True, "reward": 2 - SIGN}, "better", "likelihood", "became more likely: +0.10"),
        ({"sft": True, "reward": NOISE + 2, "labels": np.arange(40) >= 0}, "better", "likelihood", "more likely"),
        ({"sft": True, "reward": SIGN - 2}, "worse", "harm", "became less likely: -0.10"),
        ({"sft": True, "reward": NOISE}, "no evidence", "nothing", "no more likely"),
        ({"sft": True, "after": LOOP}, "worse", "harm", "repeats itself"),
    ],
)
def test_rule(case, verdict, shown, first_reason):
    decision = decide(make(**case))
    assert (decision["verdict"], decision["shown"]) == (verdict, shown)
    assert first_reason in decision["reasons"][0]


def test_no_held_out_data_is_no_evidence():
    decision = decide(nothing())
    assert decision["verdict"] == "no evidence"
    assert "no held-out data" in decision["reasons"][0]


HEALTHY = {"train/kl": [0, 0, 1, 2], "train/loss": [0.5, 0.4, 0.3, 0.2]}


@pytest.mark.parametrize(
    ("case", "curves", "expected"),
    [
        ({}, HEALTHY, None),
        ({}, {"train/kl": [0, 0]}, None),
        ({}, {"train/kl": [0, 1, 0, 0]}, "KL stayed at 0"),
        ({}, {"train/loss": [0.5, 0.2, 0.1, 0.01]}, "saturated"),
        ({}, {"val/loss": [0.5, 0.3, 0.4]}, "lowest earlier: 0.3, against 0.4"),
        ({}, {"val/loss": [0.5, 0.3, 0.31]}, None),
        ({"reward": SIGN - 5}, HEALTHY, "both became less likely"),
        ({"length": 10 + SIGN}, HEALTHY, "picking the longer"),
        ({"length": 10 - SIGN}, HEALTHY, "picking the shorter"),
        ({"reward": 0 * SIGN}, HEALTHY, "has hardly moved"),
        ({"after": LOOP}, HEALTHY, "--model.learning_rate 0.0002"),
        ({"reward": -SIGN}, HEALTHY, "labels most likely run the wrong way"),
        ({"reward": NOISE}, HEALTHY, "Train longer, or hold out more"),
        ({"after": ENDLESS, "desirable_tokens": 200}, HEALTHY, "Raise report.max_new_tokens"),
    ],
)
def test_each_pattern_gets_its_advice_and_no_other(case, curves, expected):
    evidence = make(**case)
    points = {name: np.array([*enumerate(y)]) for name, y in curves.items()}
    advice = advise(decide(evidence), evidence, points, {"model": {"learning_rate": 1e-3}})
    assert sum(expected in line for line in advice) == 1 if expected else advice == []
    assert len(advice) <= 1 + (decide(evidence)["verdict"] != "better")


@pytest.mark.parametrize(("chance", "verdict"), [(0.3, "worse"), (1e-6, "better")])
def test_a_reply_that_many_prompts_get_is_a_collapse_only_if_it_is_likely(chance, verdict):
    evidence = make(before=VARIED, after=[FINE] * 6 + VARIED[:2])
    evidence["replies"]["same_chance"] = chance
    assert decide(evidence)["verdict"] == verdict
