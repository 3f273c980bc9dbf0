"""What a job chooses for itself: its rate, how that falls, and how often a rare label comes."""

from collections import Counter

import pytest
import torch
from transformers import LlamaConfig

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align.losses import DPO, KTO
from tests import tiny
from tests.single import fit, trainer


def test_the_rate_follows_the_epoch_and_lora_and_never_a_limit(llama):
    def chosen(batch_size, limits, **settings):
        module = AlignmentModule(llama, loss=DPO(), warmup=0, **settings)
        (step,) = fit(module, tiny.pairs(128), {"batch_size": batch_size}, max_steps=1, **limits)
        assert step["lr"] == pytest.approx(module.learning_rate)
        return module.learning_rate

    rate = chosen(4, {})
    assert chosen(2, {"max_epochs": 7, "accumulate_grad_batches": 2}) == rate > chosen(1, {})
    assert rate < chosen(4, {}, lora={"r": 2}) <= 2e-3


def test_a_large_model_gets_a_published_rate_without_being_loaded(tmp_path):
    rates = []
    for width, layers in ((576, 30), (2048, 22), (8192, 80)):
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 8}
        LlamaConfig(num_hidden_layers=layers, **sizes).save_pretrained(tmp_path / str(width))
        rates.append(AlignmentModule(tmp_path / str(width)).learning_rate)
    assert rates[0] > 5e-6 >= rates[1] > rates[2] >= 5e-7
    assert AlignmentModule(tmp_path / "2048", lora={"r": 2}).learning_rate == pytest.approx(10 * rates[1])


def test_the_rate_falls_at_each_epochs_end_and_a_resumed_run_keeps_its_peak(llama, tmp_path):
    data, first = {"batch_size": 1, "val_fraction": 0}, trainer(max_steps=2)
    first.fit(module := AlignmentModule(llama, loss=DPO(), warmup=0), PreferenceDataModule(tiny.pairs(64), **data))
    first.save_checkpoint(tmp_path / "a.ckpt")
    resumed = AlignmentModule(llama, loss=DPO(), warmup=0)
    steps = fit(resumed, tiny.pairs(64), {"batch_size": 2}, tmp_path / "a.ckpt", max_steps=18, limit_train_batches=16)
    assert resumed.learning_rate == module.learning_rate
    assert [step["lr"] / module.learning_rate for step in steps] == pytest.approx([1] * 12 + [0.75, 0.5, 0.25, 1])


@pytest.mark.parametrize(
    ("good", "bad", "loss", "seen"),
    [
        (34, 6, KTO(), (24, 24)),
        (6, 34, KTO(desirable_weight=1.5), (24, 24)),
        (34, 6, KTO(undesirable_weight=1.1), (24, 24)),
        (34, 6, KTO(undesirable_weight=3), (34, 6)),
        (6, 34, KTO(desirable_weight=5), (6, 34)),
        (10, 6, KTO(), (10, 10)),
    ],
)
def test_a_rare_row_comes_at_most_four_times_and_only_large_weights_replace_the_balancing(llama, good, bad, loss, seen):
    data = PreferenceDataModule(
        tiny.thumbs(good, bad), val_fraction=0, spec=AlignmentModule(llama, loss=loss).batch_spec
    )
    loader, epochs = data.train_dataloader(), []
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        epochs.append(Counter(index for batch in loader for index in batch.index))
    labels = torch.tensor(data.splits["train"].desirable[list(epochs[0].elements())])
    assert (labels.sum(), (~labels).sum()) == seen and max(epochs[0].values()) <= 4
    assert len(set().union(*epochs)) == good + bad


@pytest.mark.parametrize(("lone", "refused"), [(19, True), (18, False)])
def test_a_paired_loss_on_a_log_of_thumbs_is_pointed_to_kto(llama, lone, refused):
    def chat(prompt, reply, rating):
        answer = {"role": "assistant", "content": reply, "rating": rating}
        return {"messages": [{"role": "user", "content": prompt}, answer]}

    rows = [chat("tea?", "yes", "up"), chat("tea?", "no", "down"), *(chat(f"{n}?", "so", "up") for n in range(lone))]
    data = PreferenceDataModule(rows, val_fraction=0, spec=AlignmentModule(llama, loss=DPO()).batch_spec)
    if refused:
        with pytest.raises(UserError, match="only 2 of 21 rated replies make one.*--model.loss KTO"):
            data.setup("fit")
    else:
        assert len(data.train_dataloader()) == 1
