"""The command line, as a user meets it."""

import json
import math
import os
import re
from functools import partial
from pathlib import Path

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_align.losses import PairedLoss
from tests import tiny, vision
from tests.ranks import ROOT, Process, Run, launch, run, run_arguments, write_rows


class Margin(PairedLoss):
    def forward(self, chosen, rejected):
        return (7 - self.beta * (chosen.log_ratio - rejected.log_ratio)).relu()


@pytest.fixture
def options(llama, tmp_path):
    return {"model.policy": llama, "data.train": write_rows(tmp_path / "pairs.jsonl", tiny.pairs(20))}


def test_a_run_leaves_its_folder_and_a_quiet_terminal(tmp_path, llama):
    command = ["fit", "--model.policy", llama, "--data.train", "demo", "--trainer.max_steps", 2]
    process = Process(["-m", "lit_align", *command, "--trainer.default_root_dir", tmp_path, "--report.prompts", 2])
    assert process.wait() == 0, process.output
    assert process.output.startswith("trainer.precision is not set and there is no GPU with bf16, so it is 32-true.")
    for line in ("desirable", "effective batch 8", "32,096 parameters", "frozen copy", "packed", "Verdict"):
        assert line in process.output
    assert re.search(r"^Epoch 0, step 2 of 2: train/loss 0\.\d+", process.output, re.MULTILINE)
    assert "Validation after step 2: val/loss" in process.output
    assert not re.search(b"[\x1b\r]", os.pread(process.log.fileno(), 1 << 20, 0))
    assert "warning" not in process.output.lower(), process.output
    folder = Run(tmp_path, "").folder
    assert {"config.yaml", "metrics.csv", "checkpoints", "model", "report.html", "report.json"} <= {
        p.name for p in folder.iterdir()
    }
    model, tokenizer = (auto.from_pretrained(folder / "model") for auto in (AutoModelForCausalLM, AutoTokenizer))
    assert model.generate(**tokenizer("hi", return_tensors="pt"), max_new_tokens=3, min_new_tokens=3).shape == (1, 5)


def test_a_mistake_is_one_message_even_on_several_ranks(tmp_path, llama):
    command = ["fit", "--model.policy", llama, "--data.train", tmp_path / "gone.jsonl", "--trainer.devices", 2]
    process = Process(["-m", "lit_align", *command])
    assert process.wait() == 1
    assert process.output.strip().startswith("error: ") and len(process.output.strip().splitlines()) == 1


@pytest.mark.parametrize(
    ("change", "command", "message"),
    [
        ({"data.train": None}, "fit", "Give data.train"),
        ({"data.train": "gone.jsonl"}, "fit", "gone.jsonl"),
        ({"data.columns": {"prompt": "question"}}, "fit", "question"),
        ({"data.batch_size": 0}, "fit", "at least 1"),
        ({"model.policy": "nobody/nothing"}, "fit", "Cannot load the model 'nobody/nothing'"),
        ({"model.policy": "./nowhere"}, "fit", "no such folder"),
        ({"model.policy": None}, "fit", "model.policy"),
        ({"model.polcy": "x"}, "fit", "polcy"),
        ({"model.loss.beta": -1}, "fit", "beta must be"),
        ({"model.optimizer.lr": 0.3}, "fit", "model.learning_rate"),
        ({"model.lora": {"target_modules": ["nothing"]}}, "fit", "model.lora"),
        ({"trainer.strategy": "zero9"}, "fit", "zero9"),
        ({"trainer.limit_train_batches": 3, "trainer.accumulate_grad_batches": 2}, "fit", "a multiple of 2"),
        ({"ckpt_path": "gone.ckpt"}, "fit", "no checkpoint at gone.ckpt"),
        ({"ckpt_path": __file__}, "fit", "Cannot read the checkpoint"),
        ({"ckpt_path": "last", "output": "out"}, "export", "no checkpoint"),
        ({}, "test", "Give data.test"),
        ({}, "compare", "--model.reference"),
    ],
)
def test_mistakes_name_their_cause(tmp_path, options, change, command, message):
    assert message in run(tmp_path, options | change, command).error


def test_the_saved_config_repeats_the_run_in_a_new_folder(tmp_path, options):
    first = run(tmp_path, options | {"model.loss": "DPO", "model.loss.beta": 0.2, "ckpt_path": "last"})
    folder, logged = first.folder, first.logged
    assert logged[0, "train/loss"] == pytest.approx(math.log(2))
    second = run_arguments(tmp_path, ["fit", "--config", folder / "config.yaml"])
    assert second.folder != folder and second.logged == logged


def test_two_runs_without_a_logger_keep_apart(tmp_path, options):
    names = [run(tmp_path, options | {"trainer.logger": False, "trainer.max_steps": 1}).folder.name for _ in range(2)]
    assert names == ["version_0", "version_1"]
    assert len(list(tmp_path.glob("*/*/model"))) == 2 and not list(tmp_path.glob("*/*/metrics.csv"))


def test_a_users_own_loss_by_class_path(tmp_path, options):
    loss = {"class_path": f"{__name__}.Margin", "init_args": {"beta": 0.5}}
    assert run(tmp_path, options | {"model.loss": loss}).series("train/loss")[0] == pytest.approx(7)


