"""Faults that would show only on a GPU, shown without one."""

from functools import partial
from unittest.mock import patch

import lightning as L
import pytest
import torch

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._lightning.memory import FreeAtTheEnd, out_of_memory
from lit_align.losses import DPO, KTO
from tests import tiny
from tests.ranks import launch
from tests.single import QUIET, fit, trainer


class Buffered(KTO):
    def __init__(self):
        super().__init__(kl_from="previous_step", kl_estimate="adaptive")
        self.register_buffer("scale", torch.ones(1), persistent=False)

    def forward(self, *arguments):
        return self.scale * super().forward(*arguments)


def whole_life(llama, folder, loss, moved):
    """Train and validate, then resume with the stored cache. Returns the last log, and where the weights are."""
    from tests import elsewhere

    with patch("datasets.config.HF_DATASETS_CACHE", folder), elsewhere.active():
        for steps in (2, 4):
            module = AlignmentModule(
                llama, loss=loss(), cache_reference=True, optimizer=torch.optim.SGD, learning_rate=0.5
            )
            where = {"strategy": elsewhere.ParametersOnly()} if moved else {"accelerator": "cpu"}
            options = {"num_sanity_val_steps": 0, "inference_mode": False, "callbacks": [FreeAtTheEnd()] * (steps == 4)}
            run = L.Trainer(max_steps=steps, **QUIET, **where, **options)
            data = PreferenceDataModule(tiny.pairs(4), val=tiny.pairs(2, 1), batch_size=2 if loss is DPO else 4)
            run.fit(module, data, ckpt_path=folder / "a.ckpt" if steps == 4 else None)
            if steps == 2:
                run.save_checkpoint(folder / "a.ckpt")
        assert module._scoring.scorer.chunked
        logged = {name: value.item() for name, value in run.callback_metrics.items() if "second" not in name}
        return logged, {(p.device.type, p.numel()) for p in module.parameters()}


@pytest.fixture(scope="module")
def lives(llama, tmp_path_factory):
    jobs = {
        (loss, moved): partial(whole_life, llama, tmp_path_factory.mktemp("life"), loss, moved)
        for loss in (DPO, Buffered)
        for moved in (False, True)
    }
    return {name: result for name, (result,) in launch(jobs, 1).items()}


@pytest.mark.parametrize("loss", [DPO, Buffered])
def test_nothing_of_ours_waits_for_a_strategy_to_move_it(lives, loss):
    assert not hasattr(lives[loss, True], "error"), lives[loss, True].error
    (logged, left), (expected, _) = lives[loss, True], lives[loss, False]
    assert logged == pytest.approx(expected, abs=1e-5) and abs(logged["val/rewards/chosen"]) > 1e-3
    assert left == {("elsewhere", 0)}, "the weights are freed where they are, and never reach the host"


def test_a_stored_cache_loads_while_new_tensors_land_on_another_device(llama, tmp_path, monkeypatch):
    """As they do inside `zero.Init`."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    first = AlignmentModule(llama, cache_reference=True)
    data = PreferenceDataModule(tiny.thumbs(2, 2), val_fraction=0)
    trainer(max_steps=1).fit(first, data)
    models = AlignmentModule(llama, cache_reference=True)._models
    models.prepare(first._models.placement)
    with torch.device("meta"):
        assert not models.reference.needs_model([data.splits["train"]])


@pytest.mark.parametrize(("loss", "lora"), [(KTO, None), (DPO, None), (DPO, {"r": 8})], ids=str)
def test_bf16_updates_follow_fp32_ones_in_direction_and_size(llama, loss, lora):
    updates = []
    for precision in ("32-true", "bf16-mixed"):
        module = AlignmentModule(llama, loss=loss(), lora=lora, optimizer=torch.optim.SGD, learning_rate=0.05)
        weights = []

        def note(_, module, weights=weights):
            weights.append(torch.cat([value.flatten() for value in module.state_dict().values()]))

        noting = L.pytorch.callbacks.LambdaCallback(on_train_start=note, on_train_end=note)
        fit(module, tiny.pairs(16), max_steps=6, precision=precision, callbacks=[noting])
        updates.append(weights[1] - weights[0])
    assert torch.cosine_similarity(*updates, dim=0) > 0.995
    assert updates[1].norm().item() == pytest.approx(updates[0].norm().item(), rel=0.02)


def test_running_out_of_memory_names_what_is_left_to_change(llama):
    module = AlignmentModule(llama, gradient_checkpointing=True)
    fails = patch.object(AlignmentModule, "compute_loss", side_effect=torch.OutOfMemoryError("CUDA out of memory."))
    with fails, pytest.raises(torch.OutOfMemoryError) as raised:
        fit(module, tiny.thumbs(2, 2), max_steps=1)
    message = out_of_memory(raised.value)
    assert message.index("1. set data.max_tokens") < message.index("2. model.cache_reference") < message.index("lora")
    assert "gradient_checkpointing" not in message and out_of_memory(RuntimeError("other")) is None
