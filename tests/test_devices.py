"""Faults that would show only on a GPU, shown without one."""

from unittest.mock import patch

import lightning as L
import pytest
import torch

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._lightning.memory import out_of_memory
from lit_align.losses import DPO, KTO
from tests import tiny
from tests.single import fit, trainer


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
