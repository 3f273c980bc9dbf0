"""The first release loaded Qwen3.5 in its text-only class, and let Gemma 3's tower into LoRA and the optimizer.

It stopped each run in `towers` after step 2 of 4. `unbroken.safetensors` is where its unbroken run ended.
"""

import contextlib
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.ranks import run_arguments

STORED = Path(__file__).parent / "towers"


def resume(folder, name):
    flags = ["--ckpt_path", "last", "--trainer.default_root_dir", name, "--trainer.max_steps", 4]
    with contextlib.chdir(folder):
        return run_arguments(folder / name, ["fit", *flags, "--report.require", "none"])


def text_weights(weights):
    """Return the language model's weights, under names that are the same in both of a model's classes."""
    wrappers = {"base_model", "model", "language_model"}
    return {
        ".".join(part for part in name.split(".") if part not in wrappers): weight
        for name, weight in weights.items()
        if not any(tower in name for tower in ("vision_tower", "multi_modal_projector", "visual"))
    }


@pytest.mark.parametrize("name", sorted(path.parent.name for path in STORED.glob("*/unbroken.safetensors")))
def test_a_stored_run_with_a_tower_ends_on_its_unbroken_weights(name, tmp_path, two_ranks):
    folder = shutil.copytree(STORED, tmp_path / "copy", copy_function=shutil.copy)
    job = partial(resume, folder, name)
    run = job() if name.endswith("one") else two_ranks.run(job)[0]
    assert run.error is None, run.error
    assert "after step 2, from" in run.printed
    unbroken = load_file(folder / name / "unbroken.safetensors")
    torch.testing.assert_close(text_weights(run.weights), text_weights(unbroken), rtol=0, atol=1e-5)
