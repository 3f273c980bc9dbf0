"""Validating and saving every so many steps, and the best checkpoint."""

import json
import shutil
from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.ranks import assert_same, callbacks, run, run_arguments, write_rows

STOP_EARLY = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "min_delta": 1, "patience": 2}}


@pytest.fixture
def options(llama, tmp_path):
    """An epoch is three steps of two batches."""
    files = {"train": tiny.pairs(12), "val": tiny.pairs(3, 1)}
    data = {f"data.{name}": write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    batches = {"data.batch_size": 2, "trainer.accumulate_grad_batches": 2}
    return {"model.policy": llama, "model.loss": "dpo", "report.max_rows": None} | data | batches


def validated(result):
    """The optimizer steps that were done at each validation. Lightning logs a step under the number before it."""
    return [step + 1 for step, name in result.logged if name == "val/loss"]


def saved(result):
    return sorted(path.stem for path in result.folder.glob("checkpoints/*"))


@pytest.mark.parametrize(
    "batches", [{}, {"trainer.accumulate_grad_batches": 1, "data.global_batch_size": 4}], ids=["given", "worked out"]
)
def test_the_settings_count_optimizer_steps_across_epochs(tmp_path, options, batches):
    settings = {"val_every": 4, "save_every": 2, "keep_last": 3, "trainer.max_epochs": 3}
    result = run(tmp_path, options | batches | settings)
    assert validated(result) == [4, 8, 9]
    assert saved(result) == ["latest-step=6", "latest-step=8", "latest-step=9"]


def test_the_last_step_of_an_epoch_or_a_run_is_saved_once(tmp_path, options):
    steps, save = [], L.Trainer.save_checkpoint

    def note(trainer, *args, **kwargs):
        steps.append(trainer.global_step)
        save(trainer, *args, **kwargs)

    with patch.object(L.Trainer, "save_checkpoint", note):
        run(tmp_path, options | {"save_every": 1, "trainer.max_epochs": 2, "trainer.max_steps": 5})
    assert steps == [1, 2, 3, 4, 5]


def test_a_run_that_ends_in_mid_epoch_validates_its_last_weights_once(tmp_path, options):
    result = run(tmp_path, options | {"trainer.max_steps": 4})
    folder, last = result.folder, result.series("val/loss")[-1]
    assert validated(result) == [3, 4]
    scored = run(tmp_path, options | {"ckpt_path": folder / "checkpoints/latest-step=4.ckpt"}, "validate")
    assert scored.series("val/loss") == pytest.approx([last])


@pytest.mark.parametrize("schedule", [{}, {"val_every": 2, "save_every": 1}], ids=["by epoch", "by step"])
def test_a_run_that_is_cut_short_or_stopped_goes_on_to_the_unbroken_one(tmp_path, options, schedule):
    options |= schedule | {"trainer.max_epochs": 9, "trainer.callbacks": [STOP_EARLY], "ckpt_path": "last"}
    options |= {"model.lr_scheduler": None, "model.learning_rate": None, "model.warmup": 2}
    unbroken = run(tmp_path / "unbroken", options)
    assert validated(unbroken) == ([2, 4, 6] if schedule else [3, 6, 9])
    for steps in (1, 4, 5):
        assert validated(run(tmp_path / "cut", options | {"trainer.max_steps": steps}))[-1] == steps
    stop = callbacks("TerminateInValidation", step=6, ranks=[0])["trainer.callbacks"]
    assert run(tmp_path / "cut", options | {"trainer.callbacks": [STOP_EARLY, *stop]}).code == 143
    resumed = run(tmp_path / "cut", options)
    assert_same(resumed, unbroken, tolerance=0)


class Spoil(L.Callback):
    """From step 3 on the model climbs its loss, so the best weights are those of step 2."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        for parameter in module.parameters():
            if parameter.grad is not None and trainer.global_step >= 2:
                parameter.grad.neg_()


@pytest.fixture
def peaked(options):
    spoil = {"class_path": f"{__name__}.Spoil"}
    rows = [json.loads(line) for line in options["data.train"].read_text().splitlines()]
    val = write_rows(
        options["data.train"].with_name("val.jsonl"), [row | {"prompt": f"So {row['prompt']}"} for row in rows]
    )
    return options | {"data.val": val, "val_every": 1, "trainer.callbacks": [spoil]}


def report_of(result):
    return json.loads((result.folder / "report.json").read_text())


def test_the_best_checkpoint_is_the_model_and_the_subject_of_the_report(tmp_path, peaked):
    short = run(tmp_path / "short", peaked | {"trainer.max_steps": 2})
    best = peaked | {"keep_best": "val/loss", "ckpt_path": "last"}
    result = run(tmp_path / "whole", best | {"trainer.max_steps": 4})
    assert "is at step 2 of 4" in result.printed and saved(result) == ["best-step=2", "latest-step=4"]
    torch.testing.assert_close(result.weights, short.weights, rtol=0, atol=0)
    assert report_of(result)["ranking"] == report_of(short)["ranking"]

    shutil.move(tmp_path / "whole", tmp_path / "moved")
    longer = run(tmp_path / "moved", best | {"trainer.max_steps": 5})
    assert "is at step 2 of 5" in longer.printed and saved(longer) == ["best-step=2", "latest-step=5"]
    torch.testing.assert_close(longer.weights, short.weights, rtol=0, atol=0)
    assert report_of(longer)["problems"] == []
    change = [report_of(r)["ranking"]["logp_per_token_change"]["desirable"]["value"] for r in (longer, short)]
    assert change[0] == pytest.approx(change[1], abs=1e-5)
    assert "keep_best: val/loss" in (longer.folder / "config.yaml").read_text()


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_monitored_checkpoint_that_beats_the_last_is_found(tmp_path, peaked, weights_only):
    arguments = {"monitor": "val/rewards/margins", "mode": "max", "save_top_k": 2, "save_weights_only": weights_only}
    peaked["trainer.callbacks"].append({"class_path": "ModelCheckpoint", "init_args": arguments})
    short = run(tmp_path / "short", peaked | {"trainer.max_steps": 2})
    run(tmp_path, peaked | {"trainer.max_steps": 4})
    found = ["export", "--ckpt_path", "best", "--trainer.default_root_dir", tmp_path, "--output", tmp_path / "out"]
    assert run_arguments(tmp_path, found).error is None
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), short.weights, rtol=0, atol=0)


def test_a_metric_that_the_validation_data_cannot_give_is_refused_before_training(tmp_path, options):
    data = {"model.loss": "kto", "data.val": write_rows(tmp_path / "good.jsonl", tiny.thumbs(3, 0, seed=1))}
    refused = run(tmp_path, options | data | {"keep_best": "val/rewards/auroc"})
    assert refused.error.endswith("It takes val/loss, val/logps/chosen.")
    assert not (tmp_path / "lightning_logs").exists()


@pytest.mark.parametrize("strategy", ["deepspeed_stage_3", "fsdp2"])
def test_sharded_ranks_export_the_best_checkpoint_and_recall_it_on_resume(tmp_path, options, two_ranks, strategy):
    """The validation labels are reversed, so each step makes the validation loss worse."""
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pairs(12)]
    options |= {"data.val": write_rows(tmp_path / "flipped.jsonl", flipped), "trainer.max_steps": 1}
    first = run(tmp_path / "first", options).weights
    options |= {"trainer.strategy": strategy, "data.batch_size": 1, "val_every": 1, "keep_best": "val/loss"}
    for steps in (2, 3):
        job = partial(run, tmp_path, options | {"trainer.max_steps": steps, "ckpt_path": "last"})
        result = two_ranks.run(job)[0]
        assert f"is at step 1 of {steps}" in result.printed and "Verdict" in result.printed, result
        torch.testing.assert_close(result.weights, first, rtol=0, atol=1e-5)
