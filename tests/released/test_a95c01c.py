"""Runs that the release a95c01c stopped after step 4 of 8. `unbroken.safetensors` is where its unbroken run ended."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_align._checkpoint.reading import read_metadata
from tests.ranks import run_arguments
from tests.released.test_released import resume

STORED = Path(__file__).parent / "a95c01c"


@pytest.fixture
def folder(tmp_path):
    """A copy whose files all have one date, as the run's own files were written after its data."""
    return shutil.copytree(STORED, tmp_path / "copy", copy_function=shutil.copy)


@pytest.mark.parametrize("name", ["global_batch", "adaptive_kl", "mixture", "tower"])
def test_a_stored_run_ends_on_its_unbroken_weights(folder, name):
    run = resume(folder, name)
    assert "after step 4, from" in run.printed
    torch.testing.assert_close(run.weights, load_file(folder / name / "unbroken.safetensors"), rtol=0, atol=1e-5)


def test_a_run_whose_rows_were_corrected_goes_on_from_its_step(folder):
    with pytest.warns(UserWarning, match="goes on with the corrected rows"):
        run = resume(folder, "corrected")
    assert "after step 4, from" in run.printed
    (checkpoint,) = (run.folder / "checkpoints").iterdir()
    stored = read_metadata(checkpoint)
    assert stored["global_step"] == 8 and stored["lit_align"]["format_version"] == 3
    assert len(run.series("train/loss")) == 8


def test_a_change_by_the_user_is_not_taken_for_a_correction(folder, monkeypatch):
    monkeypatch.chdir(folder)
    flags = ["--ckpt_path", "last", "--trainer.default_root_dir", "corrected", "--trainer.max_steps", 8]
    run = run_arguments(folder / "corrected", ["fit", *flags, "--data.max_length", 500])
    assert re.search("training data has changed.*data.max_length was 1024", run.error)
