"""Today's models train, resume and export on several ranks as they do in one process."""

import math
from functools import partial

import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_align import AlignmentModule
from lit_align.losses import DPO
from tests import families, single, tiny
from tests.models.helpers import export, weights
from tests.models.test_adapters import base_model
from tests.ranks import assert_same, run, write_rows

STRATEGIES = ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"]
CASES = {
    "qwen3_5": {},  # a hybrid, with a tower
    "gemma4": {"model.lora": {"r": 2}},  # two towers, with the layers that LoRA looks for
    "new tokens": {"model.lora": {"r": 2}, "model.chat_template": "chatml"},
}


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    """The options of a run of two steps, and that run in one process."""
    name, folder = request.param, tmp_path_factory.mktemp("case")
    policy = families.save(folder / "base", name) if name in families.FAMILIES else base_model(folder / "base")
    options = CASES[name] | {"model.policy": policy, "model.loss": "DPO", "trainer.max_steps": 2}
    options |= {"data.train": write_rows(folder / "pairs.jsonl", tiny.pairs(8)), "data.val_fraction": 0}
    options |= {"data.global_batch_size": 4, "data.max_tokens": 4096}
    return options, run(folder, options)


@pytest.mark.parametrize(
    ("case", "strategy"),
    [(name, strategy) for name in CASES for strategy in (STRATEGIES if name == "qwen3_5" else STRATEGIES[2:])],
    indirect=["case"],
    scope="module",
)
def test_it_trains_resumes_and_exports_as_one_process_does(case, strategy, two_ranks, tmp_path):
    options, alone = case
    options = options | {"trainer.strategy": strategy, "trainer.devices": 2}
    for stage in ({"trainer.max_steps": 1}, {"ckpt_path": "last"}):
        result, _ = two_ranks.run(partial(run, tmp_path, options | stage))
        assert result.error is None and "report failed" not in result.printed, result.error
    assert "after step 1, from" in result.printed
    assert_same(result, alone)
    (checkpoint,) = result.folder.glob("checkpoints/*")
    torch.testing.assert_close(weights(export(tmp_path / "out", "--ckpt_path", checkpoint)), result.weights)


def frozen_dtypes(policy, lora):
    """Train under FSDP2 in bf16-mixed. Return the losses, and the dtypes of the weights that train and do not."""
    module = AlignmentModule(policy, loss=DPO(), lora=lora, learning_rate=1e-2)
    options = {"strategy": ModelParallelStrategy(), "devices": 2, "precision": "bf16-mixed", "max_epochs": 2}
    steps = single.fit(module, tiny.pairs(4), {"batch_size": 2}, **options)
    return [step["loss"] for step in steps], {(weight.requires_grad, weight.dtype) for weight in module.parameters()}


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=str)
def test_fsdp2_holds_frozen_weights_in_the_compute_dtype(llama, lora, two_ranks):
    (losses, dtypes), _ = two_ranks.run(partial(frozen_dtypes, llama, lora))
    assert dtypes == {(True, torch.float32), (False, torch.bfloat16)}
    assert losses[0] == pytest.approx(math.log(2)) and losses[1] < losses[0]