def test_loggers_early_stopping_and_monitored_checkpoints(tmp_path, options):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = {"class_path": "TensorBoardLogger", "init_args": {"save_dir": str(tmp_path), "name": "board"}}
    stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "min_delta": 1, "patience": 2}}
    best = {
        "class_path": "ModelCheckpoint",
        "init_args": {"monitor": "val/rewards/margins", "mode": "max", "filename": "best"},
    }
    result = run(
        tmp_path, options | {"trainer.logger": board, "trainer.callbacks": [stop, best], "trainer.max_epochs": 9}
    )
    assert len(result.series("val/loss")) == 3 and (result.folder / "checkpoints/best.ckpt").exists()
    events = EventAccumulator(str(tmp_path / "board/version_0")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(result.series("train/loss"))


def test_a_checkpoint_is_enough_for_the_other_commands(tmp_path, options):
    trained = run(tmp_path, options | {"model.loss": "DPO", "data.test": options["data.train"]})
    folder, expected = trained.folder, trained.series("val/loss")
    (checkpoint,) = folder.glob("checkpoints/*")
    assert run_arguments(tmp_path, ["validate", "--ckpt_path", checkpoint]).series("val/loss") == pytest.approx(
        expected
    )
    tested = run_arguments(tmp_path, ["test", "--ckpt_path", "last", "--trainer.default_root_dir", tmp_path]).logged
    predicted = run_arguments(tmp_path, ["predict", "--ckpt_path", checkpoint]).folder / "predictions.jsonl"
    rows = [json.loads(line) for line in predicted.read_text().splitlines()]
    assert [row["line"] for row in rows] == list(range(1, 21))
    assert sum(row["chosen_reward"] for row in rows) / 20 == pytest.approx(tested[0, "test/rewards/chosen"], abs=1e-5)
    assert rows[0]["chosen_reward"] == pytest.approx(
        0.1 * (rows[0]["chosen_logp"] - rows[0]["chosen_ref_logp"]), abs=1e-5
    )

    assert "already exists" in run_arguments(tmp_path, ["export", "--ckpt_path", checkpoint, "--output", folder]).error
    both = {"model.reference": options["model.policy"], "model.policy": folder / "model", "output": tmp_path / "report"}
    assert run(tmp_path, options | both, "compare").error is None
    assert json.loads((tmp_path / "report/report.json").read_text())["verdict"] == "no evidence"


def test_a_reference_with_other_tokens_is_refused(tmp_path, options):
    file = Path(tiny.save(tmp_path / "other"), "tokenizer.json")
    tokenizer = json.loads(file.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    file.write_text(json.dumps(tokenizer))
    assert "numbers its tokens differently" in run(tmp_path, options | {"model.reference": file.parent}).error


def test_an_adapter_exports_from_a_moved_base_but_not_from_another(tmp_path, options):
    base = Path(tiny.save(tmp_path / "base"))
    (checkpoint,) = run(tmp_path, options | {"model.policy": base, "model.lora": {"r": 2}}).folder.glob("checkpoints/*")
    command = ["export", "--ckpt_path", checkpoint, "--output", tmp_path / "out", "--model.policy"]
    assert "not the one" in run_arguments(tmp_path, [*command, tiny.save(tmp_path / "other", seed=1)]).error
    assert run_arguments(tmp_path, [*command, base.rename(tmp_path / "moved")]).error is None


def test_inspect_loads_no_weights(tmp_path, options):
    policy = Path(tiny.save(tmp_path / "policy"))
    (policy / "model.safetensors").unlink()
    command = ["inspect", "--config", ROOT / "configs/dpo.yaml", "--model.policy", policy, "--json"]
    result = run_arguments(
        tmp_path, [*command, "--data.train", options["data.train"], "--dump", tmp_path / "dump.jsonl"]
    )
    assert json.loads(result.printed) and len((tmp_path / "dump.jsonl").read_text().splitlines()) == 15


def test_every_config_runs(tmp_path, llama):
    small = ["--model.policy", llama, "--trainer.max_steps=1", "--report.prompts=0", "--report.max_rows=2"]
    configs = sorted((ROOT / "configs").glob("*.yaml"))
    with_images = ["--model.policy", vision.save(tmp_path / "smolvlm"), "--model.loss.sft_weight=0"]
    jobs = {
        path: partial(run_arguments, root, ["fit", "--config", path, *small, *own, "--trainer.default_root_dir", root])
        for path in configs
        for root in [tmp_path / path.stem]
        for own in [with_images if "images" in path.name else []]
    }
    for path, (result,) in launch(jobs, 1).items():
        assert result.error is None, path
        paired = yaml.safe_load(path.read_text())["model"]["loss"]["class_path"].endswith("DPO")
        assert result.series("train/loss") == pytest.approx([math.log(2) if paired else 0.5], abs=1e-4)
        assert ("offloaded" in result.printed) == ("offload" in path.name)
        assert ("ZeRO stage" in result.printed) == ("zero" in path.name)
