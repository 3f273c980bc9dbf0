"""A run that is stopped and resumed ends where an unbroken one does. A run that fails loses nothing."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.models.helpers import export
from tests.ranks import Process, Run, arguments, assert_same, callbacks, launch, run, write_rows

MAIN = ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"]
ALL = ["auto", *MAIN]
KILLED = ["auto", "ddp", "deepspeed_stage_2", "deepspeed_stage_3"]
LAST = {"ckpt_path": "last"}
LORA = {"model.lora": {"r": 4}}


@pytest.fixture(scope="module")
def options(tmp_path_factory, llama):
    """Two epochs of 4 steps, with every kind of state: AdamW's moments, a warm-up, the KL estimate, the order."""
    data = write_rows(tmp_path_factory.mktemp("data") / "thumbs.jsonl", tiny.thumbs(17, 7))
    common = {
        "model.policy": llama,
        "model.optimizer": None,
        "model.lr_scheduler": "constant_with_warmup",
        "model.learning_rate": 0.003,
        "model.loss.kl_from": "previous_step",
        "data.train": data,
        "data.batch_size": 2,
        "data.balance": "oversample",
        "trainer.max_epochs": 2,
    }

    def under(strategy):
        devices = 1 if strategy == "auto" else 2
        return common | {
            "trainer.strategy": strategy,
            "trainer.devices": devices,
            "trainer.accumulate_grad_batches": 4 // devices,
        }

    return under


def die_while_saving(root, options):
    """A whole command, killed while it writes its second checkpoint."""
    mishap = callbacks("DieWhileSaving", step=5, ranks=[0])
    process = Process(["-m", "lit_align", *arguments(root, options | mishap)])
    assert process.wait() == -9, process.output
    names = {path.name for path in (Run(root, "").folder / "checkpoints").iterdir()}
    assert names == {"latest-step=4.ckpt", ".latest-step=8.ckpt.partial"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, options, jobs):
    for strategy in ALL:
        last_rank = int(strategy != "auto")

        def add(name, *stages, root=None, after=None, strategy=strategy):
            root = root or tmp_path_factory.mktemp("run")
            for stage, extra in enumerate(stages):
                job = partial(run, root, options(strategy) | extra)
                jobs.add((name, strategy, stage), job, after=after, here=strategy == "auto")
                after = name, strategy, stage

        add("unbroken", {})
        # To the last rank alone in the first epoch, then to all in the second.
        add(
            "terminated",
            LAST | callbacks("Terminate", step=1, ranks=[last_rank]),
            LAST | callbacks("Terminate", step=5, ranks=[0, 1]),
            LAST,
        )
        add("lora unbroken", LORA)
        add("lora", LORA | callbacks("Terminate", step=2, ranks=[0]), LORA | LAST)
        add("one step", {"trainer.max_steps": 1})
        add("faster", {"trainer.max_steps": 1}, LAST | {"trainer.max_steps": 3, "model.learning_rate": 0.006})
        for mishap in ("SpoilLoss", "SpoilGradient"):
            add(mishap, callbacks(mishap, step=1, ranks=[last_rank]))
        if strategy in KILLED:
            root = tmp_path_factory.mktemp("killed")
            jobs.add(("dying", strategy), partial(die_while_saving, root, options(strategy)), here=True)
            add("killed", LAST, root=root, after=("dying", strategy))
        if strategy != "auto":
            add("moved", {"trainer.max_steps": 3})
    for strategy in ("deepspeed_stage_2", "deepspeed_stage_3"):
        half = options(strategy) | {"trainer.precision": "bf16-mixed"}
        for name, extra in (
            ("one step", {"trainer.max_steps": 1}),
            ("SpoilGradient", callbacks("SpoilGradient", step=1, ranks=[1])),
        ):
            jobs.add((name, f"bf16 {strategy}", 0), partial(run, tmp_path_factory.mktemp("run"), half | extra))
    return jobs


@pytest.mark.parametrize("strategy", ALL)
def test_sigterm_saves_says_why_and_resumes_exactly(runs, strategy):
    for stage, step in ((0, 2), (1, 6)):
        stopped = runs.by_rank(("terminated", strategy, stage))
        assert {rank.code for rank in stopped} == {143}
        assert f"Stopped by SIGTERM after step {step}" in stopped[0].printed
    resumed = runs["terminated", strategy, 2]
    assert resumed.folder.name == "version_0"
    assert_same(resumed, runs["unbroken", strategy, 0], tolerance=1e-6)


