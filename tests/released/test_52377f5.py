"""Runs that the release 52377f5 stopped after step 4 of 10, and the weights and the log of its unbroken runs.

`finished` and `fsdp2` reached `max_steps`, and hold an export and a report. The others got a signal: `in_validation`
and `zero2` during a validation, `inside_a_step` during one between two micro-steps, and `before_epoch_end` and `zero3`
in an epoch's last step, before its validation.
"""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_align import AlignmentModule
from tests.models.helpers import export, weights
from tests.ranks import read_metrics, run_arguments
from tests.released.test_released import resume

STORED = Path(__file__).parent / "52377f5"
ALONE, ON_TWO_RANKS = ["finished", "in_validation", "before_epoch_end", "inside_a_step"], ["zero2", "zero3", "fsdp2"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy", copy_function=shutil.copy)


@pytest.mark.parametrize("name", ALONE + ON_TWO_RANKS)
def test_a_stored_run_ends_on_its_unbroken_weights_and_log(folder, name, two_ranks):
    job = partial(resume, folder, name, steps=10)
    run = job() if name in ALONE else two_ranks.run(job)[0]
    assert "after step 4, from" in run.printed, run.error
    torch.testing.assert_close(run.weights, load_file(folder / name / "unbroken.safetensors"), rtol=0, atol=1e-5)
    losses = {key: value for key, value in read_metrics(folder / name / "unbroken.csv").items() if "/loss" in key[1]}
    assert {key: value for key, value in run.logged.items() if "/loss" in key[1]} == pytest.approx(losses, abs=1e-5)


def test_a_stored_config_repeats_its_run(folder, monkeypatch):
    monkeypatch.chdir(folder)
    flags = ["--trainer.max_steps", 10, "--trainer.default_root_dir", "again", "--report.prompts", 0]
    run = run_arguments("again", ["fit", "--config", "finished/lightning_logs/version_0/config.yaml", *flags])
    torch.testing.assert_close(run.weights, load_file("finished/unbroken.safetensors"), rtol=0, atol=1e-5)


def test_a_stored_run_keeps_its_rate_schedule_and_order_under_todays_defaults(folder, monkeypatch):
    monkeypatch.chdir(folder)
    flags = ["--model.policy", "base", "--model.warmup", 2, "--data.train", "rows.jsonl", "--data.val", "val.jsonl"]
    flags += ["--data.batch_size", 4, "--trainer.max_steps", 10, "--trainer.default_root_dir", "finished"]
    run = run_arguments("finished", ["fit", *flags, "--ckpt_path", "last", "--report.prompts", 0])
    torch.testing.assert_close(run.weights, load_file("finished/unbroken.safetensors"), rtol=0, atol=1e-5)


def test_a_finished_run_keeps_its_model_and_tells_its_verdict(folder):
    before = folder / "finished/lightning_logs/version_0"
    model, verdict = weights(STORED / before.relative_to(folder) / "model"), (before / "report.json").read_text()
    run = resume(folder, "finished", steps=4)
    assert run.code == 0 and "Nothing to train" in run.printed and json.loads(verdict)["verdict"] in run.printed
    torch.testing.assert_close(run.weights, model, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["finished", "fsdp2"])
def test_a_stored_checkpoint_exports_the_stored_model_which_loads(folder, name, monkeypatch):
    monkeypatch.chdir(folder)
    (checkpoint,) = Path(name).rglob("*.ckpt")
    stored = checkpoint.parent.parent / "model"
    AlignmentModule(stored).save_pretrained("loaded")
    for copy in (export("exported", "--ckpt_path", checkpoint), "loaded"):
        torch.testing.assert_close(weights(copy), weights(stored), rtol=0, atol=0)
