"""Every strategy and layout ends where one plain process does."""

import math
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.mishaps import census
from tests.ranks import STRATEGIES, assert_same, callbacks, run, run_arguments, write_rows
from tests.test_anchor import LOG

SHARDED = ["deepspeed_stage_3", "fsdp2"]
MAIN = ["ddp", "deepspeed_stage_2", *SHARDED]
HALVES = {"data.batch_size": 4}
QUARTERS = {"data.batch_size": 2, "trainer.accumulate_grad_batches": 2}
FILLS_THE_CACHE = ("cached", "ddp", "4x2")  # must find none, so it runs before the other cached jobs
PARAMETERS = tiny.model().num_parameters()


@pytest.fixture(scope="module")
def work(tmp_path_factory, llama):
    """name: options. Both files end on a short window, and the reference differs, so that KL is not clamped away."""
    folder = tmp_path_factory.mktemp("work")
    thumbs = write_rows(folder / "thumbs.jsonl", tiny.thumbs(14, 7))
    pairs = write_rows(folder / "pairs.jsonl", tiny.pairs(15))
    common = {
        "model.policy": llama,
        "data.val_fraction": 0.2,
        "trainer.max_epochs": 2,
        "trainer.gradient_clip_val": 1.2,
    }
    kto = common | {"data.train": thumbs, "model.reference": tiny.save(folder / "other", seed=1, initializer_range=0.2)}
    unrated = kto | {"data.train": write_rows(folder / "log.jsonl", LOG), "model.loss.kl_from": "previous_step"}
    kto |= {"model.loss.kl_estimate": "full"}  # or the anchor would leave most partners unscored
    dpo = common | {"data.train": pairs, "model.loss": "DPO"}
    return {
        "kto": kto,
        "kto_previous": kto | {"model.loss.kl_from": "previous_step"},
        "dpo": dpo,
        "unclipped": dpo | {"trainer.gradient_clip_val": 0},
        "lora": dpo | {"model.lora": {"r": 4}, "model.gradient_checkpointing": True},
        "cached": kto | {"model.cache_reference": True, "model.gradient_checkpointing": True},
        "unrated": unrated,
        "bco": common | {"data.train": thumbs, "model.loss": "BCO", "model.loss.kl_from": "previous_step"},
        "moe": dpo | {"model.policy": tiny.save(folder / "moe", "mixtral", router_aux_loss_coef=0.0)},
        "tied": dpo | {"model.policy": tiny.save(folder / "gpt2", "gpt2")},
    }


CASES = [
    *((name, strategy, "4x2") for name in ("kto", "dpo") for strategy in STRATEGIES),
    *((name, strategy, "2x2x2") for name in ("kto_previous", "dpo") for strategy in STRATEGIES),
    *(("lora", strategy, "2x2x2") for strategy in MAIN),
    *(("cached", strategy, "4x2") for strategy in MAIN),
    *((name, strategy, "4x2") for name in ("moe", "tied") for strategy in SHARDED),
    ("unclipped", "deepspeed_stage_2", "2x2x2"),
    *(("unrated", strategy, "2x2x2") for strategy in SHARDED),
    ("bco", "ddp", "2x2x2"),
]


@pytest.fixture(scope="module")
def spread(tmp_path_factory, work, jobs):
    for case in CASES:
        name, strategy, layout = case
        options = work[name] | {"trainer.strategy": strategy} | (HALVES if layout == "4x2" else QUARTERS)
        after = FILLS_THE_CACHE if name == "cached" and case != FILLS_THE_CACHE else None
        jobs.add(case, partial(run, tmp_path_factory.mktemp("run"), options | watch(name)), after=after)
    adam = work["dpo"] | HALVES | {"model.optimizer": None, "trainer.max_epochs": 1} | callbacks("Census")
    for strategy in MAIN:
        options = adam | {"trainer.strategy": strategy}
        jobs.add(("memory", strategy), partial(run, tmp_path_factory.mktemp("run"), options))
    return jobs


def watch(name):
    return {} if name == "tied" else callbacks("Census")


@pytest.fixture(scope="module")
def alone(tmp_path_factory, work, spread):
    for name, options in work.items():
        job = partial(run, tmp_path_factory.mktemp("run"), options | watch(name))
        spread.add(name, job, after=FILLS_THE_CACHE if name == "cached" else None, here=True)
    return spread


