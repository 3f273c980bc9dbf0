"""The checks of `scripts/gpu.sh`. CI runs them on simulated CUDA.

They also run without conftest.py, on a machine that lacks the packages which only other tests need.
"""

import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_align import AlignmentModule, PreferenceDataModule, compare
from lit_align._scoring import Scorer, varlen
from lit_align.callbacks import Report
from tests import families, single, tiny
from tests.ranks import run
from tests.report import product
from tests.scoring.cases import MODELS, requests, with_gradients

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CUDA = torch.device("cuda", 0)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernel_aligns_its_mask_bottom_right(dtype):
    assert varlen.disagreement(CUDA, dtype) is None
    assert varlen.disagreement(CUDA, dtype, with_sinks=True) is None


@pytest.mark.parametrize("kind", MODELS)
def test_the_gpu_path_in_bf16_follows_the_padded_one_in_fp32(kind):
    model = tiny.model(kind, **MODELS[kind]).to(CUDA)
    want, want_gradients = with_gradients(Scorer(CUDA), model, *requests())
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        scorer = Scorer.choose(model)
        logps, gradients = with_gradients(scorer, model, *requests())
    assert scorer.varlen, scorer.warning
    torch.testing.assert_close(logps, want, rtol=0.02, atol=0.05)
    assert (gradients - want_gradients).norm() < 0.1 * want_gradients.norm()


def test_a_micro_step_never_waits_for_the_gpu(llama):
    def watch(trainer, module, batch, number):
        torch.cuda.set_sync_debug_mode("error" if number == 4 else "default")  # the middle one of the second step

    options = {"accelerator": "cuda", "precision": "bf16-mixed", "accumulate_grad_batches": 3, "max_steps": 2}
    callback = LambdaCallback(on_train_batch_start=watch)
    try:
        steps = single.fit(
            AlignmentModule(llama), tiny.thumbs(6, 6), {"batch_size": 2}, callbacks=[callback], **options
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert steps[1]["loss"] == pytest.approx(0.5, abs=0.01)


RUNS = {
    "lora": {"model.lora": {"r": 8}, "model.gradient_checkpointing": True},
    "fp16": {"trainer.precision": "16-mixed"},
    "cache": {"model.cache_reference": True, "data.max_tokens": 512, "trainer.strategy": "ddp"},
    "hybrid": {},
    "image": {},
    "sharded_zero2": {"trainer.strategy": "deepspeed_stage_2"},
    "sharded_zero3": {"trainer.strategy": "deepspeed_stage_3", "model.cache_reference": True},
    "sharded_fsdp2": {"trainer.strategy": "fsdp2"},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_trains_resumes_generates_and_exports(name, llama, tmp_path):
    policy, rows = llama, tiny.thumbs(8, 8)
    if name == "hybrid":
        policy = families.save(tmp_path / "model", "qwen3_5")
    if name == "image":
        pytest.importorskip("transformers", minversion="5.18")
        vision = pytest.importorskip("tests.vision", reason="needs pillow")
        policy, rows[0]["image"] = vision.save(tmp_path / "model"), vision.png(0)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    options = {"model.policy": policy, "data.train": tmp_path / "rows.parquet"}
    pq.write_table(pa.Table.from_pylist(tiny.thumbs(2, 2, seed=1)), tmp_path / "new.parquet")
    options["data.val"] = {"seen": str(options["data.train"]), "new": str(tmp_path / "new.parquet")}
    options |= {"trainer.accelerator": "cuda", "ckpt_path": "last"}
    options |= {"model.optimizer": None, "model.learning_rate": 3e-3} | RUNS[name]
    for steps in (2, 20 if name == "fp16" else 4):  # fp16 skips steps until its loss scale has settled
        generating = {"report.prompts": 2, "report.max_new_tokens": 4} if steps > 2 else {}
        result = run(tmp_path, options | generating | {"trainer.max_steps": steps})
        assert result.error is None, result.error
    assert "variable-length attention" in result.printed
    assert result.series("val/seen/rewards/margins")[-1] > 0 and all(map(math.isfinite, result.series("train/loss")))
    assert all(tensor.numel() and tensor.isfinite().all() for tensor in result.weights.values())
    report = json.loads((result.folder / "report.json").read_text())
    assert report["problems"] == [] and len(report["samples"]) == 2


def test_the_verdict_forecasts_a_known_gain(tmp_path):
    before, after = product.save(tmp_path / "before"), product.save(tmp_path / "after", a=0.6)
    data = PreferenceDataModule(product.log(200), val_fraction=0.2)
    report = compare(before, after, data, report=Report(prompts=40, max_new_tokens=8))
    assert report["verdict"] == "better", report["summary"]
    assert report["forecast"]["change"]["value"] == pytest.approx(product.true_gain(0.6), abs=0.2)
