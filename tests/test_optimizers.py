"""The optimizer and its schedule, against torch's own on the same gradients."""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_align import AlignmentModule
from lit_align._core.errors import UserError
from lit_align.losses import DPO
from tests import tiny
from tests.ranks import run, write_rows
from tests.single import fit


def rates(llama, steps, **settings):
    module = AlignmentModule(llama, loss=DPO(), learning_rate=1e-3, **settings)
    return [step["lr"] * 1e3 for step in fit(module, tiny.pairs(1), max_steps=steps)]


def made(llama, **settings):
    module = AlignmentModule(llama, **settings)
    module.configure_model()
    return module.configure_optimizers()["optimizer"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup": 0}, [1, 1, 1, 1, 1, 1]),
        ({"warmup": 4}, [0.25, 0.5, 0.75, 1, 1, 1]),
        ({"warmup": 0.3, "lr_scheduler": "linear"}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup": 2, "lr_scheduler": "linear", "lr_floor": 0.2}, [0.5, 1, 1, 0.8, 0.6, 0.4]),
        (
            {"warmup": 0, "lr_scheduler": "cosine", "lr_floor": 0.1},
            [0.55 + 0.45 * math.cos(math.pi * step / 6) for step in range(6)],
        ),
    ],
)
def test_the_warmup_and_the_floor(llama, settings, expected):
    assert rates(llama, 6, **settings) == pytest.approx(expected)


def test_a_share_of_the_run_counts_optimizer_steps(llama):
    module = AlignmentModule(llama, loss=DPO(), learning_rate=1.0e-3, warmup=0.5, lr_scheduler="constant_with_warmup")
    steps = fit(module, tiny.pairs(6), {"batch_size": 1}, max_epochs=2, accumulate_grad_batches=2)
    assert [step["lr"] * 1e3 for step in steps] == pytest.approx([1 / 3, 2 / 3, 1, 1, 1, 1])


def test_weight_decay_shrinks_each_weight_by_the_rate_times_the_decay(llama):
    def trained(decay):
        module = AlignmentModule(llama, loss=DPO(), learning_rate=0.1, warmup=0, weight_decay=decay)
        fit(module, tiny.pairs(2), max_steps=1)
        return module.policy.state_dict()

    plain, decayed = trained(0), trained(0.5)
    for name, start in tiny.model().state_dict().items():
        torch.testing.assert_close(plain[name] - decayed[name], 0.05 * start)


@pytest.mark.parametrize(
    ("name", "kind"), [("AdamW", "AdamW"), ("adamw_torch", "AdamW"), ("sgd", "SGD"), ("adamw_8bit", "AdamW8bit")]
)
def test_a_short_name_brings_no_weight_decay_of_its_own(llama, name, kind):
    for decay in 0, 0.3:
        optimizer = made(llama, optimizer=name, weight_decay=decay)
        assert (type(optimizer).__name__, optimizer.param_groups[0]["weight_decay"]) == (kind, decay)


def test_a_class_keeps_its_weight_decay_and_says_so(llama, recwarn):
    assert made(llama, optimizer=torch.optim.AdamW, weight_decay=0.3).param_groups[0]["weight_decay"] == 0.3
    stated = partial(torch.optim.AdamW, weight_decay=0.01)
    assert made(llama, optimizer=stated).param_groups[0]["weight_decay"] == 0.01
    assert not [warning for warning in recwarn if "weight decay" in str(warning.message)]
    with pytest.warns(UserWarning, match="weight decay of 0.01"):
        assert made(llama, optimizer=torch.optim.AdamW).param_groups[0]["weight_decay"] == 0.01
    with pytest.raises(UserError, match="Set it in one place"):
        made(llama, optimizer=stated, weight_decay=0.3)


@pytest.mark.parametrize(
    ("name", "value"),
    [("warmup", -1), ("warmup", 2.5), ("warmup", math.nan), ("weight_decay", -1), ("lr_floor", 2), ("optimizer", "x")],
)
def test_bad_settings_are_named(llama, name, value):
    with pytest.raises(UserError, match=f"model.{name} "):
        AlignmentModule(llama, **{name: value})


@pytest.mark.parametrize("settings", [{"lr_floor": 0.1}, {"warmup": 3, "lr_scheduler": "constant"}])
def test_a_setting_that_the_schedule_does_not_use_is_refused(llama, settings):
    with pytest.raises(UserError, match=f"model.{next(iter(settings))} has no effect"):
        fit(AlignmentModule(llama, **settings), tiny.pairs(4), max_steps=1)


def test_a_schedule_reaches_its_floor_while_the_accumulation_changes(llama):
    module = AlignmentModule(llama, loss=DPO(), learning_rate=1e-3, lr_scheduler="linear", warmup=0, lr_floor=0.1)
    fit(module, tiny.pairs(10), {"batch_size": 2}, max_epochs=3, callbacks=[GradientAccumulationScheduler({1: 3})])
    assert module.global_step == 5 + 2 + 2
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-4)


def test_8_bit_adamw_follows_adamw_and_keeps_embeddings_in_32_bits():
    def trained(name):
        policy = tiny.model(intermediate_size=128)  # smaller tensors are never quantized
        module = AlignmentModule(policy, tokenizer=tiny.tokenizer(), loss=DPO(), learning_rate=1e-3, optimizer=name)
        losses = [step["loss"] for step in fit(module, tiny.pairs(4), max_steps=8)]
        return losses, module.policy.model, module.trainer.optimizers[0].state

    (expected, *_), (losses, model, state) = trained("adamw"), trained("adamw_8bit")
    assert losses == pytest.approx(expected, abs=0.01) and losses[-1] < 0.6
    assert state[model.layers[0].mlp.up_proj.weight]["state1"].dtype == torch.uint8
    assert state[model.embed_tokens.weight]["state1"].dtype == torch.float32


@pytest.fixture
def options(llama, tmp_path):
    data = {"data.train": write_rows(tmp_path / "pairs.jsonl", tiny.pairs(8)), "data.batch_size": 2}
    schedule = {"model.lr_scheduler": "constant_with_warmup", "model.warmup": 3, "model.learning_rate": 1e-3}
    return {"model.policy": llama, "model.loss": "DPO", "data.val_fraction": 0} | data | schedule


@pytest.mark.parametrize("name", ["adamw_8bit", "adafactor"])
def test_a_named_optimizer_resumes(options, tmp_path, name):
    options |= {"model.optimizer": name, "model.weight_decay": 0.1, "trainer.max_steps": 4}
    unbroken = run(tmp_path / "whole", options)
    run(tmp_path, options | {"trainer.max_steps": 2})
    torch.testing.assert_close(run(tmp_path, options | {"ckpt_path": "last"}).weights, unbroken.weights)


def test_what_the_restored_state_would_undo_cannot_change(options, tmp_path):
    options |= {"model.optimizer": "adamw", "model.lr_scheduler": "linear"}
    first = run(tmp_path, options | {"trainer.max_steps": 1})
    assert first.error is None and "weight decay of" not in first.printed
    for name, value in {"warmup": 5, "weight_decay": 0.1, "lr_floor": 0.1, "optimizer": "sgd"}.items():
        resumed = run(tmp_path, options | {"ckpt_path": "last", f"model.{name}": value, "trainer.max_steps": 2})
        assert f"model.{name} cannot change" in resumed.error
