"""What a release promises. A name may be added here, and never removed."""

import importlib
import inspect
import pkgutil
import re

import lightning as L
import pytest
import torch
import torchmetrics

from lit_align import AlignmentModule, PreferenceDataModule, losses
from lit_align._cli import help
from tests import tiny
from tests.ranks import Process, run, run_arguments, write_rows

NAMES = {
    "lit_align": "AlignmentModule PreferenceDataModule collate compare inspect",
    "lit_align.callbacks": "Export KeepBest LogReplies Report Summary",
    "lit_align.losses": "APODown APOZero APOZeroUnpaired BCO CPO DPO DiscoPOP EXO Hinge IPO KTO Loss NCA ORPO "
    "PairedLoss RobustDPO SPPO Scores SimPO UnpairedLoss BCOPair SFT WeightedSum",
    "lit_align.metrics": "PairedMetrics RewardAUROC UnpairedMetrics",
    "lit_align.strategies": "DeepSpeed",
}
# The arguments of a class are also its config keys. More may follow these, if they have a default.
SIGNATURES = {
    "AlignmentModule": "policy, *, reference=None, tokenizer=None, chat_template=None, loss=None, learning_rate=None, "
    "optimizer=None, lr_scheduler=None, lora=None, quantize=None, cache_reference=False, "
    "gradient_checkpointing=False, model_kwargs=None, chat_template_kwargs=None, compile=False, warmup=10, "
    "weight_decay=0, lr_floor=0, anchor=None",
    "AlignmentModule.compute_loss": "self, batch",
    "AlignmentModule.score": "self, batch",
    "AlignmentModule.generate": "self, prompts, max_new_tokens=256, temperature=0",
    "collate": "rows",
    "compare": "before, after, data, *, report=None, output=None",
    "inspect": "module, datamodule",
    "AlignmentModule.configure_model": "self",
    "AlignmentModule.save_pretrained": "self, folder, dtype=None, merge=False",
    "PreferenceDataModule": "train=None, *, val=None, test=None, val_fraction=None, batch_size=None, balance='auto', "
    "max_length=None, columns=None, label_threshold=None, skip_bad_rows=False, group_by_prompt=None, "
    "chat_format='auto', num_workers=0, spec=None, global_batch_size=None, max_tokens=None, mix=None, transform=None, "
    "pairing='best_worst', min_gap=0, duplicates='keep', encoding=None, unrated='skip', slice_by=None, "
    "hold_out_by=None, hold_out_latest=None, extra_columns=None, image_root=None, signals=None, "
    "feedback=None, feedback_key=None, feedback_name=None",
    "PreferenceDataModule.setup": "self, stage=None",
    "callbacks.Export": "",
    "callbacks.KeepBest": "monitor",
    "callbacks.LogReplies": "*, prompts=4, max_new_tokens=64",
    "callbacks.Report": "*, prompts=200, max_new_tokens=None, judge=None, judge_label=None, max_rows=None, "
    "require='not_worse', retain=None, judge_length='control'",
    "callbacks.Summary": "",
    "losses.APODown": "beta=0.1, *, sft_weight=0",
    "losses.APOZero": "beta=0.1, *, sft_weight=0",
    "losses.APOZeroUnpaired": "beta=0.1, *, desirable_weight=1, undesirable_weight=1, sft_weight=0",
    "losses.BCO": "beta=0.1, *, kl_from='batch', sft_weight=0",
    "losses.CPO": "beta=0.1, *, nll_weight=1, label_smoothing=0, sft_weight=0",
    "losses.BCOPair": "beta=0.1, *, sft_weight=0",
    "losses.WeightedSum": "losses, weights=None, *, sft_weight=0",
    "losses.DPO": "beta=0.1, *, label_smoothing=0, sft_weight=0, per_token=False",
    "losses.DiscoPOP": "beta=0.1, *, tau=0.05, sft_weight=0",
    "losses.EXO": "beta=0.1, *, label_smoothing=0.001, sft_weight=0",
    "losses.Hinge": "beta=0.1, *, sft_weight=0",
    "losses.IPO": "beta=0.1, *, sft_weight=0",
    "losses.KTO": "beta=0.1, *, desirable_weight=1, undesirable_weight=1, kl_from='batch', sft_weight=0, "
    "kl_estimate='adaptive'",
    "losses.SFT": "",
    "losses.NCA": "beta=0.1, *, sft_weight=0",
    "losses.ORPO": "beta=0.1, *, sft_weight=0",
    "losses.RobustDPO": "beta=0.1, *, label_smoothing=0.1, sft_weight=0",
    "losses.SPPO": "beta=0.1, *, sft_weight=0",
    "losses.SimPO": "beta=2, *, gamma=0.5, label_smoothing=0, sft_weight=0",
    "losses.Loss": "beta=0.1, *, sft_weight=0",
    "losses.Loss.reward": "self, scores",
    "losses.PairedLoss": "beta=0.1, *, sft_weight=0",
    "losses.PairedLoss.forward": "self, chosen, rejected",
    "losses.UnpairedLoss": "beta=0.1, *, kl_from='batch', sft_weight=0",
    "losses.UnpairedLoss.forward": "self, scores, desirable, kl",
    "losses.Scores": "logp, ref_logp, length",
    "metrics.PairedMetrics": "**kwargs",
    "metrics.PairedMetrics.update": "self, chosen_rewards, rejected_rewards, *, chosen_logps=None, "
    "rejected_logps=None, loss=None",
    "metrics.RewardAUROC": "num_rows, **kwargs",
    "metrics.RewardAUROC.update": "self, index, rewards, desirable",
    "metrics.UnpairedMetrics": "**kwargs",
    "metrics.UnpairedMetrics.update": "self, rewards, desirable, *, logps=None, loss=None, kl=None",
    **{f"metrics.{name}.compute": "self" for name in ("PairedMetrics", "RewardAUROC", "UnpairedMetrics")},
}
# Losses by their base class, and by which of `needs_reference`, `needs_kl` and `needs_mean` are true.
KINDS = {
    ("PairedLoss", "reference"): "PairedLoss APODown APOZero BCOPair DPO DiscoPOP EXO Hinge IPO NCA RobustDPO SPPO",
    ("PairedLoss", ""): "CPO ORPO SimPO",
    ("UnpairedLoss", "reference kl"): "UnpairedLoss KTO",
    ("UnpairedLoss", "reference mean"): "BCO",
    ("UnpairedLoss", "reference"): "APOZeroUnpaired",
}
# Each command's own flags. All take those of EVERY_COMMAND too.
FLAGS = {
    "fit": "ckpt_path val_every save_every keep_last keep_best",
    "validate": "ckpt_path",
    "test": "ckpt_path",
    "predict": "ckpt_path output",
    "inspect": "json dump",
    "export": "ckpt_path output merge dtype",
    "compare": "output",
    "sample": "output n judge judge_label max_new_tokens temperature top_p batch_tokens "
    "judge_model judge_rubric server server_model",
}
PLAIN_FLAGS = {
    "rounds": "config rounds output judge n",
    "sweep": "config grid output",
    "cache": "prune",
}  # these take no others
EVERY_COMMAND = "config print_config seed_everything trainer.devices model.policy data.train report.prompts"
LOGGED = "loss rewards/chosen rewards/rejected rewards/margins logps/chosen logps/rejected count/chosen count/rejected"


