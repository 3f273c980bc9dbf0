import numpy as np
import pytest

from lit_align._report.evidence import note_missing, nothing
from lit_align._report.verdict import advise, decide
from tests.report.evidence import EMPTY, ENDLESS, FINE, LABELS, LOOP, NOISE, SIGN, VARIED, make

pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.mark.parametrize(
    ("case", "verdict", "shown", "reason"),
    [
        ({}, "better", "forecast", "we expect 6 more replies in 100 to be liked (3 to 9)"),
        ({"reward": NOISE}, "better", "forecast", "favours neither label"),
        ({"change": 0.02}, "no evidence", "nothing", "2 more replies in 100 to be liked (-1 to 5)"),
        ({"change": None}, "no evidence", "nothing", "nothing in a reply predicts its thumb"),
        ({"change": -0.06}, "worse", "harm", "6 fewer replies in 100 to be liked (3 to 9)"),
        ({"reward": -SIGN}, "worse", "harm", "favours the disliked replies"),
        ({"reward": -SIGN * 0.02}, "better", "forecast", "favours the disliked replies"),
        ({"reward": -SIGN, "length": np.where(LABELS, 5, 50)}, "better", "forecast", "cannot be ranked"),
        ({"reward": SIGN - 30}, "worse", "harm", "far less likely: -2.90"),
        ({"before": VARIED}, "worse", "harm", "same reply to different prompts: 0% before, 100% after"),
        ({"before": VARIED, "liked": FINE}, "better", "forecast", ""),
        ({"after": LOOP}, "worse", "harm", "repeats itself"),
        ({"before": LOOP, "after": LOOP}, "better", "forecast", ""),
        ({"after": EMPTY}, "worse", "harm", "empty replies: 0% before, 100% after"),
        ({"after": [EMPTY] + [FINE] * 7}, "no evidence", "nothing", "0% before, 12% after. That may be harm"),
        ({"after": ENDLESS}, "worse", "harm", "fails to stop"),
        ({"after": ENDLESS, "liked": ENDLESS}, "better", "forecast", ""),
        ({"change": None, "judge": [1] * 8}, "better", "replies", "win rate with the judge is 1.00"),
        ({"judge": [0] * 8}, "no evidence", "nothing", "scores the old and the new reply alike"),
        ({"judge": [1, -1] * 4}, "no evidence", "nothing", "win rate with the judge is 0.50"),
        ({"judge": [-1] * 8}, "worse", "harm", "prefers the old"),
        ({"judge": [1] * 8, "change": -0.06}, "worse", "harm", "6 fewer"),
        ({"judge": [1] * 8, "after": LOOP}, "worse", "harm", "repeats itself"),
        ({"sft": True, "reward": 2 - SIGN}, "better", "likelihood", "became more likely: +0.10"),
        ({"sft": True, "reward": SIGN - 2}, "worse", "harm", "became less likely: -0.10"),
        ({"sft": True, "reward": NOISE}, "no evidence", "nothing", "no more likely"),
        ({"sft": True, "after": LOOP}, "worse", "harm", "repeats itself"),
    ],
)
def test_rule(case, verdict, shown, reason):
    decision = decide(make(**case), {})
    assert (decision["verdict"], decision["shown"]) == (verdict, shown)
    assert reason in " ".join(decision["reasons"])


@pytest.mark.parametrize("evidence", [nothing(), make() | {"replies": None}, make(sft=True) | {"replies": None}])
def test_without_replies_there_is_no_gain(evidence):
    assert decide(evidence, {})["summary"].startswith("No replies were looked at")


def around(value, margin):
    return {"value": value, "interval": (value - margin, value + margin)}


def test_a_check_that_did_not_run_rules_out_better():
    evidence = make()
    note_missing(evidence, "The judge failed.", "retry")
    assert decide(evidence, {})["verdict"] == "no evidence"


@pytest.mark.parametrize("drawn", ["win_rate", "plain_win_rate"])
def test_a_judge_must_prefer_the_new_replies_with_length_and_without(drawn):
    evidence = make(judge=[1] * 8)
    evidence["judge"][drawn] = around(0.55, 0.1)
    assert decide(evidence, {})["verdict"] == "no evidence"


@pytest.mark.parametrize(
    ("change", "verdict"), [(-0.021, "worse"), (-0.019, "no evidence"), (0.019, "no evidence"), (0.021, "better")]
)
def test_a_certain_forecast_counts_from_two_points(change, verdict):
    evidence = make()
    evidence["forecast"]["change"] = around(change, 0.001)
    assert decide(evidence, {})["verdict"] == verdict


@pytest.mark.parametrize(("margin", "verdict"), [(0.05, "worse"), (0.09, "better")])
def test_a_slice_fails_the_run_only_beyond_a_wider_interval(margin, verdict):
    evidence = make()
    evidence["forecast"]["slices"] = {"chat": around(0.1, 0.05), "code": around(-0.1, margin)}
    assert decide(evidence, {})["verdict"] == verdict


@pytest.mark.parametrize(("after", "harms"), [([LOOP] + [FINE] * 7, ["weeks"]), (FINE, [])])
def test_earlier_harm_counts_against_a_run_that_adds_to_it(after, harms):
    evidence = make(after=after)
    evidence["replies"]["repetition"]["after"] = 0.3
    decision = decide(evidence, {"repetition": {"change": 0.2, "variance": 1e-4, "runs": 4}})
    assert (decision["harms"], decision["weeks"]["repetition"]["runs"]) == (harms, 5)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"after": LOOP}, "--model.learning_rate 0.0002"),
        ({"change": 0, "reward": 0 * SIGN}, "--model.learning_rate 0.003"),
        ({"change": 0}, "`rounds`"),
        ({"change": None}, "Collect more"),
        ({"reward": -SIGN}, "labels most likely run the wrong way"),
    ],
)
def test_the_advice_is_one_next_step(case, expected):
    evidence = make(**case)
    [advice] = advise(decide(evidence, {}), evidence, {"model": {"learning_rate": 1e-3}})
    assert expected in advice
