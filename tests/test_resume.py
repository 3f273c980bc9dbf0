"""Resuming in one process, from whichever hook saved the checkpoint."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_align import AlignmentModule
from lit_align.losses import KTO
from tests import tiny
from tests.ranks import run, write_rows
from tests.single import fit

ROWS = tiny.thumbs(14, 8)


@pytest.mark.parametrize(
    "when",
    [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}],
    ids=["batch end", "epoch end", "validation end"],
)
@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 5, "limit_train_batches": 4}], ids=str)
def test_every_checkpoint_of_a_stock_trainer_resumes_exactly(llama, tmp_path, when, limit):
    def train(**options):
        # This schedule makes Lightning build the loader before it reads the checkpoint.
        module = AlignmentModule(llama, loss=KTO(kl_from="previous_step"), learning_rate=0.02, lr_scheduler="linear")
        data = {"batch_size": 4, "val": tiny.thumbs(1, 1, seed=1)}
        steps = fit(module, ROWS, data, accumulate_grad_batches=2, val_check_interval=3, **limit, **options)
        return module.state_dict(), [(step["epoch"], step["lr"], round(step["logps/chosen"], 3)) for step in steps]

    saver = ModelCheckpoint(tmp_path, save_top_k=-1, **when)
    weights, steps = train(callbacks=[saver], enable_checkpointing=True)
    checkpoints = sorted(tmp_path.glob("*.ckpt"))
    assert len(checkpoints) >= 2
    for path in checkpoints:
        resumed_weights, resumed_steps = train(ckpt_path=path)
        assert resumed_steps == steps[torch.load(path)["global_step"] :], path.name
        torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=1e-6)


@pytest.fixture
def options(llama, tmp_path):
    options = {"model.policy": llama, "data.train": write_rows(tmp_path / "rows.jsonl", ROWS), "ckpt_path": "last"}
    assert run(tmp_path, options | {"trainer.max_steps": 1}).error is None
    return options | {"trainer.max_steps": 3}


def test_overrides_are_applied(tmp_path, options):
    (checkpoint,) = tmp_path.glob("lightning_logs/version_0/checkpoints/*")
    before = (checkpoint.parent.parent / "metrics.csv").read_text()
    changes = {"ckpt_path": checkpoint, "model.learning_rate": 0.01}
    slow, sharp = (run(tmp_path, options | changes | {"model.loss.beta": beta}).logged for beta in (0.1, 0.2))
    assert [slow[step, "train/lr"] for step in range(3)] == pytest.approx([0.05, 0.01, 0.01])
    assert sharp[1, "train/rewards/chosen"] == pytest.approx(2 * slow[1, "train/rewards/chosen"])
    assert (checkpoint.parent.parent / "metrics.csv").read_text() == before


def test_or_refused_with_nothing_lost(tmp_path, options):
    folder = tmp_path / "lightning_logs/version_0"
    before = {name: (folder / name).read_bytes() for name in ("metrics.csv", "config.yaml", "model/model.safetensors")}
    other = tiny.save(tmp_path / "other", seed=1)
    for change, message in [
        ({"model.policy": other}, "The policy is not the one"),
        ({"model.reference": other}, "The reference is not the one"),
        ({"model.lora": {"r": 2}}, "model.lora cannot change"),
        ({"model.optimizer.momentum": 0.9}, "model.optimizer cannot change"),
        ({"model.optimizer": None}, "model.optimizer cannot change"),
        ({"model.lr_scheduler": "linear"}, "model.lr_scheduler cannot change"),
        ({"data.train": write_rows(tmp_path / "fewer.jsonl", ROWS[1:])}, "training data has changed"),
        ({"data.balance": "none"}, "only for data.balance=oversample"),
        ({"seed_everything": 5}, "seed_everything=0"),
        ({"data.batch_size": 3}, "accumulate_grad_batches to 8"),
    ]:
        assert message in run(tmp_path, options | change).error, change
    assert {name: (folder / name).read_bytes() for name in before} == before
    assert len(run(tmp_path, options).series("train/loss")) == 3


def test_a_finished_run_that_is_requeued_only_exports_again(tmp_path, options):
    finished = run(tmp_path, options)
    weights, logged = {name: tensor.clone() for name, tensor in finished.weights.items()}, finished.logged
    (finished.folder / "model/model.safetensors").unlink()
    again = run(tmp_path, options)
    assert again.logged == logged and again.folder.name == "version_0"
    torch.testing.assert_close(again.weights, weights, rtol=0, atol=0)


def test_evaluating_in_between_does_not_hide_the_run(tmp_path, options):
    assert run(tmp_path, options, "validate").error is None
    assert "after step 1, from" in run(tmp_path, options).printed
