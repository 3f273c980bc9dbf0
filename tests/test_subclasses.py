"""The module in other people's hands: subclassed, held by another module, and with the rest of Lightning."""

import math
from fractions import Fraction
from functools import partial

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align.losses import BCO, DPO
from tests import tiny
from tests.single import History, fit, trainer

TEXT = torch.tensor([[5, 9, 14, 20, 7, 7, 30]])
SGD = {"optimizer": torch.optim.SGD, "learning_rate": 0.1, "lr_scheduler": "constant"}
PAIRS = tiny.pairs(8)


def without_clock(steps):
    return [{name: value for name, value in step.items() if name != "tokens_per_second"} for step in steps]


class Doubled(AlignmentModule):
    def compute_loss(self, batch):
        self.score(batch)  # scored twice, and counted once
        return 2 * super().compute_loss(batch)


class ByHand(AlignmentModule):
    def compute_loss(self, batch):
        scores = self.score(batch)
        return -2 * torch.nn.functional.logsigmoid(0.1 * (scores.chosen.log_ratio - scores.rejected.log_ratio)).mean()


class OwnStep(AlignmentModule):
    def training_step(self, batch, batch_idx):
        return {"loss": 2 * self.compute_loss(batch)}


@pytest.mark.parametrize("subclass", [Doubled, ByHand, OwnStep])
def test_a_subclasses_loss_is_trained_on_and_logged(llama, subclass):
    """Twice the loss is twice the learning rate."""
    ours, theirs = (
        AlignmentModule(llama, loss=DPO(), anchor=0, **SGD | {"learning_rate": 0.2}),
        subclass(llama, loss=DPO(), anchor=0 if subclass is OwnStep else None, **SGD),
    )
    expected, got = (fit(m, PAIRS, {"batch_size": 2}, max_epochs=2, accumulate_grad_batches=2) for m in (ours, theirs))
    torch.testing.assert_close(theirs.state_dict(), ours.state_dict())
    for step, plain in zip(without_clock(got), without_clock(expected), strict=True):
        twice = {"loss": 2 * plain["loss"], "grad_norm": 2 * plain["grad_norm"], "lr": 0.1}
        assert step == pytest.approx(plain | twice, rel=1e-4, abs=1e-5) and step["count/chosen"] == 4


def test_an_anchor_that_a_subclasses_loss_would_leave_out_is_refused(llama):
    assert "anchor" in fit(Doubled(llama, loss=DPO(), anchor=0.01), PAIRS, max_steps=1)[0]
    with pytest.raises(ValueError, match="model.anchor"):
        fit(ByHand(llama, loss=DPO(), anchor=0.01), PAIRS, max_steps=1)


class Overriding(AlignmentModule):
    def __init__(self, policy, alpha=0.5, **options):
        super().__init__(policy, **options)
        self.save_hyperparameters()

    def configure_callbacks(self):
        return []

    def on_fit_start(self):
        pass

    def on_train_start(self):
        pass

    def on_validation_epoch_end(self):
        pass


def test_a_subclass_with_its_own_hyperparameters_and_hooks(llama, tmp_path):
    module = Overriding(llama, 0.25, loss=DPO(0.3), optimizer=lambda parameters: torch.optim.SGD(parameters))
    run = trainer(max_steps=1)
    run.fit(module, PreferenceDataModule(PAIRS, val=PAIRS))
    assert run.callback_metrics["train/loss"] == pytest.approx(math.log(2)) and "val/loss" in run.callback_metrics
    module.save_pretrained(tmp_path / "out")
    run.save_checkpoint(tmp_path / "a.ckpt")
    loaded = Overriding.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    assert (loaded.hparams.alpha, loaded.loss.beta) == (0.25, 0.3)
    loaded.policy.lm_head.weight.data[5] = torch.nan
    with pytest.raises(UserError, match="loss is not finite at step 0"):
        fit(loaded, PAIRS, max_steps=1)


class PassesUp(DPO):
    def __init__(self, scale=1.0, **kwargs):
        super().__init__(label_smoothing=0.25, **kwargs)
        self.factor = scale


