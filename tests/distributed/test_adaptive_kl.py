"""Adaptive KL trains as the full estimate does while that is clamped, on any layout, and resumes exactly."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lit_align._objective.kl_watch import KLWatch
from tests import tiny
from tests.ranks import assert_same, callbacks, run, write_rows

ONLY_KTO = ("model.loss.kl_estimate", "model.loss.kl_from")


@pytest.fixture(scope="module")
def options(llama, tmp_path_factory):
    """The policy starts far below its reference on mismatched replies."""
    folder = tmp_path_factory.mktemp("kl")
    return {
        "model.policy": tiny.save(folder / "policy", initializer_range=0.3),
        "model.reference": llama,
        "model.anchor": 0,
        "model.loss.beta": 0.02,
        "model.loss.kl_estimate": "adaptive",
        "model.loss.kl_from": "previous_step",
        "data.train": write_rows(folder / "rows.jsonl", tiny.thumbs(24, 24)),
        "data.val_fraction": 0,
    }


@pytest.fixture(scope="module")
def alone(options, tmp_path_factory):
    return run(tmp_path_factory.mktemp("alone"), options)


@pytest.mark.parametrize("kl_from", ["batch", "previous_step"])
def test_it_gives_the_full_estimates_update_while_that_is_clamped(options, tmp_path, kl_from):
    options = options | {"model.loss.kl_from": kl_from}
    adaptive, full = (run(tmp_path / way, options | {"model.loss.kl_estimate": way}) for way in ("adaptive", "full"))
    assert full.series("train/kl") == [0] * 6 and not full.series("train/kl_share")
    assert adaptive.series("train/kl_share") == [1] + [0.25] * 5
    assert max(adaptive.series("train/kl_raw")) < 0 and adaptive.series("train/kl") == [0] * 6
    torch.testing.assert_close(adaptive.weights, full.weights, rtol=0, atol=1e-6)


def test_it_scores_every_partner_while_the_estimate_is_positive(options, tmp_path):
    options = options | {"model.policy": options["model.reference"], "model.reference": options["model.policy"]}
    adaptive, full = (run(tmp_path / way, options | {"model.loss.kl_estimate": way}) for way in ("adaptive", "full"))
    assert adaptive.series("train/kl_share") == [1] * 6 and min(full.series("train/kl")) > 0
    torch.testing.assert_close(adaptive.weights, full.weights, rtol=0, atol=0)


def test_under_an_anchor_a_few_partners_give_a_positive_estimate_too(options, tmp_path):
    options = options | {"model.policy": options["model.reference"], "model.reference": options["model.policy"]}
    options |= {"model.anchor": 1e-9, "model.learning_rate": 0, "model.loss.undesirable_weight": 0}
    few, full = (run(tmp_path / way, options | {"model.loss.kl_estimate": way}) for way in ("adaptive", "full"))
    without = run(tmp_path / "without", options | {"model.loss": "APOZeroUnpaired"} | dict.fromkeys(ONLY_KTO))
    assert few.series("train/kl_share") == [1] + [0.25] * 5
    few_loss, full_loss, no_kl_loss = (sum(each.series("train/loss")[1:]) for each in (few, full, without))
    assert abs(few_loss - full_loss) < abs(no_kl_loss - full_loss) / 2


@given(st.floats(-50, -2), st.integers(2, 64))
def test_it_wakes_when_the_estimate_nears_zero(level, rows):
    watch = KLWatch()
    for sample, resting in [([level] * 8, True)] * 5 + [([1.0, 2.0], None)] * 5:
        watch.update(len(sample), *KLWatch.moments(torch.tensor(sample)).tolist(), rows)
        assert resting in (None, watch.resting)
    assert not watch.resting


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_3", "fsdp2"])
def test_it_is_the_same_on_any_layout(options, alone, two_ranks, tmp_path, strategy):
    layout = {"trainer.strategy": strategy, "data.batch_size": 2, "trainer.accumulate_grad_batches": 2}
    assert_same(two_ranks.run(partial(run, tmp_path, options | layout))[0], alone)


def test_it_resumes_exactly(options, alone, tmp_path):
    assert run(tmp_path, options | callbacks("Terminate", step=2, ranks=[0])).code == 143
    assert_same(run(tmp_path, options | {"ckpt_path": "last"}), alone, tolerance=0)
