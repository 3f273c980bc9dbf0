"""Uneven labels, empty ranks, half precision, stock strategies, and several machines."""

import copy
import json
import math
import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, ModelParallelStrategy
from safetensors.torch import load_file

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.batch import Batch, MicroStep
from lit_align.losses import KTO
from tests import tiny
from tests.mishaps import census
from tests.ranks import (
    ZERO_3,
    Process,
    Run,
    arguments,
    assert_same,
    callbacks,
    free_port,
    launch,
    read_metrics,
    run,
    write_rows,
)

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
STOCK = ["ddp", "zero1", "zero2", "zero3", "fsdp2"]


class StockOnCPU(DeepSpeedStrategy):
    """Lightning's own, but for its refusal of the CPU. It knows nothing of lit_align."""

    def setup_environment(self):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.parallel_devices = [torch.device("cpu", i) for i in range(self.num_processes)]
        DDPStrategy.setup_environment(self)


def stock_trainer(strategy, **options):
    if strategy.startswith("zero"):
        strategy = (
            StockOnCPU(config=copy.deepcopy(ZERO_3)) if strategy == "zero3" else StockOnCPU(stage=int(strategy[-1]))
        )
    elif strategy == "fsdp2":
        strategy = ModelParallelStrategy()
    devices = 1 if strategy == "auto" else 2
    return L.Trainer(accelerator="cpu", devices=devices, strategy=strategy, max_epochs=2, **QUIET, **options)


def sgd_module(policy, **options):
    return AlignmentModule(policy, optimizer=torch.optim.SGD, learning_rate=0.05, lr_scheduler="constant", **options)


def outcome(trainer, module, folder):
    module.save_pretrained(folder)
    trainer.strategy.barrier()
    logged = {name: value.item() for name, value in trainer.callback_metrics.items() if "second" not in name}
    (weights,) = Path(folder).glob("*.safetensors")
    return load_file(weights), logged


def with_labels_by_rank(llama, folder, strategy, hands):
    """The sampler would mix the labels, so the batches are dealt here. Rows 0 to 7 are desirable."""
    module = sgd_module(llama)
    data = PreferenceDataModule(tiny.thumbs(8, 10), val_fraction=0, spec=module.batch_spec)
    data.setup("fit")
    split, trainer = data.splits["train"], stock_trainer(strategy)
    dealt = hands if trainer.world_size > 1 else (sum(hands, ()),)
    step = MicroStep(split.fingerprint, len(split), dealt, sum(map(len, hands)), 1)
    trainer.fit(module, Repeat(Batch.at(split, step, int(os.environ.get("LOCAL_RANK", 0)))))
    return outcome(trainer, module, folder)


class Repeat:
    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return 2

    def __iter__(self):
        return iter([self.batch] * 2)


class Host(L.LightningModule):
    """Calls only `configure_model` and `compute_loss`, and adds a loss of its own."""

    def __init__(self, align):
        super().__init__()
        self.parts = torch.nn.ModuleDict({"align": align})  # out of the reach of Lightning's own set-up

    @property
    def align(self):
        return self.parts["align"]

    def configure_model(self):
        self.align.configure_model()

    def training_step(self, batch, _):
        own = self.align(torch.tensor([[5, 6, 7]]), use_cache=False).logits.square().mean()
        return self.align.compute_loss(batch) + 0.1 * own

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.05)


def under_a_stock_trainer(llama, folder, strategy, hosted):
    """A policy object, accumulation, clipping, and a short last window."""
    policy = llama if hosted else tiny.model()
    module = sgd_module(policy, tokenizer=llama, loss=KTO(kl_from="previous_step"), cache_reference=hosted)
    spread = strategy != "auto"
    trainer = stock_trainer(strategy, accumulate_grad_batches=2 if spread else 1, gradient_clip_val=0.8)
    data = PreferenceDataModule(tiny.thumbs(9, 4), batch_size=2 if spread else 8, val_fraction=0)
    with patch("datasets.config.HF_DATASETS_CACHE", folder):  # so that each job has to fill its cache
        trainer.fit(Host(module) if hosted else module, datamodule=data)
    return outcome(trainer, module, folder)


