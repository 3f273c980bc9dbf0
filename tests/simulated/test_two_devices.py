"""Whole jobs on two simulated devices, from `fit` to the report."""

import json
import math
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import pytest
import torch
from accelerate import dispatch_model
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_align import AlignmentModule
from lit_align._models import sharding, towers
from lit_align._scoring import Scorer
from lit_align.callbacks import Export, Report
from tests import families, single, tiny
from tests.ranks import Run, run, write_rows
from tests.scoring.cases import requests


@pytest.fixture
def job(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", tiny.thumbs(8, 8))
    held_out = write_rows(tmp_path / "held_out.jsonl", tiny.thumbs(2, 2, seed=1))
    data = {"data.train": rows, "data.val": held_out, "data.global_batch_size": 4}
    return data | {"model.policy": llama, "trainer.accelerator": "cuda", "trainer.max_steps": 2}


def watched(root, options):
    """Run a job, and return its result with what this rank noted after the export, and before the report."""
    noted = {"before": torch.cuda.memory_allocated()}
    export, report = Export.on_train_end, Report.teardown

    def exporting(self, trainer, module):
        export(self, trainer, module)
        noted["exported"] = any(root.glob("lightning_logs/*/model/config.json"))
        noted["optimizer"] = sum(2 * 4 * sharding.size(weight) for weight in module.policy.parameters()) / 2

    def reporting(self, *arguments, **named):
        noted["held"] = torch.cuda.memory_allocated() - noted["before"]
        report(self, *arguments, **named)

    with patch.object(Export, "on_train_end", exporting), patch.object(Report, "teardown", reporting):
        return run(root, options), noted


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"])
def test_a_job_ends_in_its_report(two_ranks, job, strategy, tmp_path):
    job |= {"trainer.strategy": strategy, "model.optimizer": None, "report.prompts": 2, "report.max_new_tokens": 4}
    results = two_ranks.run(partial(watched, tmp_path, job), 300)
    assert not any(isinstance(result, Run) for result in results), results[0].error  # a rank has raised
    (first, noted), (second, on_second) = results
    assert (first.error, second.error) == (None, None)
    assert "variable-length attention" in first.printed
    assert all(map(math.isfinite, first.series("train/loss")))
    assert all(weight.numel() and weight.isfinite().all() for weight in first.weights.values())
    report = json.loads((first.folder / "report.json").read_text())
    assert report["problems"] == [] and report["samples"]
    assert on_second["exported"], "the second rank went on to NCCL's collectives while the first one exported"
    assert noted["held"] < noted["optimizer"], "the report starts beside the optimizer's state"


def first_adapter(llama, strategy):
    """Return the weights that LoRA starts with under a strategy."""
    weights = {}

    def note(trainer, module):
        trained = [(name, weight) for name, weight in module.policy.named_parameters() if weight.requires_grad]
        weights.update({name: sharding.whole(weight).cpu() for name, weight in trained})
        raise InterruptedError

    options = {
        "accelerator": "cuda",
        "devices": 2,
        "strategy": strategy,
        "callbacks": [LambdaCallback(on_fit_start=note)],
    }
    with suppress(InterruptedError):
        single.fit(AlignmentModule(llama, lora={"r": 2}), tiny.thumbs(2, 2), **options)
    return weights


def test_lora_starts_alike_under_ddp_and_fsdp2(two_ranks, llama):
    found = [two_ranks.run(partial(first_adapter, llama, each))[0] for each in ("ddp", ModelParallelStrategy(2, 1))]
    assert any(weight.any() for weight in found[0].values())
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama3", "qwen3_5"])
@torch.no_grad()
def test_a_model_that_is_spread_over_both_devices_is_still_packed(family):
    model = families.FAMILIES[family]().to(torch.bfloat16).eval()
    expected = Scorer(torch.device("cpu")).logps(model, requests()[0])
    last = [name for name, module in model.named_modules() if module is model.get_decoder().layers[-1]]
    leaves = [name for name, module in model.named_modules() if next(module.children(), None) is None]
    layers = [name for name, module in model.named_modules() if module in model.get_decoder().layers]
    places = {name: 0 for name in leaves if not towers.inside(name, layers)} | dict.fromkeys(layers, 0)
    places |= dict.fromkeys([*last, "lm_head", last[0].rpartition(".layers")[0] + ".norm"], 1)
    scorer = Scorer.choose(dispatch_model(model, places))
    assert (scorer.varlen, scorer.chunked) == (True, True), scorer.warning
    torch.testing.assert_close(scorer.logps(model, requests()[0]).cpu(), expected, rtol=0.02, atol=0.1)