@pytest.mark.parametrize("module", NAMES)
def test_public_names(module):
    found = importlib.import_module(module)
    assert set(NAMES[module].split()) <= set(found.__all__) <= set(dir(found))


def by_position(parameters):
    return [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]


@pytest.mark.parametrize("path", SIGNATURES)
def test_released_arguments_keep_their_place_and_default(path):
    released = inspect.signature(eval(f"lambda {SIGNATURES[path]}: None")).parameters
    now = inspect.signature(pkgutil.resolve_name(f"lit_align.{path}")).parameters
    assert by_position(now)[: len(by_position(released))] == by_position(released)
    kept = {name: (p.kind, p.default) for name, p in now.items() if name in released}
    assert kept == {name: (p.kind, p.default) for name, p in released.items()}
    added = [p for name, p in now.items() if name not in released]
    assert all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in added)


@pytest.mark.parametrize(("base", "needs", "name"), [(*kind, n) for kind in KINDS for n in KINDS[kind].split()])
def test_what_each_loss_takes_and_needs(base, needs, name):
    loss, base = getattr(losses, name), getattr(losses, base)
    assert issubclass(loss, base) and issubclass(base, losses.Loss)
    assert by_position(inspect.signature(loss.forward).parameters) == list(inspect.signature(base.forward).parameters)
    assert [need for need in ("reference", "kl", "mean") if getattr(loss, f"needs_{need}")] == needs.split()


