"""The module in other people's code, on two ranks."""

from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lit_align import AlignmentModule, PreferenceDataModule, collate
from lit_align._core.errors import UserError
from lit_align.losses import DPO
from tests import tiny
from tests.distributed.test_cases import assert_same_outcome, outcome, sgd_module, stock_trainer


def built_early(llama, folder, strategy, lora):
    module = sgd_module(llama, loss=DPO(), lora=lora)
    if lora:
        module.configure_model()
    else:
        module = AlignmentModule.load_from_checkpoint(folder.parent / "start.ckpt", optimizer=torch.optim.SGD)
    trainer = stock_trainer(strategy)
    trainer.fit(module, PreferenceDataModule(tiny.pairs(8), val_fraction=0, batch_size=4 // trainer.world_size))
    result = outcome(trainer, module, folder)
    if strategy == "fsdp2":
        with pytest.raises(UserError, match="sharded by FSDP2 over 2 devices"):
            stock_trainer("ddp").validate(module, PreferenceDataModule(val=tiny.pairs(2)))
    return result


@pytest.mark.parametrize(("strategy", "lora"), [("fsdp2", None), ("fsdp2", {"r": 2}), ("zero3", None)], ids=str)
def test_a_module_that_was_loaded_before_fit_equals_one_process(two_ranks, llama, tmp_path, strategy, lora):
    first = stock_trainer("auto")
    first.fit(sgd_module(llama, loss=DPO()), PreferenceDataModule(tiny.pairs(8, seed=1), val_fraction=0))
    first.save_checkpoint(tmp_path / "start.ckpt")
    got = two_ranks.run(partial(built_early, llama, tmp_path / "two", strategy, lora))[0]
    assert_same_outcome(got, built_early(llama, tmp_path / "one", "auto", lora))


class Own(L.LightningDataModule):
    """Lightning spreads these rows over the ranks, and repeats one of the five validation rows.

    An epoch's five batches do not fill its last step.
    """

    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def train_dataloader(self):
        rows, sampler = tiny.token_pairs(18), None
        if self.trainer.world_size > 1:
            sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
        return DataLoader(rows, self.batch_size, sampler=sampler, collate_fn=collate)

    def val_dataloader(self):
        return {name: DataLoader(tiny.token_pairs(n, n), 2, collate_fn=collate) for name, n in (("a", 5), ("b", 1))}


def with_own_data(llama, folder, strategy):
    module, trainer = sgd_module(llama, loss=DPO()), stock_trainer(strategy, accumulate_grad_batches=2)
    trainer.fit(module, Own(4 // trainer.world_size))
    assert trainer.global_step == 6
    return outcome(trainer, module, folder)


@pytest.mark.parametrize("strategy", ["ddp", "zero1", "zero2", "zero3", "fsdp2"])
def test_dpo_on_a_users_loader_equals_one_process(two_ranks, llama, tmp_path, strategy):
    expected = with_own_data(llama, tmp_path / "one", "auto")
    assert (expected[1]["val/a/count/chosen"], expected[1]["val/count/chosen"]) == (5, 6)
    assert_same_outcome(two_ranks.run(partial(with_own_data, llama, tmp_path / "two", strategy))[0], expected)


def with_batches(llama, folder, strategy, loss, by_rank):
    """`by_rank` holds each rank's batches, as row numbers. Even rows are desirable."""
    module, trainer = sgd_module(llama, loss=loss), stock_trainer(strategy, use_distributed_sampler=False)
    rows = tiny.token_pairs(8) if loss else tiny.token_thumbs(8)
    batches = by_rank[trainer.global_rank] if trainer.world_size > 1 else [a + b for a, b in zip(*by_rank, strict=True)]
    loader = DataLoader([[rows[i] for i in batch] for batch in batches], batch_size=1, collate_fn=lambda b: collate(*b))
    try:
        trainer.fit(module, loader, loader)
    except UserError as error:
        return str(error)
    return outcome(trainer, module, folder)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp2"])
def test_ranks_with_unequal_rows_one_label_or_none(two_ranks, llama, tmp_path, strategy):
    by_rank = [[[0, 2, 4], [6], [0, 1]], [[1], [3, 5], []]]
    got = two_ranks.run(partial(with_batches, llama, tmp_path / "dpo", strategy, DPO(), by_rank))[0]
    assert_same_outcome(got, with_batches(llama, tmp_path / "one", "auto", DPO(), by_rank))
    first, second = two_ranks.run(partial(with_batches, llama, tmp_path / "kto", strategy, None, by_rank))
    assert first[1] == second[1] and (first[1]["val/count/chosen"], first[1]["val/count/rejected"]) == (5, 4)
    assert first[1]["val/rewards/margins"] > 0


def test_ranks_with_unequally_many_batches_are_refused(two_ranks, llama, tmp_path):
    errors = two_ranks.run(partial(with_batches, llama, tmp_path, "ddp", None, [[[0], [1]], [[2]]]))
    assert all("The ranks have 2, 1 " in error for error in errors)