@pytest.mark.parametrize(("name", "strategy", "layout"), CASES)
def test_equals_one_process(spread, alone, name, strategy, layout):
    assert_same(spread[name, strategy, layout], alone[name])


def test_the_comparison_has_teeth(alone, llama):
    start = load_file(f"{llama}/model.safetensors")
    for name in ("kto", "dpo"):
        assert max((alone[name].weights[key] - start[key]).abs().max() for key in start) > 1e-3
    norms = alone["dpo"].series("train/grad_norm")
    assert min(norms) < 1.2 < max(norms), "clipping must act on some steps, and hide no wrong scale on all"
    assert min(alone["kto"].series("train/kl")) > 0
    assert alone["kto"].series("train/loss") != pytest.approx(alone["kto_previous"].series("train/loss"), abs=1e-4)
    assert alone["kto"].series("val/loss") and alone["dpo"].series("val/rewards/accuracies")


def test_caching_the_reference_changes_nothing(alone):
    assert_same(alone["cached"], alone["kto"])


@pytest.mark.parametrize("strategy", MAIN)
def test_lora_starts_at_zero(spread, strategy):
    result = spread["lora", strategy, "2x2x2"]
    assert result.series("train/rewards/chosen")[0] == pytest.approx(0, abs=1e-5)
    assert result.series("train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert census(result)["reference"] == 0
    assert all(tensor.numel() and tensor.abs().sum() > 0 for tensor in result.weights.values())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_reference_scores_each_row_once_over_all_ranks_and_epochs(spread, strategy):
    assert sum(census(spread["kto", strategy, "4x2"], rank)["scored"] for rank in (0, 1)) == 2 * 21


def test_stored_scores_serve_other_strategies_and_device_counts(spread, alone):
    first, *later = [spread["cached", strategy, "4x2"] for strategy in MAIN] + [alone["cached"]]
    assert census(first, 0)["scored"] + census(first, 1)["scored"] == 2 * 21
    assert [census(result)["scored"] for result in later] == [0] * 4
    assert all(census(result)["reference"] == 0 for result in (first, *later))


@pytest.mark.parametrize(
    ("strategy", "weights", "optimizer"),
    [("ddp", 1, 1), ("deepspeed_stage_2", 1, 0.5), ("deepspeed_stage_3", 0.5, 0.5), ("fsdp2", 0.5, 0.5)],
)
@pytest.mark.parametrize("rank", [0, 1])
def test_what_each_rank_holds(spread, strategy, weights, optimizer, rank):
    held = census(spread["memory", strategy], rank)
    shares = [held[part] / PARAMETERS for part in ("policy", "reference", "optimizer")]
    assert shares == pytest.approx([weights, weights, optimizer], abs=0.01) and not held["kept whole"]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_summary_states_the_engines_stage(spread, stage):
    printed = spread["kto", f"deepspeed_stage_{stage}", "4x2"].printed
    assert f"ZeRO stage {stage}, as the engine reports; 2 x cpu" in printed
    assert ("sharded over all devices" if stage == 3 else "whole on each device") in printed
    assert "packed, SDPA per segment, chunked head" in printed


@pytest.mark.parametrize(("name", "layout"), [("dpo", "4x2"), ("lora", "2x2x2")])
@pytest.mark.parametrize("strategy", MAIN)
def test_any_checkpoint_exports_in_one_process_and_holds_only_what_trains(
    spread, llama, tmp_path, name, strategy, layout
):
    trained = spread[name, strategy, layout]
    (checkpoint,) = (trained.folder / "checkpoints").iterdir()
    result = run_arguments(tmp_path, ["export", "--ckpt_path", checkpoint, "--output", tmp_path / "out"])
    assert result.error is None
    (file,) = (tmp_path / "out").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), trained.weights, rtol=0, atol=0)
    stored = b"".join(
        path.read_bytes()
        for path in ([checkpoint] if checkpoint.is_file() else checkpoint.rglob("*"))
        if path.is_file()
    )
    frozen = load_file(f"{llama}/model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert frozen[0].numpy().tobytes() not in stored and frozen[-1].numpy().tobytes() not in stored