class PassesAll(PassesUp):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize("loss", [PassesUp, PassesAll])
def test_a_custom_loss_reloads_with_all_its_arguments(llama, tmp_path, loss):
    run = trainer(max_steps=1)
    run.fit(AlignmentModule(llama, loss=loss(3.0, beta=0.5)), PreferenceDataModule(PAIRS))
    run.save_checkpoint(tmp_path / "a.ckpt")
    loaded = AlignmentModule.load_from_checkpoint(tmp_path / "a.ckpt").loss
    assert (type(loaded), loaded.factor, loaded.beta, loaded.label_smoothing) == (loss, 3.0, 0.5, 0.25)


@pytest.mark.parametrize("schedule", ["constant", "linear"])
@pytest.mark.parametrize("as_callback", [False, True])
def test_training_goes_on_at_the_rate_that_lr_find_suggests(llama, tmp_path, as_callback, schedule):
    def new(rate):
        return AlignmentModule(llama, loss=DPO(), **SGD | {"learning_rate": rate, "lr_scheduler": schedule})

    module, history, data = new(0.003), History(), PreferenceDataModule(PAIRS, batch_size=2, val_fraction=0)
    finder = [LearningRateFinder(1e-4, 1e-1, 14)] * as_callback
    run = trainer(max_epochs=4, logger=history, log_every_n_steps=1, callbacks=finder, default_root_dir=tmp_path)
    found = None if as_callback else Tuner(run).lr_find(module, data, min_lr=1e-4, max_lr=1e-1, num_training=14)
    run.fit(module, data)
    suggestion = (found or finder[0].optimal_lr).suggestion()
    assert module.learning_rate == suggestion != 0.003
    plain = new(suggestion)
    expected = fit(plain, PAIRS, {"batch_size": 2}, max_epochs=4)
    assert [step["lr"] for step in history.steps] == pytest.approx([step["lr"] for step in expected])
    torch.testing.assert_close(module.state_dict(), plain.state_dict())


def test_each_group_keeps_its_own_rate_also_when_resumed(llama, tmp_path):
    def optimizer(parameters):
        return torch.optim.SGD([{"params": parameters[:1], "lr": 0.5}, {"params": parameters[1:], "lr": 0.01}])

    for steps, rate, path in ((1, 0.1, None), (2, 0.2, tmp_path / "a.ckpt")):
        run = trainer(max_steps=steps)
        module = AlignmentModule(llama, optimizer=optimizer, learning_rate=rate, lr_scheduler="constant")
        run.fit(module, PreferenceDataModule(PAIRS), ckpt_path=path)
        run.save_checkpoint(tmp_path / "a.ckpt")
        assert [group["lr"] for group in run.optimizers[0].param_groups] == [0.5, 0.01]


class Host(L.LightningModule):
    def __init__(self, policy):
        super().__init__()
        self.align = AlignmentModule(policy, loss=BCO(0.5))

    def configure_model(self):
        self.align.configure_model()

    def training_step(self, batch, _):
        return self.align.compute_loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=0.1)


def test_a_host_resumes_with_the_running_mean_and_checks_the_models(llama, tmp_path):
    def train(steps, policy=llama, path=None):
        host, run = Host(policy), trainer(max_steps=steps)
        run.fit(host, PreferenceDataModule(tiny.thumbs(9, 3), batch_size=4, val_fraction=0), ckpt_path=path)
        run.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return host.state_dict()

    train(3)
    torch.testing.assert_close(train(6, path=tmp_path / "3.ckpt"), train(6), rtol=0, atol=1e-6)
    with pytest.raises(UserError, match="The policy is not the one"):
        train(6, tiny.save(tmp_path / "other", seed=1), tmp_path / "3.ckpt")


class Delegating(Host):
    def __init__(self, policy, second=None):
        super().__init__(policy)
        self.second = second

    def configure_model(self):
        for module in self.children():
            module.configure_model()

    def validation_step(self, batch, batch_idx):
        for module in self.children():
            module.validation_step(batch, batch_idx)


