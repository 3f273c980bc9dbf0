"""What earlier releases stored must still open. These files are never made again: add a folder for a new format."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.ranks import run_arguments


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def test_a_stored_run_resumes_with_its_own_config(stored, tmp_path, monkeypatch):
    """The run stopped after step 1 of 3. `unbroken.safetensors` is where that release's unbroken run ended."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    resumed = run_arguments(".", ["fit", "--ckpt_path", "last", "--trainer.max_steps", 3])
    assert "after step 1, from" in resumed.printed
    torch.testing.assert_close(resumed.weights, load_file("unbroken.safetensors"), rtol=0, atol=1e-5)
