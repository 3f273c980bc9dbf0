"""ZeRO-3 cuts its state into buffers of `sub_group_size`, whose default differs between releases."""

from functools import partial

import pytest
import torch

from tests import tiny
from tests.ranks import ZERO_3, run, write_rows


@pytest.mark.parametrize(("before", "after"), [(10**12, 1500), (1500, 4000)])
def test_zero_3_resumes_exactly_with_another_sub_group_size(before, after, llama, tmp_path, two_ranks):
    options = {
        "model.policy": llama,
        "model.optimizer": "adamw",
        "model.learning_rate": 1e-3,
        "data.train": write_rows(tmp_path / "rows.jsonl", tiny.thumbs(8, 8)),
        "data.val_fraction": 0,
        "data.batch_size": 2,
    }

    def fit(name, size, steps, **more):
        config = {"zero_optimization": ZERO_3["zero_optimization"] | {"sub_group_size": size}}
        strategy = {"class_path": "lit_align.strategies.DeepSpeed", "init_args": {"config": config}}
        settings = options | {"trainer.strategy": strategy, "trainer.max_steps": steps} | more
        return two_ranks.run(partial(run, tmp_path / name, settings))[0]

    fit("stopped", before, 2)
    resumed = fit("stopped", after, 4, ckpt_path="last")
    assert "after step 2, from" in resumed.printed, resumed.error
    torch.testing.assert_close(resumed.weights, fit("unbroken", before, 4).weights, rtol=0, atol=1e-6)
