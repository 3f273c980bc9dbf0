"""The DataModule's batches under a stock Trainer: a global batch, a token budget, mixtures, and what it logs."""

import lightning as L
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.loggers import CSVLogger

from lit_align import AlignmentModule, PreferenceDataModule, losses
from lit_align._core.errors import UserError
from lit_align.callbacks import Summary
from tests import single, tiny
from tests.ranks import run, write_rows


class Seen(L.Callback):
    def __init__(self):
        self.steps, self.validated = {}, []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.steps[trainer.global_step] = sorted([*self.steps.get(trainer.global_step, []), *batch.index])

    def on_validation_start(self, trainer, module):
        self.validated.append(trainer.global_step)


def trainer(*callbacks, **options):
    defaults = {"max_epochs": 1, "num_sanity_val_steps": 0, "limit_val_batches": 1}
    return single.trainer(callbacks=list(callbacks), **defaults | options)


def module(llama, loss=None):
    return AlignmentModule(llama, loss=loss or losses.DPO())


@pytest.mark.parametrize(
    ("options", "steps", "validated"),
    [
        ({"limit_train_batches": 4, "val_check_interval": 2}, 4, [2, 4]),
        ({"limit_train_batches": 0.7, "val_check_interval": 0.5}, 3, [1, 2, 3]),
        ({"limit_train_batches": 4, "val_check_interval": 4, "accumulate_grad_batches": 2}, 2, [2]),
    ],
)
def test_the_trainers_batch_counts_mean_whole_steps(llama, options, steps, validated):
    fitting = trainer(seen := Seen(), **options)
    data = PreferenceDataModule(tiny.pairs(20), val=tiny.pairs(2, 1), global_batch_size=4, batch_size=2)
    fitting.fit(module(llama), data)
    assert ([len(rows) for rows in seen.steps.values()], seen.validated) == ([4] * steps, validated)


def test_a_second_fit_starts_from_the_users_own_settings(llama):
    fitting, model = trainer(limit_train_batches=1), module(llama)
    for sizes, expected in (({"global_batch_size": 6}, 3), ({"global_batch_size": 4}, 2), ({}, 1)):
        fitting.fit(model, PreferenceDataModule(tiny.pairs(8), batch_size=2, **sizes))
        assert fitting.accumulate_grad_batches == fitting.limit_train_batches == expected


def test_a_budget_alone_keeps_the_step_and_bounds_every_pass_of_the_policy(llama):
    fitting, fed = trainer(seen := Seen(), accumulate_grad_batches=2, limit_val_batches=1.0), []
    policy = tiny.model()
    policy.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].size(1)))
    model = AlignmentModule(policy, reference=llama, tokenizer=llama)
    fitting.fit(
        model, PreferenceDataModule(tiny.thumbs(12, 12), val=tiny.thumbs(4, 4, 1), batch_size=6, max_tokens=150)
    )
    assert [len(rows) for rows in seen.steps.values()] == [12, 12] and fitting.accumulate_grad_batches > 2
    assert 100 < max(fed) <= 150


@pytest.mark.parametrize(
    ("callbacks", "options", "message"),
    [
        ([], {"accumulate_grad_batches": 3}, "works out at 2 micro-steps .* Leave the accumulation out"),
        ([GradientAccumulationScheduler({0: 2})], {}, "GradientAccumulationScheduler"),
    ],
)
def test_another_accumulation_is_refused(llama, callbacks, options, message):
    with pytest.raises(UserError, match=message):
        trainer(*callbacks, **options).fit(module(llama), PreferenceDataModule(tiny.pairs(20), global_batch_size=16))


def test_a_loader_without_its_datamodule_must_be_accumulated_as_it_was_made(llama):
    model = module(llama)
    loader = PreferenceDataModule(tiny.pairs(18), val_fraction=0, global_batch_size=16, spec=model.batch_spec)
    loader = loader.train_dataloader()
    with pytest.raises(UserError, match="made for 2 micro-steps a step, and the Trainer accumulates 1"):
        trainer().fit(model, loader)
    trainer(seen := Seen(), accumulate_grad_batches=2).fit(module(llama), loader)
    assert [len(rows) for rows in seen.steps.values()] == [16, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 2, "global_batch_size": 4, "max_tokens": 99}, "data.batch_size=2 is not used"),
        ({"global_batch_size": 5}, "5 rows cannot be half desirable"),
    ],
)
def test_a_setting_that_cannot_do_what_it_says_gets_a_warning(llama, settings, message):
    sets, spec = {"a": tiny.thumbs(4, 0), "b": tiny.thumbs(4, 4, 1)}, AlignmentModule(llama).batch_spec
    with pytest.warns(UserWarning, match=message):
        PreferenceDataModule(sets, val_fraction=0, spec=spec, **settings).train_dataloader()


