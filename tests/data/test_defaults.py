"""Where the user sets nothing, a prompt's pairs stay together, and no pass is larger than the default budget."""

from itertools import groupby

import pytest
import torch

from lit_align import AlignmentModule, PreferenceDataModule, datamodule
from lit_align._data.batches import batching
from lit_align.losses import DPO
from tests import single, tiny


def runs_of_prompts(llama, rows, **settings):
    data = PreferenceDataModule(rows, val_fraction=0, spec=AlignmentModule(llama, loss=DPO()).batch_spec, **settings)
    return len(list(groupby(row.prompt.key for batch in data.train_dataloader() for row in batch.rows)))


def test_a_prompts_rows_stay_together_unless_it_has_very_many(llama):
    def rows(prompts):
        return [row | {"prompt": str(at % prompts)} for at, row in enumerate(tiny.pairs(80))]

    assert runs_of_prompts(llama, rows(20)) == 20
    assert runs_of_prompts(llama, rows(20), group_by_prompt=False) > 60
    assert runs_of_prompts(llama, rows(2)) > 20
    assert runs_of_prompts(llama, rows(2), group_by_prompt=True) == 2


@pytest.mark.parametrize(
    ("budget", "data", "options", "applies"),
    [
        (250, {}, {}, True),
        (8192, {}, {}, False),
        (250, {"batch_size": 8}, {}, False),
        (250, {}, {"accumulate_grad_batches": 2}, False),
    ],
)
def test_the_default_budget_changes_the_passes_alone(llama, monkeypatch, budget, data, options, applies):
    for owner in (batching, datamodule):
        monkeypatch.setattr(owner, "MAX_TOKENS", budget)
    modules = [AlignmentModule(llama, loss=DPO(), optimizer=torch.optim.SGD, learning_rate=0.5) for _ in range(2)]
    for module, given in zip(modules, (data, {"batch_size": 8}), strict=True):
        single.fit(module, tiny.pairs(16), given, max_epochs=1, **options)
    assert modules[0].trainer.datamodule.max_tokens == (budget if applies else None)
    assert (modules[0].trainer.accumulate_grad_batches > options.get("accumulate_grad_batches", 1)) == applies
    torch.testing.assert_close(*(module.policy.state_dict() for module in modules), rtol=0, atol=1e-5)


def test_a_run_resumes_in_the_order_that_it_began_with(llama, tmp_path):
    rows = [row | {"prompt": str(at % 8)} for at, row in enumerate(tiny.pairs(24))]
    whole, first, resumed = (AlignmentModule(llama, loss=DPO(), learning_rate=1e-3) for _ in range(3))
    single.fit(whole, rows, {"group_by_prompt": False}, max_steps=3)
    single.fit(first, rows, {"group_by_prompt": False}, max_steps=1)
    first.trainer.save_checkpoint(tmp_path / "a.ckpt")
    single.fit(resumed, rows, ckpt_path=tmp_path / "a.ckpt", max_steps=3)
    torch.testing.assert_close(resumed.policy.state_dict(), whole.policy.state_dict(), rtol=0, atol=1e-5)


def test_labelled_rows_are_not_grouped(llama):
    rows = [row | {"prompt": str(at % 8)} for at, row in enumerate(tiny.thumbs(12, 12))]
    data = PreferenceDataModule(rows, val_fraction=0, spec=AlignmentModule(llama).batch_spec)
    assert not data.train_dataloader().state_dict()["group_by_prompt"]
