"""Whole jobs on two simulated devices, from `fit` to the report."""

import json
from functools import partial

import pytest

from tests import tiny
from tests.ranks import run, write_rows


@pytest.fixture
def job(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", tiny.thumbs(8, 8))
    held_out = write_rows(tmp_path / "held_out.jsonl", tiny.thumbs(2, 2, seed=1))
    data = {"data.train": rows, "data.val": held_out, "data.global_batch_size": 4}
    return data | {"model.policy": llama, "trainer.accelerator": "cuda", "trainer.max_steps": 2}


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"])
def test_a_job_ends_in_its_report(two_ranks, job, strategy, tmp_path):
    job |= {"trainer.strategy": strategy, "report.prompts": 2, "report.max_new_tokens": 4}
    first, second = two_ranks.run(partial(run, tmp_path, job), 300)
    assert (first.error, second.error) == (None, None)
    assert "variable-length attention" in first.printed
    assert first.series("train/loss")[0] == pytest.approx(0.5, abs=0.01)
    assert all(weight.numel() and weight.isfinite().all() for weight in first.weights.values())
    report = json.loads((first.folder / "report.json").read_text())
    assert report["problems"] == [] and report["samples"]
