import gzip
import json
import math
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lit_align import AlignmentModule
from lit_align._core.errors import UserError
from lit_align._models.load import load_model
from lit_align._models.placement import Placement
from tests import tiny
from tests.ranks import ROOT, assert_same, run, run_arguments

pytest.importorskip("bitsandbytes")
TEXT = torch.tensor([[5, 9, 14, 20, 7, 7, 30]])


@pytest.mark.parametrize("quantize", ["4bit", "8bit"])
def test_qlora_trains_resumes_and_exports(tmp_path, quantize):
    policy = tiny.save(tmp_path / "model", hidden_size=64, intermediate_size=128, head_dim=16)
    data = tmp_path / "thumbs.jsonl.gz"
    data.write_bytes(gzip.compress("\n".join(map(json.dumps, tiny.thumbs(4, 20))).encode()))
    options = {"model.policy": policy, "model.quantize": quantize, "model.lora": {"r": 2}, "model.loss.beta": 0.5}
    options |= {"data.train": data, "trainer.accumulate_grad_batches": 2, "trainer.max_steps": 4}
    unbroken = run(tmp_path / "a", options)
    assert unbroken.error is None and "report failed" not in unbroken.printed
    assert all(map(math.isfinite, unbroken.logged.values()))
    assert unbroken.series("train/loss")[0] == pytest.approx(0.5, abs=0.01)
    assert all("lora_" in name for name in torch.load(*unbroken.folder.glob("checkpoints/*"))["state_dict"])

    run(tmp_path / "b", options | {"trainer.max_steps": 1})
    assert_same(run(tmp_path / "b", options | {"ckpt_path": "last"}), unbroken, tolerance=1e-6)

    (checkpoint,) = unbroken.folder.glob("checkpoints/*")
    assert (
        run_arguments(tmp_path, ["export", "--ckpt_path", checkpoint, "--output", tmp_path / "m", "--merge"]).code == 0
    )
    base = load_model(policy, quantize=quantize)
    untrained = base(TEXT).logits
    trained = PeftModel.from_pretrained(base, unbroken.folder / "model")(TEXT).logits
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    assert not hasattr(merged.config, "quantization_config")
    # 8-bit layers round their inputs too, which a merged model does not.
    assert (merged(TEXT).logits - trained).norm() < (1e-3 if quantize == "4bit" else 0.5) * (untrained - trained).norm()


@pytest.mark.parametrize(
    "change", [{"fsdp": True}, {"deepspeed": {"zero_optimization": {"stage": 3}}}, {"precision": "bf16-true"}]
)
def test_what_cannot_hold_quantized_weights_is_refused_before_loading(llama, change):
    module = AlignmentModule(llama, lora={}, quantize="4bit")
    with pytest.raises(UserError, match="(?i)quantize"):
        module._models.prepare(replace(Placement(), **change))
    assert module.policy is None


def test_a_model_that_is_stored_in_4_bits_is_not_sharded(llama, tmp_path):
    model = load_model(llama, quantize="4bit")
    model.save_pretrained(tmp_path)
    for policy in (tmp_path, model):
        models = AlignmentModule(policy, tokenizer=llama, lora={})._models
        models.prepare(Placement(fsdp=True))
        with pytest.raises(UserError, match="cannot be sharded"):
            models.load(None, None, [])


def test_in_8_bits_a_row_does_not_depend_on_the_others(llama):
    layer = load_model(llama, quantize="8bit").model.layers[0].mlp.up_proj
    rows = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
    rows[1, :16] = 50  # outliers
    torch.testing.assert_close(layer(rows)[:1], layer(rows[:1]), rtol=0, atol=1e-6)


def test_a_4_bit_weight_takes_the_bytes_that_the_docs_give(llama):
    weight = load_model(llama, quantize="4bit").model.layers[0].mlp.up_proj.weight
    each = (weight.nbytes + weight.quant_state.absmax.nbytes) / weight.quant_state.shape.numel()
    assert f"| QLoRA, 4-bit | {each:.2f} P" in (ROOT / "docs/distributed.md").read_text()
