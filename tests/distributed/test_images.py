"""A rank without an image keeps step with one that has some."""

from functools import partial

import pytest

from tests import vision
from tests.ranks import assert_same, run, write_rows


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The options of a run whose one step holds a single image, and that run in one process."""
    folder = tmp_path_factory.mktemp("images")
    options = {"model.policy": vision.save(folder / "base"), "model.loss": "KTO", "trainer.max_steps": 2}
    options |= {"data.train": write_rows(folder / "pairs.jsonl", vision.pairs(folder, 4, without=(1, 2, 3)))}
    options |= {"data.val_fraction": 0, "data.global_batch_size": 8, "data.batch_size": 2, "trainer.max_epochs": 2}
    return options, run(folder, options)


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"])
def test_it_trains_as_one_process_does(case, strategy, two_ranks, tmp_path):
    options, alone = case
    result, _ = two_ranks.run(partial(run, tmp_path, options | {"trainer.strategy": strategy, "trainer.devices": 2}))
    assert_same(result, alone)
