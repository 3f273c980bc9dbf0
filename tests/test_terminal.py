"""What the command line says: help, mistakes, and what a log file gets."""

import inspect
import io
import re
import shlex

import pytest
import torch
from tqdm import tqdm

from lit_align import AlignmentModule, PreferenceDataModule, losses
from lit_align._cli import help, process, terminal, trl_names
from lit_align._cli.flags import COMMANDS
from lit_align._cli.mistakes import missing_package
from lit_align._cli.parser import parse
from tests import tiny
from tests.ranks import Process, arguments, run_arguments, write_rows

# What follows a good `fit` command, or a config's text, and the remedy that the message must name.
MISTAKES = {
    "--model.polcy gpt2": "Did you mean model.policy?",
    "--learning_rate 1e-5": "Did you mean model.learning_rate?",
    "--model.lr 1e-5": "model.learning_rate",
    "--model gpt2": "--model.policy",
    "--model.loss dop": "Did you mean DPO?",
    "--model.loss sigmoid": "That loss is DPO",
    "--model.loss dpo --model.loss.betta 0.1": "Did you mean beta?",
    "--model.learning_rate fast": "It takes a number",
    "--model.lr_scheduler cosin": "Did you mean cosine?",
    "--model.quantize 4": "4bit or 8bit",
    "--model.gradient_checkpointing": "--model.gradient_checkpointing true",
    "--per_device_train_batch_size 4": "data.batch_size",
    "--load_best_model_at_end true": "keep_best",
    "--trainer.strategy zero2": "Did you mean deepspeed_stage_2?",
    "--trainer.logger wandb": "Did you mean WandbLogger?",
    "--trainer.logger WandbLogger": "pip install wandb",
    "--trainer.callbacks EarlyStopping --trainer.callbacks.monitor val_loss": "Did you mean val/loss?",
    "--trainer.val_check_interval 100": "--val_every 100",
    "--keep_best eval_loss": "Did you mean val/loss?",
    "--ckpt_path best": "--keep_best val/loss",
    "dpo.yaml": "--config FILE",
    "model: {loss: {class_path: DPO, beta: 0.1}}": "under init_args",
    "trainer: {num_train_epochs: 2}": "trainer.max_epochs",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_likely_mistake_gets_three_lines_that_name_the_remedy(tmp_path, llama, monkeypatch, mistake):
    monkeypatch.setattr("lightning.pytorch.loggers.wandb._WANDB_AVAILABLE", Absent())
    (config := tmp_path / "config.yaml").write_text(mistake)
    good = arguments(tmp_path, {"model.policy": llama, "data.train": write_rows(tmp_path / "a.jsonl", tiny.pairs(20))})
    error = run_arguments(tmp_path, good + (["--config", config] if ": " in mistake else shlex.split(mistake))).error
    assert MISTAKES[mistake] in error and len(error.splitlines()) <= 3 and len(error) < 360, error


class Absent:
    """What Lightning knows of wandb where it is not installed."""

    def __bool__(self):
        return False

    def __str__(self):
        return "Requirement 'wandb>=0.12.10' not met."


def test_a_wrong_command_gets_the_nearest(tmp_path):
    assert "Did you mean fit?" in run_arguments(tmp_path, ["fti"]).error


def test_a_module_that_we_do_not_know_gets_no_install_command():
    assert missing_package("No module named 'my_losses'") is None
    assert missing_package("No module named 'bitsandbytes'").endswith("pip install bitsandbytes")


def test_loss_names_take_any_case_wherever_they_stand(tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "model: {loss: {class_path: weighted_sum, init_args: {losses: [{class_path: simpo}, APO_ZERO]}}}"
    )
    model = parse("fit", ["--config", str(config), "--model.policy", "sft", "--model.optimizer", "adamw"]).model
    paths = [loss.class_path for loss in (model.loss, *model.loss.init_args.losses)]
    assert paths == [f"lit_align.losses.{name}" for name in ("WeightedSum", "SimPO", "APOZero")]
    assert (model.policy, model.optimizer) == ("sft", "adamw")


def test_help_is_short_and_whole_and_names_only_real_settings():
    text, real = help.asked_for(["fit", "--help"]), parse("fit", ["--model.policy", "x"])
    keys = re.findall(r"^  --([\w.]+) +\S", text, re.MULTILINE)
    assert len(text.splitlines()) <= 200 and keys[0] == "model.policy"
    assert list(dict.fromkeys(key.partition(".")[0] for key in keys))[:2] == ["model", "data"]
    for section, cls in (("model", AlignmentModule), ("data", PreferenceDataModule)):
        assert {f"{section}.{name}" for name in inspect.signature(cls).parameters} - set(keys) <= {"data.spec"}
    assert set(losses.__all__) - set(re.findall(r"\w+", text)) <= {"Loss", "PairedLoss", "UnpairedLoss", "Scores"}
    for_trl = re.findall(r"\b(?:model|data|trainer)\.\w+", " ".join(trl_names.ARGUMENTS.values()))
    assert {key for key in keys + for_trl if key not in real} == {"print_config"}


def test_help_and_version_import_no_large_library():
    script = f"""
import sys
from lit_align._cli import main
for sys.argv[1:] in (["--version"], ["--help"], *([command, "-h"] for command in {list(COMMANDS)})):
    main()
assert not {{"torch", "lightning", "transformers", "datasets", "numpy"}} & set(sys.modules)
"""
    child = Process(["-c", script])
    assert child.wait() == 0, child.output
    assert re.match(r"lit-align \d+\.\d+", child.output) and child.output.count("usage: ") == len(COMMANDS) + 1


def test_a_file_gets_a_bar_as_lines_and_no_escape_codes():
    file = io.StringIO()
    stream = terminal.PlainStream(file)
    list(tqdm(range(2), file=stream, position=1, desc="Rows"))
    print("\x1b[31mred\x1b[0m \x1b]0;title\x07", file=stream)
    assert not re.search("[\r\x1b\x07]", file.getvalue())
    assert "Rows: 100%" in file.getvalue() and file.getvalue().endswith("red \\x1b]0;title\\x07\n")


def test_a_stream_in_a_code_page_takes_any_text(monkeypatch):
    streams = {name: io.TextIOWrapper(io.BytesIO(), "cp1252") for name in ("stdout", "stderr")}
    for name, stream in streams.items():
        monkeypatch.setattr(f"sys.{name}", stream)
    monkeypatch.setenv("TQDM_MININTERVAL", "30")
    terminal.take_over()
    print("é 日本", flush=True)
    assert streams["stdout"].buffer.getvalue() == b"\xe9 \\u65e5\\u672c\n"


def test_running_out_of_memory_is_one_message(tmp_path, llama, monkeypatch, capsys):
    def step(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.\nTried to allocate 2.00 GiB.")

    monkeypatch.setattr(AlignmentModule, "training_step", step)
    for name in ("_end_with_parent", "quiet_libraries", "gc.freeze"):  # they would outlast this test
        monkeypatch.setattr(f"lit_align._cli.process.{name}", lambda: None)
    monkeypatch.setattr(process, "_distributed", lambda: False)
    with pytest.raises(SystemExit, match="1"):
        process.run(arguments(tmp_path, {"model.policy": llama, "data.train": "demo"}))
    said = capsys.readouterr().err
    assert said.count("error: Out of memory") == 1 and "1. set data.max_tokens" in said and "Traceback" not in said