HANDS = {
    "one label each": ((0, 1, 2, 3), (8, 9, 10, 11)),
    "1 and 5 of 8": ((0, *range(8, 15)), (1, 2, 3, 4, 5, 15, 16, 17)),
    "an empty rank": ((0, 8, 9), ()),
}
HALF = [
    ("ddp", "bf16-mixed"),
    ("deepspeed_stage_2", "bf16-mixed"),
    ("deepspeed_stage_3", "bf16-true"),
    ("fsdp2", "bf16-mixed"),
]
ADAPTED = [
    ("ddp", "bf16-mixed", "4bit"),
    ("deepspeed_stage_1", "32-true", "8bit"),
    ("deepspeed_stage_2", "32-true", "4bit"),
    ("deepspeed_stage_2", "bf16-mixed", "4bit"),
    ("deepspeed_stage_3", "bf16-mixed", None),
    ("fsdp2", "bf16-mixed", None),
]
HUGGING_FACE_JSON = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        **dict.fromkeys(
            ["reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold"], "auto"
        ),
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    **dict.fromkeys(
        ["gradient_accumulation_steps", "gradient_clipping", "train_batch_size", "train_micro_batch_size_per_gpu"],
        "auto",
    ),
}


@pytest.fixture(scope="module")
def small(tmp_path_factory, llama):
    folder = tmp_path_factory.mktemp("data")
    return {
        "model.policy": llama,
        "data.train": write_rows(folder / "train.jsonl", tiny.thumbs(9, 4)),
        "data.val": write_rows(folder / "val.jsonl", tiny.thumbs(0, 3, seed=1)),
    }


@pytest.fixture(scope="module")
def spread(tmp_path_factory, llama, small, jobs):
    def new():
        return tmp_path_factory.mktemp("run")

    for strategy in ("ddp", "zero2", "zero3"):
        for name, hands in HANDS.items():
            jobs.add((name, strategy), partial(with_labels_by_rank, llama, new(), strategy, hands))
    for strategy in STOCK:
        for hosted in (False, True):
            jobs.add((hosted, strategy), partial(under_a_stock_trainer, llama, new(), strategy, hosted))
    large = write_rows(new() / "large.jsonl", tiny.thumbs(301, 259))
    for strategy, precision in HALF:
        options = {"data.train": large, "data.val": large, "data.balance": "none", "data.batch_size": 140}
        options |= {"trainer.strategy": strategy, "trainer.precision": precision, "trainer.accumulate_grad_batches": 2}
        jobs.add((strategy, precision), partial(run, new(), small | options | callbacks("Census")))
    for strategy, precision, quantize in ADAPTED:
        options = {"trainer.strategy": strategy, "trainer.precision": precision, "model.quantize": quantize}
        jobs.add((strategy, precision, quantize), partial(run, new(), small | options | {"model.lora": {"r": 2}}))
    zero2 = {"trainer.strategy": "deepspeed_stage_2", "data.batch_size": 2, "model.optimizer": None}
    gpt2 = {"model.policy": tiny.save(new(), "gpt2"), "model.gradient_checkpointing": True, "model.learning_rate": 1e-4}
    often = {"data.train": write_rows(new() / "t.jsonl", tiny.thumbs(40, 9)), "trainer.val_check_interval": 10}
    jobs.add("gpt2", partial(run, new(), small | zero2 | gpt2 | often | {"data.balance": "oversample"}))
    config = new() / "ds.json"
    config.write_text(json.dumps(HUGGING_FACE_JSON))
    own = {"class_path": "lightning.pytorch.strategies.DeepSpeedStrategy", "init_args": {"config": str(config)}}
    root = new()
    options = (
        small
        | zero2
        | {
            "trainer.strategy": own,
            "model.lr_scheduler": None,
            "trainer.accumulate_grad_batches": 2,
            "trainer.max_epochs": 5,
        }
    )
    jobs.add("json", partial(run, root, options))
    options = options | {"ckpt_path": "last"}
    jobs.add("validate", partial(run, root, options, "validate"), after="json")
    jobs.add("predict", partial(run, root, options | {"output": root / "two.jsonl"}, "predict"), after="validate")
    return jobs


