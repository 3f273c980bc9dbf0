"""The whole module against TRL's trainers, on the same tokens and weights."""

import lightning as L
import pytest
import torch
import trl
from datasets import Dataset
from lightning.pytorch.callbacks import LambdaCallback

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align.losses import DPO, KTO, SFT, PairedLoss
from tests import tiny
from tests.data.helpers import make_batch
from tests.losses import oracle


def as_tokens(row):
    """One of our rows as TRL's collators take it. They score every token of a completion, as plain rows do."""
    first, last = (row.replies[i].ids.tolist() for i in (0, -1))
    tokens = {"prompt_ids": row.prompt.ids.tolist(), "chosen_ids": first, "rejected_ids": last}
    tokens |= {"completion_ids": first, "label": bool(row.desirable)}
    return tokens | {"KL_completion_ids": row.partner.ids.tolist()} if row.partner else tokens


def gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


def compare(loss, settings, rows, folder, kind="llama", **config):
    """Asserts that one batch gives TRL's loss and gradient, and returns TRL's logged values."""
    policy, reference = tiny.model(kind, 0, **config), tiny.model(kind, 1, **config)
    module = AlignmentModule(policy, reference=reference, tokenizer=tiny.tokenizer(), loss=loss, anchor=0)
    module.configure_model()
    data = PreferenceDataModule(rows, val_fraction=0, chat_format="plain", spec=module.batch_spec)
    data.setup("fit")
    batch = make_batch(data.splits["train"], range(len(rows)))
    ours = module.compute_loss(batch)
    ours.backward()

    models = tiny.model(kind, 0, **config), tiny.model(kind, 1, **config)
    trainer = oracle.trainer(loss, rows, folder, *models, **settings)
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator([as_tokens(row) for row in batch.rows]))
    theirs.backward()

    assert ours.item() == pytest.approx(theirs.item(), rel=1e-4)
    expected = gradient(trainer.model)
    assert expected.norm() > 1e-3
    assert (gradient(module.policy) - expected).norm() < 1e-4 * expected.norm()
    return trainer._metrics["eval"]


@pytest.mark.parametrize(("loss", "settings"), oracle.PAIRED + oracle.UNPAIRED, ids=oracle.name)
def test_loss_and_gradient(loss, settings, tmp_path):
    compare(loss, settings, tiny.pairs(6) if isinstance(loss, PairedLoss) else tiny.thumbs(4, 3), tmp_path)


def test_kto_with_the_kl_term_above_and_at_its_clamp(tmp_path):
    estimates = [compare(KTO(), {}, tiny.thumbs(2, 2, seed), tmp_path)["kl"][0] for seed in range(4)]
    assert min(estimates) == 0 and max(estimates) > 0.1


def test_sft_term_on_replies_of_equal_length(tmp_path):
    """TRL averages over tokens and we over replies, which is the same here."""
    rows = [row | {"chosen": f"reply {i}"} for i, row in enumerate(tiny.pairs(4))]
    compare(DPO(sft_weight=0.5), {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}, rows, tmp_path)


def test_sft_equals_the_sft_trainer_one_row_at_a_time(tmp_path):
    """So that TRL's mean over a batch's tokens is ours over replies. It tokenizes the texts itself."""
    rows = [{"prompt": row["prompt"], "completion": row["chosen"], "label": True} for row in tiny.pairs(4)]
    module = AlignmentModule(tiny.model(), tokenizer=tiny.tokenizer(), loss=SFT())
    module.configure_model()
    data = PreferenceDataModule(rows, val_fraction=0, chat_format="plain", spec=module.batch_spec)
    data.setup("fit")
    ours = module.compute_loss(make_batch(data.splits["train"], range(4)))
    ours.backward()

    config = trl.SFTConfig(str(tmp_path), **oracle.PLAIN)
    trainer = trl.SFTTrainer(tiny.model(), config, None, Dataset.from_list(rows), processing_class=tiny.tokenizer())
    theirs = sum(trainer.compute_loss(trainer.model, trainer.data_collator([row])) for row in trainer.train_dataset) / 4
    theirs.backward()
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    assert (gradient(module.policy) - gradient(trainer.model)).norm() < 1e-4 * gradient(trainer.model).norm()


def test_twenty_dpo_steps_with_every_saving_on(llama, tmp_path):
    # Three pairs a prompt over three replies, so that prompts and completions are both shared within a batch.
    rows = [
        {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}
        for row in tiny.pairs(20)
        for chosen, rejected in [(row["chosen"], row["rejected"]), (row["chosen"], "so"), ("so", row["rejected"])]
    ]
    module = AlignmentModule(
        llama, loss=DPO(), anchor=0, learning_rate=1e-3, lr_scheduler="constant", cache_reference=True
    )
    data = PreferenceDataModule(rows, batch_size=6, val_fraction=0, group_by_prompt=True, chat_format="plain")
    seen, ours = [], []

    def record(trainer, module, outputs, batch, index):
        seen.extend(rows[i] for i in batch.index)
        ours.append(outputs["loss"].item())

    L.Trainer(
        accelerator="cpu",
        max_steps=20,  # two epochs
        gradient_clip_val=1.0,
        callbacks=[LambdaCallback(on_train_batch_end=record)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        default_root_dir=tmp_path,
    ).fit(module, datamodule=data)
    assert len({row["prompt"] for row in seen[:6]}) == 2

    # TRL gets the texts, and tokenizes them itself.
    settings = {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "per_device_train_batch_size": 6}
    settings |= {"train_sampling_strategy": "sequential", "max_steps": 20, "logging_steps": 1}
    trainer = oracle.trainer(DPO(), seen, tmp_path, tiny.model(), tiny.model(), **settings)
    trainer.train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(theirs) == 20 and theirs[-1] < 0.6
    assert ours == pytest.approx(theirs, abs=1e-3)
