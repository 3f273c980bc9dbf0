"""The first release loaded Qwen3.5 in its text-only class, and let Gemma 3's tower into LoRA and the optimizer.

It stopped each run in `towers` after step 2 of 4. `stopped.safetensors` is what it exported then, and
`unbroken.safetensors` is where its unbroken run ended.
"""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_align import AlignmentModule
from tests.models.helpers import export, weights
from tests.released.test_released import resume

STORED = Path(__file__).parent / "towers"
RUNS = sorted(path.parent.name for path in STORED.glob("*/unbroken.safetensors"))


def text_weights(tensors):
    """Return the language model's weights, under names that are the same in both of a model's classes."""
    wrappers = {"base_model", "model", "language_model"}
    return {
        ".".join(part for part in name.split(".") if part not in wrappers): weight
        for name, weight in tensors.items()
        if not any(tower in name for tower in ("vision_tower", "multi_modal_projector", "visual"))
    }


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_with_a_tower_ends_on_its_unbroken_weights(name, tmp_path, two_ranks):
    folder = shutil.copytree(STORED, tmp_path / "copy", copy_function=shutil.copy)
    job = partial(resume, folder, name, steps=4)
    run = job() if name.endswith("one") else two_ranks.run(job)[0]
    assert run.error is None, run.error
    assert "after step 2, from" in run.printed
    unbroken = load_file(folder / name / "unbroken.safetensors")
    torch.testing.assert_close(text_weights(run.weights), text_weights(unbroken), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_with_a_tower_exports_the_weights_that_it_stopped_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    (checkpoint,) = Path(name).rglob("*.ckpt")
    folders = [export("exported", "--ckpt_path", checkpoint)]
    if checkpoint.is_file():
        AlignmentModule.load_from_checkpoint(checkpoint).save_pretrained("loaded")
        folders.append("loaded")
    stopped = text_weights(load_file(Path(name, "stopped.safetensors")))
    for folder in folders:
        torch.testing.assert_close(text_weights(weights(folder)), stopped, rtol=0, atol=0)