def test_a_host_that_delegates_validation_logs_what_the_module_alone_does(llama, tmp_path):
    def validated(module):
        data = PreferenceDataModule(val=tiny.thumbs(5, 4), batch_size=2)
        return trainer().validate(module, data, verbose=False)[0]

    other = tiny.save(tmp_path, seed=1)
    first, second = (validated(AlignmentModule(policy, loss=BCO(0.5))) for policy in (llama, other))
    assert "val/loss" in first and validated(Delegating(llama)) == first
    both = validated(Delegating(llama, AlignmentModule(other, loss=BCO(0.5))))
    for attribute, expected in (("align", first), ("second", second)):
        assert {name: both[name.replace("val", f"val/{attribute}", 1)] for name in expected} == expected


def test_overfit_batches_repeats_one_batch(llama):
    module = AlignmentModule(llama, loss=DPO(), **SGD | {"learning_rate": 0})
    steps = fit(module, PAIRS, {"batch_size": 2, "val": PAIRS}, max_epochs=3, overfit_batches=1)
    assert len(steps) == 3 and len({step["logps/chosen"] for step in steps}) == 1


class Unusual(L.Callback):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["mine"] = Fraction(1, 3)


@pytest.mark.parametrize("case", ["AsyncCheckpointIO", "weights_only=False"])
def test_other_ways_to_save_and_load_resume(llama, tmp_path, case):
    def train(**options):
        module, saver = (
            AlignmentModule(llama, **SGD),
            ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1),
        )
        extra = (
            {"plugins": [AsyncCheckpointIO()], "callbacks": [saver]}
            if "IO" in case
            else {"callbacks": [saver, Unusual()]}
        )
        run = trainer(max_steps=3, enable_checkpointing=True, **extra)
        run.fit(module, PreferenceDataModule(PAIRS), weights_only="IO" in case, **options)
        return module.state_dict()

    unbroken = train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["step=1.ckpt", "step=2.ckpt", "step=3.ckpt"]
    torch.testing.assert_close(train(ckpt_path=tmp_path / "step=1.ckpt"), unbroken, rtol=0, atol=0)


def test_a_lora_config_is_its_settings(llama, tmp_path):
    modules = [AlignmentModule(llama, lora=kind(r=2, target_modules=["q_proj"]), **SGD) for kind in (dict, LoraConfig)]
    for module in modules:
        run = trainer(max_steps=2)
        run.fit(module, PreferenceDataModule(PAIRS))
    run.save_checkpoint(tmp_path / "a.ckpt")
    loaded = AlignmentModule.load_from_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), modules[0].state_dict())


def test_a_users_fused_adamw_is_clipped_in_mixed_precision(llama):
    results = []
    for optimizer in (None, partial(torch.optim.AdamW, fused=True, weight_decay=0)):
        module = AlignmentModule(llama, optimizer=optimizer, learning_rate=0.01)
        fit(module, PAIRS, max_steps=2, precision="bf16-mixed", gradient_clip_val=0.1)
        results.append(module.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [None, {"r": 2}])
def test_a_compiled_policy_exports_under_its_own_names(llama, tmp_path, lora):
    model = AutoModelForCausalLM.from_pretrained(llama)
    module = AlignmentModule(torch.compile(model, backend="eager"), lora=lora, **SGD)
    with torch.compiler.set_stance("force_eager"):
        fit(module, PAIRS, max_steps=2)
        module.save_pretrained(tmp_path)
        base, expected = AutoModelForCausalLM.from_pretrained(llama), module.policy(TEXT).logits
    assert not torch.allclose(base(TEXT).logits, expected, atol=1e-4)
    loaded = PeftModel.from_pretrained(base, tmp_path) if lora else AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(TEXT).logits, expected)


def test_one_trainer_runs_one_module_after_another(llama):
    run, data = trainer(), PreferenceDataModule(val=tiny.pairs(3))
    logged = [run.validate(AlignmentModule(llama, loss=loss), data, verbose=False)[0] for loss in (None, DPO())]
    assert [metrics["val/loss"] for metrics in logged] == pytest.approx([0.5, math.log(2)], abs=1e-5)