def test_attributes(llama):
    loss = losses.DPO(0.5, sft_weight=0.25)
    assert (loss.beta, loss.sft_weight) == (0.5, 0.25)
    scores = losses.Scores(torch.tensor([-1.0]), torch.tensor([-3.0]), torch.tensor([4.0]))
    assert [scores.logp, scores.ref_logp, scores.length, scores.log_ratio, loss.reward(scores)] == [-1, -3, 4, 2, 1]

    module = AlignmentModule(llama, loss=loss, learning_rate=0.125)
    assert module.loss is loss and module.learning_rate == 0.125 and module.tokenizer.eos_token == "<|im_end|>"
    data = PreferenceDataModule(tiny.pairs(3), batch_size=3, val_fraction=0, spec=module.batch_spec)
    data.setup("fit")
    assert data.batch_size == 3 and [len(batch) for batch in data.train_dataloader()] == [3]
    module.configure_model()
    assert type(module.policy) is type(module.reference) is type(tiny.model())


def test_base_classes():
    bases = {
        L.LightningModule: "AlignmentModule",
        L.LightningDataModule: "PreferenceDataModule",
        L.Callback: "callbacks.Export callbacks.LogReplies callbacks.Report callbacks.Summary",
        torch.nn.Module: "losses.Loss",
        torchmetrics.Metric: "metrics.PairedMetrics metrics.RewardAUROC metrics.UnpairedMetrics",
        L.pytorch.strategies.DeepSpeedStrategy: "strategies.DeepSpeed",
    }
    for base, paths in bases.items():
        assert all(issubclass(pkgutil.resolve_name(f"lit_align.{path}"), base) for path in paths.split())


@pytest.mark.parametrize(("loss", "own"), [("KTO", "kl kl_raw"), ("DPO", "rewards/accuracies")])
def test_logged_names(llama, tmp_path, loss, own):
    result = run(
        tmp_path,
        {"model.policy": llama, "model.loss": loss, "data.train": write_rows(tmp_path / "a.jsonl", tiny.pairs(20))},
    )
    expected = {f"train/{name}" for name in f"{LOGGED} {own} anchor grad_norm lr tokens_per_second".split()}
    expected |= {"train/kl_share"} if loss == "KTO" else set()
    expected |= {f"val/{name}" for name in f"{LOGGED} {own} rewards/auroc".split()}
    assert set((result.folder / "metrics.csv").read_text().splitlines()[0].split(",")) == expected | {"epoch", "step"}


@pytest.mark.parametrize("command", FLAGS | PLAIN_FLAGS)
def test_commands_and_their_flags(tmp_path, command):
    assert command in re.findall(r"\w+", run_arguments(tmp_path, []).error)
    offered = re.findall(r"^  (?:-\w.*?, )?--([\w.]+)", help.asked_for([command, "--help"]), re.M)
    assert set((PLAIN_FLAGS.get(command) or f"{FLAGS[command]} {EVERY_COMMAND}").split()) <= set(offered)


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
