"""What saves memory or time leaves the weights as they are."""

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_align import AlignmentModule
from lit_align._core.errors import UserError
from lit_align._models import checkpointing, precision
from lit_align.losses import DPO
from tests import single, tiny


def weights_after(llama, precision="32-true", **options):
    module = AlignmentModule(llama, loss=DPO(), optimizer=torch.optim.SGD, learning_rate=0.5, **options)
    single.fit(module, tiny.pairs(16), max_steps=2, precision=precision)
    return module.policy


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize(("setting", "layers"), [(0.5, 1), ("offload", 2)])
def test_any_checkpointing_gives_the_plain_weights(llama, monkeypatch, setting, layers, lora):
    monkeypatch.setattr(checkpointing, "TILE", 50)
    policy = weights_after(llama, gradient_checkpointing=setting, lora=lora)
    assert sum(layer.gradient_checkpointing for layer in policy.get_decoder().layers) == layers
    torch.testing.assert_close(policy.state_dict(), weights_after(llama, lora=lora).state_dict(), rtol=0, atol=1e-5)


def test_lora_without_its_casts_gives_the_same_weights(llama, monkeypatch):
    without = weights_after(llama, "bf16-mixed", lora={"r": 2})
    monkeypatch.setattr(precision, "skip_input_casts", lambda _: None)
    plain = weights_after(llama, "bf16-mixed", lora={"r": 2})
    torch.testing.assert_close(without.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)


def test_settings_that_cannot_be_honoured_are_refused(llama):
    with pytest.raises(UserError, match="a share such as 0.5"):
        AlignmentModule(llama, gradient_checkpointing=2)
    with pytest.raises(UserError, match="Tensor parallelism"):
        single.fit(AlignmentModule(llama), tiny.pairs(4), strategy=ModelParallelStrategy(tensor_parallel_size=2))