@pytest.mark.parametrize(
    ("share", "message"),
    [(0.001, "gives a less than one of an epoch's 16 rows"), (1, "no place for b's desirable rows")],
)
def test_a_mixture_that_leaves_rows_out_is_refused(llama, share, message):
    sets, spec = {"a": tiny.thumbs(4, 0), "b": tiny.thumbs(4, 4, 1)}, AlignmentModule(llama).batch_spec
    with pytest.raises(UserError, match=message):
        PreferenceDataModule(sets, val_fraction=0, spec=spec, mix={"a": share, "b": 1}).train_dataloader()


@pytest.mark.parametrize("key", ["global_batch_size", "max_tokens"])
@pytest.mark.parametrize("value", [0, -4, 2.5])
def test_a_size_must_be_a_positive_whole_number(key, value):
    with pytest.raises(UserError, match=f"data.{key} must be at least 1"):
        PreferenceDataModule("demo", **{key: value})


@pytest.mark.parametrize("sizes", [{"batch_size": 12}, {"global_batch_size": 12, "max_tokens": 200}])
def test_all_pairs_of_four_replies_cost_at_most_twice_the_best_and_worst(llama, sizes):
    rows = [
        {"prompt": f"{i} tea or rain?", "completions": [word * 6 for word in tiny.WORDS[:4]], "scores": [1, 2, 3, 4]}
        for i in range(6)
    ]

    def cost(pairing):
        model, fed = module(llama), []
        data = PreferenceDataModule(rows, val_fraction=0, pairing=pairing, spec=model.batch_spec, **sizes)
        batches = list(data.train_dataloader())
        model.score(batches[0])
        model.policy.register_forward_pre_hook(lambda _, __, k: fed.append(k["input_ids"].numel()), with_kwargs=True)
        pairs = sum(len(model.score(batch).chosen.logp) for batch in batches)
        assert max(fed) <= sizes.get("max_tokens", 10_000)
        return pairs, sum(fed)

    (few, cheap), (many, dear) = cost("best_worst"), cost("all")
    assert (few, many) == (6, 36) and dear <= 2 * cheap


def test_a_mixture_resumes_exactly_and_only_with_its_shares(tmp_path, llama):
    sets = {name: str(write_rows(tmp_path / f"{name}.jsonl", tiny.thumbs(9, 6, n))) for n, name in enumerate("ab")}
    job = {"model.policy": llama, "data.train": sets, "data.mix": {"a": 0.7, "b": 0.3}, "data.val_fraction": 0}
    job |= {"data.global_batch_size": 10, "data.max_tokens": 300, "trainer.max_steps": 6}
    whole = run(tmp_path / "whole", job)
    assert "a: 25 of an epoch's 36 rows (69%); each desirable row 1.44 times" in whole.printed
    assert "at most 300 tokens a pass" in whole.printed
    run(tmp_path / "parts", job | {"trainer.max_steps": 2})
    other = run(tmp_path / "parts", job | {"ckpt_path": "last", "data.mix": {"a": 1, "b": 1}})
    assert "only for data.mix={'a': 0.7, 'b': 0.3}" in other.error
    resumed = run(tmp_path / "parts", job | {"ckpt_path": "last"})
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)


def test_the_settings_reach_loggers_and_checkpoints_as_small_plain_values(tmp_path, llama):
    model = module(llama)
    model.save_hyperparameters({"batch_size": "the module's own"})
    val = write_rows(tmp_path / "val.jsonl", tiny.pairs(2, 1))
    data = PreferenceDataModule({"a": tiny.pairs(300)}, val=val, max_length=99, transform=dict)
    fitting = trainer(logger=(logger := CSVLogger(tmp_path)), max_steps=1)
    fitting.fit(model, data)
    fitting.save_checkpoint(tmp_path / "a.ckpt")
    with open(f"{logger.log_dir}/hparams.yaml") as file:
        logged = yaml.safe_load(file)
    expected = {"train": {"a": "<list of 300 rows>"}, "val": str(val), "max_length": 99, "transform": "builtins.dict"}
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)["datamodule_hyper_parameters"]
    assert expected.items() <= logged.items() and expected.items() <= saved.items() and logged["policy"] == llama


def test_the_summary_counts_replies_under_sft_and_shows_file_names_as_text(tmp_path, llama, capsys):
    path = write_rows(tmp_path / "a\x1b[31m\nb.jsonl", tiny.thumbs(5, 0))
    trainer(Summary(), default_root_dir=tmp_path).fit(
        module(llama, losses.SFT()), PreferenceDataModule(path, val_fraction=0)
    )
    printed = capsys.readouterr().out
    assert "5 replies" in printed and "balance " not in printed
    assert "a\\x1b[31m\\nb.jsonl" in printed and "\x1b" not in printed
