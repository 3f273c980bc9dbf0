"""What a release promises. A name may be added here, and never removed."""

import ast
import importlib
import inspect

import pytest

from tests import tiny
from tests.ranks import ROOT, Process, run, run_arguments, write_rows

NAMES = {
    "lit_align": "AlignmentModule PreferenceDataModule",
    "lit_align.callbacks": "Export Report Summary",
    "lit_align.losses": "APODown APOZero APOZeroUnpaired BCO CPO DPO DiscoPOP EXO Hinge IPO KTO Loss NCA ORPO "
    "PairedLoss RobustDPO SPPO Scores SimPO UnpairedLoss",
    "lit_align.metrics": "PairedMetrics RewardAUROC UnpairedMetrics",
    "lit_align.strategies": "DeepSpeed",
}
ARGUMENTS = {
    "lit_align.AlignmentModule": "policy * reference tokenizer chat_template loss learning_rate optimizer lr_scheduler "
    "lora quantize cache_reference gradient_checkpointing model_kwargs",
    "lit_align.PreferenceDataModule": "train * val test val_fraction batch_size balance max_length columns "
    "label_threshold skip_bad_rows group_by_prompt chat_format num_workers spec",
    "lit_align.callbacks.Report": "* prompts max_new_tokens judge judge_label max_rows",
    "lit_align.losses.KTO": "beta * desirable_weight undesirable_weight kl_from sft_weight",
    "lit_align.losses.DPO": "beta * label_smoothing sft_weight",
}
LOGGED = "loss rewards/chosen rewards/rejected rewards/margins logps/chosen logps/rejected count/chosen count/rejected"


@pytest.mark.parametrize("module", NAMES)
def test_public_names(module):
    assert sorted(importlib.import_module(module).__all__) == NAMES[module].split()


@pytest.mark.parametrize("path", ARGUMENTS)
def test_arguments_which_are_also_the_config_keys(path):
    module, _, name = path.rpartition(".")
    parameters = inspect.signature(getattr(importlib.import_module(module), name)).parameters.values()
    positional, by_keyword = (
        [p.name for p in parameters if (p.kind is p.KEYWORD_ONLY) == flag] for flag in (False, True)
    )
    assert [*positional, "*", *by_keyword] == ARGUMENTS[path].split()


@pytest.mark.parametrize(("loss", "own"), [("KTO", "kl kl_raw"), ("DPO", "rewards/accuracies")])
def test_logged_names(llama, tmp_path, loss, own):
    result = run(
        tmp_path,
        {"model.policy": llama, "model.loss": loss, "data.train": write_rows(tmp_path / "a.jsonl", tiny.pairs(20))},
    )
    expected = {f"train/{name}" for name in f"{LOGGED} {own} grad_norm lr tokens_per_second".split()}
    expected |= {f"val/{name}" for name in f"{LOGGED} {own} rewards/auroc".split()}
    assert set((result.folder / "metrics.csv").read_text().splitlines()[0].split(",")) == expected | {"epoch", "step"}


def test_commands(tmp_path):
    assert "fit, validate, test, predict, inspect, export, compare" in run_arguments(tmp_path, []).error


def test_importing_changes_nothing_and_training_needs_no_deepspeed(llama, tmp_path):
    script = f"""
import logging, os, signal, sys, warnings
sys.modules["deepspeed"] = None  # as if it were not installed
import lightning, numpy, torch, torchmetrics

def state():
    handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
    numbers = torch.get_rng_state().tolist(), torch.get_default_dtype(), torch.get_num_threads()
    return dict(os.environ), list(warnings.filters), list(logging.root.handlers), handlers, numbers

before = state()
import lit_align, lit_align.callbacks, lit_align.losses, lit_align.metrics, lit_align.strategies
assert state() == before

import importlib.metadata as metadata
def without(function):
    return lambda name: function("no-such-package" if name == "deepspeed" else name)
metadata.metadata, metadata.version = without(metadata.metadata), without(metadata.version)
module = lit_align.AlignmentModule({llama!r})
lightning.Trainer(max_steps=1, default_root_dir={str(tmp_path)!r}).fit(module, lit_align.PreferenceDataModule("demo"))
module.save_pretrained({str(tmp_path / "model")!r})
assert state()[3] == before[3]
"""
    process = Process(["-c", script])
    assert process.wait() == 0, process.output


# What each part may not import. Data flows one way, and losses and metrics stand alone.
BARRED = {
    "losses": "_batch _data _models _scoring _report _cli callbacks module datamodule metrics",
    "metrics": "_batch _data _models _scoring _report _cli callbacks module datamodule losses",
    "_data": "_models _scoring _report _cli callbacks module datamodule losses",
    "_scoring": "_data _models _report _cli callbacks module datamodule losses",
    "_models": "_data _report _cli callbacks module datamodule",
    "_report": "_cli callbacks module datamodule",
    "callbacks": "_cli module datamodule",
    "module": "_data _cli datamodule",
    "datamodule": "_models _scoring _cli callbacks module",
}


@pytest.mark.parametrize("part", BARRED)
def test_imports_run_one_way(part):
    files = [*(ROOT / "lit_align" / part).rglob("*.py"), *(ROOT / "lit_align").glob(f"{part}.py")]
    nodes = [
        node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)
    ]
    paths = {f"{node.module}.{name.name}" for node in nodes for name in node.names}
    assert files and not {path.split(".")[1] for path in paths if path.startswith("lit_align.")} & set(
        BARRED[part].split()
    )
