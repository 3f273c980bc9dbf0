"""What earlier releases stored must still open. These files are never made again: add a folder for a new format."""

import contextlib
import re
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
from safetensors.torch import load_file

from tests.ranks import run_arguments

FORMAT_1 = Path(__file__).parent / "format_1"
# Each stopped after step 4 of 8, in its second epoch, so it has scored every row and will meet each again.
# `dpo` and `lora` still hold the `model/` that they exported then.
ALONE, ON_TWO_RANKS = ["dpo", "bco", "lora", "cached"], ["zero2", "fsdp2"]


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
def test_a_stored_run_resumes_with_its_own_config(stored, tmp_path, monkeypatch):
    """The run stopped after step 1 of 3. `unbroken.safetensors` is where that release's unbroken run ended."""
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    resumed = run_arguments(".", ["fit", "--ckpt_path", "last", "--trainer.max_steps", 3])
    assert "after step 1, from" in resumed.printed
    torch.testing.assert_close(resumed.weights, load_file("unbroken.safetensors"), rtol=0, atol=1e-5)


class CountReferencePasses(L.Callback):
    """Prints how often a frozen embedding met chat turns without gradient, from set-up to the end of training.

    Under LoRA the policy's embedding is frozen too, so that run has a paired loss and no validation.
    """

    def setup(self, trainer, module, stage):
        self.passes = 0
        turn = "<|im_start|>assistant"

        def count(layer, inputs):
            if isinstance(layer, torch.nn.Embedding) and not (layer.weight.requires_grad or torch.is_grad_enabled()):
                self.passes += turn in module.tokenizer.decode(inputs[0].flatten())

        self.hook = torch.nn.modules.module.register_module_forward_pre_hook(count)

    def on_train_end(self, trainer, module):
        self.hook.remove()
        print(f"reference passes: {self.passes}")

    def on_exception(self, *_):
        self.hook.remove()

    def teardown(self, trainer, module, stage):  # a finished run never trains
        self.hook.remove()


def resume(folder, name, steps=8, changes=()):
    flags = ["--ckpt_path", "last", "--trainer.default_root_dir", name, "--trainer.max_steps", steps]
    flags += ["--trainer.callbacks+", f"{__name__}.CountReferencePasses"]
    with contextlib.chdir(folder), patch("datasets.config.HF_DATASETS_CACHE", folder / "empty_cache"):
        return run_arguments(folder / name, ["fit", *flags, *changes])


@pytest.fixture
def resumed(tmp_path, two_ranks):
    """Resumes a copy, with `changes` made to our part of its checkpoint.

    Returns the largest distance from the unbroken run's weights, and the reference's passes on all ranks.
    """

    def resumed(name, **changes):
        folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
        if changes:
            (checkpoint,) = (folder / name).rglob("*.ckpt")
            (file,) = [*checkpoint.glob("meta.pt"), *checkpoint.rglob("*model_states.pt")] or [checkpoint]
            state = torch.load(file, weights_only=False)
            state["lit_align"] |= changes
            torch.save(state, file)
        job = partial(resume, folder, name)
        ranks = two_ranks.run(job) if name in ON_TWO_RANKS else [job()]
        weights, unbroken = ranks[0].weights, load_file(folder / name / "unbroken.safetensors")
        assert "after step 4, from" in ranks[0].printed and weights.keys() == unbroken.keys()
        distance = torch.stack([(weights[key] - unbroken[key]).abs().max() for key in unbroken]).max().item()
        return distance, sum(int(re.search(r"reference passes: (\d+)", rank.printed)[1]) for rank in ranks)

    return resumed


@pytest.mark.parametrize("name", ALONE + ON_TWO_RANKS)
def test_a_stored_run_ends_on_its_unbroken_weights_without_scoring_the_reference_again(resumed, name):
    distance, passes = resumed(name)
    assert distance < 1e-5 and passes == 0


@pytest.mark.parametrize("name", ALONE + ON_TWO_RANKS)
def test_without_its_scores_the_reference_is_seen_to_run(resumed, name):
    distance, passes = resumed(name, scores={})
    assert distance < 1e-5 and passes > 0


@pytest.mark.parametrize("name", ["bco", "cached", *ON_TWO_RANKS])
def test_without_its_running_mean_or_kl_estimate_a_run_ends_elsewhere(resumed, name):
    distance, _ = resumed(name, baseline=[0.0, 0.0])
    assert distance > 1e-4


def test_a_cached_run_takes_an_anchor_whatever_the_cache_holds(tmp_path, monkeypatch):
    """Its checkpoints hold a sum for each reply, and their own hold-out. The anchor needs each token's score."""
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    monkeypatch.setattr("lit_align._data.tokens.hold_out.FEWEST_PROMPTS", 1)  # so that today's share is another
    today = ["--data.val_fraction", "null", "--report.prompts", 0]
    anchored = [*today, "--model.anchor", 0.5]
    assert resume(folder, "cached", 5, today).error is None
    with contextlib.chdir(folder), patch("datasets.config.HF_DATASETS_CACHE", folder / "empty_cache"):
        flags = ["--config", "cached/lightning_logs/version_0/config.yaml", "--trainer.default_root_dir", "new"]
        assert run_arguments("new", ["fit", *flags, "--trainer.max_steps", 1, *anchored]).error is None
    ends = []
    for name in ("cache of another hold-out", "cache of this one"):
        shutil.copytree(folder / "cached", folder / name)
        run = resume(folder, name, 7, anchored)
        assert run.error is None and run.series("train/anchor")[-1] > 0
        ends.append(run.weights)
    torch.testing.assert_close(*ends, rtol=0, atol=1e-6)
