"""What saves memory or time leaves the weights as they are."""

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_align import AlignmentModule
from lit_align._core.errors import UserError
from lit_align._models import checkpointing, inference, precision
from lit_align._scoring import Scorer, norms, varlen
from lit_align.losses import DPO
from tests import families, flash, single, tiny
from tests.scoring.cases import requests, with_gradients

CPU = torch.device("cpu")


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


def test_sinks_in_the_varlen_kernel_give_the_plain_gradients():
    model = families.FAMILIES["gpt_oss"]()
    checkpointing.enable(model.train(), True, sharded=False)
    with flash.on_the_cpu():
        assert varlen.disagreement(CPU, torch.bfloat16, with_sinks=True) is None
        got = with_gradients(Scorer(CPU, packed=True, varlen=True), model, *requests())
    torch.testing.assert_close(got, with_gradients(Scorer(CPU), model, *requests()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("family", "fuses"), [("qwen3", True), ("gpt_oss", True), ("gemma3", False)])
def test_fused_norms_give_the_plain_gradients_and_leave_no_trace(monkeypatch, family, fuses):
    model, kernel, calls = families.FAMILIES[family](), torch.nn.functional.rms_norm, []
    checkpointing.enable(model.train(), True, sharded=False)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += torch.linspace(-0.3, 0.3, len(weight))
    norms.kinds(model.modules())  # it tries each class once
    monkeypatch.setattr(torch.nn.functional, "rms_norm", lambda *given: calls.append(1) or kernel(*given))
    with flash.on_the_cpu():
        got = with_gradients(Scorer(CPU, packed=True, varlen=True), model, *requests())
    assert bool(calls) == fuses
    calls.clear()
    torch.testing.assert_close(got, with_gradients(Scorer(CPU), model, *requests()), rtol=1e-4, atol=1e-4)
    assert not calls


def test_experts_follow_autocast(monkeypatch):
    model, product, dtypes = families.FAMILIES["qwen3_moe"](), torch.nn.functional.grouped_mm, set()
    model.set_experts_implementation("grouped_mm")

    def noted(rows, weights, **options):
        dtypes.add(weights.dtype)
        return product(rows, weights, **options)

    expected, _ = with_gradients(Scorer(CPU), model, *requests())
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", noted)
    with torch.autocast("cpu", torch.bfloat16):
        logps, _ = with_gradients(Scorer(CPU, packed=True), model, *requests())
    assert dtypes == {torch.bfloat16}
    torch.testing.assert_close(logps, expected, rtol=0.02, atol=0.05)


def test_a_model_too_large_for_one_gpu_takes_the_others(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (12_000_000_000, None))
    gpu = torch.device("cuda", 0)
    assert inference.spread(9e9, gpu) is None
    assert inference.spread(15e9, gpu) == {0: 1e10, 1: 1e10} and inference.shortage(15e9, gpu) is None
    assert inference.shortage(25e9, gpu) == "the whole model needs about 30.0 GB, and the GPUs have 24.0 GB free"
