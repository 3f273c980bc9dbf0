"""In bf16, every strategy validates and exports the same stochastically rounded weights, and trains as before."""

from functools import partial

import pytest
import torch

from tests import tiny
from tests.models.helpers import export, weights
from tests.models.test_export_is_what_was_judged import share_of_update
from tests.ranks import run, write_rows


@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"])
def test_a_small_update_is_validated_and_exported(strategy, two_ranks, tmp_path):
    base = tiny.save(tmp_path / "base")
    tiny.model().bfloat16().save_pretrained(base)
    options = {"model.policy": base, "model.loss": "DPO", "model.learning_rate": 3e-5, "model.lr_scheduler": "constant"}
    options |= {"model.optimizer": "adamw", "data.batch_size": 2, "report.prompts": 0, "report.require": "none"}
    options |= {"data.train": write_rows(tmp_path / "train.jsonl", tiny.pairs(12))}
    options |= {"data.val": write_rows(tmp_path / "val.jsonl", tiny.pairs(4, seed=1))}
    options |= {"trainer.strategy": strategy, "trainer.devices": 2, "trainer.precision": "bf16-mixed"}

    unbroken, _ = two_ranks.run(partial(run, tmp_path / "a", options | {"trainer.max_steps": 3}))
    for stage in ({"trainer.max_steps": 1}, {"trainer.max_steps": 3, "ckpt_path": "last"}):
        broken, _ = two_ranks.run(partial(run, tmp_path / "b", options | {"trainer.val_check_interval": 1} | stage))
    assert (unbroken.error, broken.error) == (None, None)
    torch.testing.assert_close(broken.weights, unbroken.weights, rtol=0, atol=0)

    unvalidated = options | {"trainer.max_steps": 3, "data.val": None, "data.val_fraction": 0}
    never, _ = two_ranks.run(partial(run, tmp_path / "never", unvalidated))
    assert not never.series("val/loss")
    torch.testing.assert_close(never.weights, unbroken.weights, rtol=0, atol=0)

    (checkpoint,) = unbroken.folder.glob("checkpoints/*")
    served = export(tmp_path / "served", "--ckpt_path", checkpoint)
    torch.testing.assert_close(weights(served), unbroken.weights, rtol=0, atol=0)
    exact = weights(export(tmp_path / "exact", "--ckpt_path", checkpoint, "--dtype", "float32"))
    assert share_of_update(weights(base), exact, unbroken.weights) == pytest.approx(1, abs=0.15)

    again = options | {"model.policy": served, "model.reference": base}
    validated, _ = two_ranks.run(partial(run, tmp_path / "c", again, "validate"))
    assert validated.series("val/logps/chosen") == unbroken.series("val/logps/chosen")[-1:]