def assert_same_outcome(got, expected):
    torch.testing.assert_close(got[0], expected[0], rtol=0, atol=1e-5)
    assert got[1] == pytest.approx(expected[1], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3"])
@pytest.mark.parametrize("name", HANDS)
def test_ranks_with_different_labels_equal_one_process(spread, llama, tmp_path, name, strategy):
    expected = with_labels_by_rank(llama, tmp_path, "auto", HANDS[name])
    assert expected[1]["train/count/chosen"] == sum(row < 8 for row in sum(HANDS[name], ()))
    assert_same_outcome(spread[name, strategy], expected)


@pytest.mark.parametrize("strategy", STOCK)
@pytest.mark.parametrize("hosted", [False, True])
def test_stock_strategies_equal_one_process(spread, llama, tmp_path, hosted, strategy):
    assert_same_outcome(spread[hosted, strategy], under_a_stock_trainer(llama, tmp_path, "auto", hosted))


@pytest.mark.parametrize(("strategy", "precision"), HALF)
def test_bf16_stays_finite_and_counts_past_256(spread, strategy, precision):
    result = spread[strategy, precision]
    assert census(result)["rotary"] == "torch.float32"
    assert "packed, SDPA per segment, chunked head" in result.printed
    assert all(map(math.isfinite, result.logged.values()))
    assert result.series("train/loss") == pytest.approx([0.5], abs=2e-3)
    for stage in ("train", "val"):
        assert result.series(f"{stage}/count/chosen") + result.series(f"{stage}/count/rejected") == [301, 259]


@pytest.mark.parametrize("case", ADAPTED, ids=str)
def test_lora_trains_in_half_precision_and_on_quantized_bases(spread, case):
    result = spread[case]
    assert all(tensor.isfinite().all() and tensor.abs().sum() > 0 for tensor in result.weights.values())
    assert result.series("train/loss")[0] == pytest.approx(0.5, abs=0.01)


def test_gpt2_under_zero2_with_checkpointing(spread):
    result = spread["gpt2"]
    assert all(map(math.isfinite, result.logged.values()))
    assert result.series("train/loss")[0] == pytest.approx(0.5, abs=1e-6)
    assert (len(result.series("train/loss")), len(result.series("val/loss"))) == (20, 2)


def test_a_hugging_face_json_works_and_its_checkpoint_evaluates_anywhere(spread, small):
    trained = spread["json"]
    assert trained.error is None and "ZeRO stage 3" in trained.printed
    assert spread["validate"].error is None and spread["predict"].error is None
    fitted, validated = (trained.root / "lightning_logs" / f"version_{n}" / "metrics.csv" for n in (0, 1))
    fitted, validated = (read_metrics(path) for path in (fitted, validated))
    rates = [value for (_, name), value in fitted.items() if name == "train/lr"]
    assert max(rates) == pytest.approx(0.05) and rates[-1] < 0.025
    assert validated[0, "val/rewards/rejected"] == pytest.approx(fitted[14, "val/rewards/rejected"], rel=1e-4)

    run(trained.root, small | {"ckpt_path": "last", "output": trained.root / "one.jsonl"}, "predict")
    one, two = (
        [json.loads(line) for line in (trained.root / f"{n}.jsonl").read_text().splitlines()] for n in ("one", "two")
    )
    assert [row["line"] for row in two] == list(range(1, 14))
    assert [row["reward"] for row in two] == pytest.approx([row["reward"] for row in one], rel=1e-4)


def test_four_ranks_with_three_validation_rows_of_one_label(tmp_path, small):
    options = small | {"data.batch_size": 1}
    jobs = {s: partial(run, tmp_path / s, options | {"trainer.strategy": s}) for s in ("ddp", "deepspeed_stage_3")}
    expected = run(tmp_path / "alone", small | {"data.batch_size": 4})
    assert expected.series("val/count/rejected") == [3] and expected.series("val/count/chosen") == [0]
    assert not any(expected.series(f"val/{name}") for name in ("rewards/chosen", "rewards/margins", "rewards/auroc"))
    for ranks in launch(jobs, 4).values():
        assert_same(ranks[0], expected)


def test_two_torchrun_nodes_with_their_own_caches(tmp_path, small):
    options = small | {"model.cache_reference": True}
    spread = options | {"trainer.strategy": "deepspeed_stage_2", "trainer.num_nodes": 2, "data.batch_size": 4}
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        Process(
            [*torchrun, f"--node-rank={node}", "-m", "lit_align", *arguments(tmp_path / "run", spread)],
            HF_DATASETS_CACHE=str(tmp_path / f"cache{node}"),
        )
        for node in (0, 1)
    ]
    try:
        assert [node.wait() for node in nodes] == [0, 0], nodes[0].output + nodes[1].output
    finally:
        nodes[1].kill()
    assert_same(Run(tmp_path / "run", ""), run(tmp_path / "alone", options))
    assert all(
        any((tmp_path / f"cache{n}" / "lit_align" / kind).iterdir()) for n in (0, 1) for kind in ("data", "reference")
    )


@pytest.mark.parametrize(
    ("mishap", "rank", "message"),
    [
        ("Raise", 1, "this rank is out of luck"),
        ("Die", 0, ""),
        ("PressCtrlC", 0, "Stopped by Ctrl-C (SIGINT) after step 2"),
    ],
)
def test_the_whole_command_ends_promptly_and_leaves_no_process(tmp_path, small, mishap, rank, message):
    options = small | {"trainer.devices": 2, "data.batch_size": 2, "data.num_workers": int(mishap == "PressCtrlC")}
    options |= callbacks(mishap, step=1, ranks=[rank])
    options["trainer.callbacks"].append({"class_path": "ModelCheckpoint", "init_args": {"save_on_exception": True}})
    process = Process(["-m", "lit_align", *arguments(tmp_path, options)])
    assert process.wait(120) != 0
    assert message in process.output