@pytest.mark.parametrize("strategy", ALL)
def test_lora_resumes_exactly(runs, strategy):
    assert "after step 3, from" in runs["lora", strategy, 1].printed
    assert_same(runs["lora", strategy, 1], runs["lora unbroken", strategy, 0], tolerance=1e-6)


@pytest.mark.parametrize("strategy", ALL)
def test_a_new_learning_rate_is_applied(runs, strategy):
    assert runs["faster", strategy, 1].series("train/lr") == pytest.approx([0.0003, 0.0012, 0.0018])


@pytest.mark.parametrize("strategy", KILLED)
def test_a_kill_while_saving_costs_only_the_steps_since_the_last_checkpoint(runs, strategy):
    resumed = runs["killed", strategy, 0]
    assert "after step 4, from" in resumed.printed
    assert_same(resumed, runs["unbroken", strategy, 0], tolerance=1e-6)
    assert [path.name for path in (resumed.folder / "checkpoints").iterdir()] == ["latest-step=8.ckpt"]


@pytest.mark.parametrize(
    ("strategy", "mishap"),
    [(s, m) for s in ALL for m in ("SpoilLoss", "SpoilGradient")]
    + [(f"bf16 deepspeed_stage_{stage}", "SpoilGradient") for stage in (2, 3)],
)
def test_a_non_finite_value_on_one_rank_stops_all_before_the_update(runs, tmp_path, strategy, mishap):
    ranks = runs.by_rank((mishap, strategy, 0))
    assert len({rank.error for rank in ranks}) == 1
    assert f"The {mishap[5:].lower()} is not finite at step 1" in ranks[0].error
    # The spoilt micro-batch's rows, or the whole step's. Oversampling may repeat one.
    assert ranks[0].error.count("thumbs.jsonl:") in ((2,) if mishap == "SpoilLoss" else (7, 8))
    weights = load_file(ranks[0].root / "at_the_stop" / "model.safetensors")
    one_step = runs["one step", strategy, 0]
    expected = one_step.weights
    if "bf16" in strategy:  # in the middle of a run DeepSpeed holds its fp32 weights rounded to nearest
        (checkpoint,) = one_step.folder.glob("checkpoints/*")
        exact = load_file(
            export(tmp_path / "exact", "--ckpt_path", checkpoint, "--dtype", "float32") / "model.safetensors"
        )
        expected = {name: weight.bfloat16().float() for name, weight in exact.items()}
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def test_a_ddp_checkpoint_resumes_on_another_number_of_devices(runs, options):
    resumed = run(runs["moved", "ddp", 0].root, options("auto") | LAST)
    expected = runs["unbroken", "auto", 0]
    torch.testing.assert_close(resumed.weights, expected.weights, rtol=0, atol=1e-5)


@pytest.mark.parametrize("strategy", MAIN[1:])
def test_a_sharded_checkpoint_on_one_device_resumes_or_says_what_to_run(runs, options, strategy):
    root = runs["moved", strategy, 0].root
    one = options("auto") | LAST
    assert "lit-align export --ckpt_path" in run(root, one).error
    resumed = (
        launch({"job": partial(run, root, one | {"trainer.strategy": strategy})}, 1)["job"][0]
        if "3" not in strategy
        else None
    )
    if strategy == "fsdp2":
        torch.testing.assert_close(resumed.weights, runs["unbroken", "auto", 0].weights, rtol=0, atol=1e-5)
    elif resumed:
        assert "Resume with --trainer.devices 2" in resumed.error


@pytest.mark.parametrize("strategy", ["auto", "deepspeed_stage_2"])
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, options, runs, strategy):
    mishap = callbacks("FillDisk", step=5, ranks=[int(strategy != "auto")])
    process = Process(["-m", "lit_align", *arguments(tmp_path / "run", options(strategy) | mishap)])
    assert process.wait() != 0
    assert "Is the disk full?" in process.output, process.output
    checkpoints = Run(tmp_path / "run", "").folder / "checkpoints"
    assert [path.name for path in checkpoints.glob("[!.]*")] == ["latest-step=4.ckpt"]
    if strategy == "auto":
        assert_same(run(tmp_path / "run", options(strategy) | LAST), runs["unbroken", strategy, 0], tolerance=1e-6)
    else:
        assert run(tmp_path / "run", options(strategy) | LAST | {"output": tmp_path / "out"}, "export").error is None
