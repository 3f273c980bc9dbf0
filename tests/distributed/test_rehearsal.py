"""The largest pass is tried before step 1, and trying it changes no result."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from lit_align import AlignmentModule
from lit_align._lightning import memory
from lit_align.losses import DPO
from tests import tiny
from tests.ranks import assert_same, run, write_rows
from tests.single import fit


def rehearsed(root, options):
    with (
        patch.object(memory, "DEVICES", ("cpu",)),
        patch.object(memory, "rehearse", wraps=memory.rehearse) as spy,
    ):
        result = run(root, options)
    assert spy.call_count == 1
    return result


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"])
def test_a_rehearsal_changes_no_result(llama, tmp_path, two_ranks, strategy):
    options = {
        "model.policy": llama,
        "model.gradient_checkpointing": strategy != "ddp",
        "data.train": write_rows(tmp_path / "thumbs.jsonl", tiny.thumbs(8, 8)),
        "data.val_fraction": 0,
        "data.global_batch_size": 8,
        "data.batch_size": 2,
        "trainer.max_epochs": 1,
    }
    spread = two_ranks.run(partial(rehearsed, tmp_path / "two", options | {"trainer.strategy": strategy}))
    assert_same(spread[0], run(tmp_path / "one", options))


@pytest.mark.parametrize("data", [{"batch_size": 2}, {"global_batch_size": 4, "max_tokens": 120}])
def test_a_long_row_ends_the_job_before_step_1(monkeypatch, data):
    def run_out_of_memory(module, inputs):
        if torch.is_grad_enabled() and inputs[0].numel() > 300:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(memory, "DEVICES", ("cpu",))
    policy = tiny.model()
    policy.get_input_embeddings().register_forward_pre_hook(run_out_of_memory)
    rows = [*tiny.pairs(60), {"prompt": "a" * 350, "chosen": "b", "rejected": "c"}]
    module = AlignmentModule(policy, tokenizer=tiny.tokenizer(), loss=DPO())
    with pytest.raises(torch.OutOfMemoryError) as caught:
        fit(module, rows, data, max_epochs=1)
    assert module.global_step == 0
    assert "gradient_checkpointing" in caught.value.__notes__[0]
