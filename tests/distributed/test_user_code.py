"""Losses that read a row's own numbers, and a reference that follows the policy, against plain loops."""

import copy
from functools import partial

import lightning as L
import pytest
import torch
import torch.nn.functional as F

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align.losses import DPO, PairedLoss
from tests import single, tiny
from tests.ranks import assert_same, run, write_rows

# 1000.25 is no bfloat16 number.
ROWS = [row | {"weight": 0.5 + at / 3, "margin": 1000.25 - at} for at, row in enumerate(tiny.pairs(7))]


class Weighted(DPO):
    def forward(self, chosen, rejected):
        return chosen.extra["weight"] * super().forward(chosen, rejected)


class WithMargin(PairedLoss):
    def forward(self, chosen, rejected):
        return -F.logsigmoid(self.beta * (chosen.log_ratio - rejected.log_ratio) - (chosen.extra["margin"] - 998))


FORMULAS = {
    "Weighted": lambda row, gap: -row["weight"] * F.logsigmoid(0.1 * gap),
    "WithMargin": lambda row, gap: -F.logsigmoid(0.1 * gap - (row["margin"] - 998)),
    "DPO": lambda row, gap: -F.logsigmoid(0.1 * gap),
}


def reply_logp(model, prompt, reply):
    encode = tiny.tokenizer().encode
    start, end = encode(f"<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"), encode(f"{reply}<|im_end|>")
    logps = model(torch.tensor([start + end])).logits[0, len(start) - 1 : -1].log_softmax(-1)
    return logps[range(len(end)), end].sum()


def plain_loop(loss, steps, sync_every=None):
    """Each step takes all rows."""
    policy = tiny.model()
    reference, optimizer = copy.deepcopy(policy), torch.optim.SGD(policy.parameters(), 0.05)
    for step in range(1, steps + 1):
        for row in ROWS:
            chosen, rejected = (
                reply_logp(policy, row["prompt"], row[side]) - reply_logp(reference, row["prompt"], row[side]).detach()
                for side in ("chosen", "rejected")
            )
            (FORMULAS[loss](row, chosen - rejected) / len(ROWS)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if sync_every and step % sync_every == 0:
            for old, new in zip(reference.parameters(), policy.parameters(), strict=True):
                old.data.lerp_(new.data, 0.6)
    return policy.state_dict()


@pytest.fixture
def job(llama, tmp_path):
    data = {"data.train": write_rows(tmp_path / "rows.jsonl", ROWS), "data.val_fraction": 0}
    model = {"model.policy": llama, "model.anchor": 0}  # the plain loop has only the loss
    return data | model | {"data.global_batch_size": 7, "trainer.gradient_clip_val": 0}


@pytest.mark.parametrize("loss", ["Weighted", "WithMargin"])
def test_extra_columns_give_the_formula_on_any_layout(job, two_ranks, tmp_path, loss):
    job |= {"model.loss": f"{__name__}.{loss}", "data.extra_columns": ["weight", "margin"], "trainer.max_epochs": 2}
    alone = run(tmp_path / "alone", job)
    torch.testing.assert_close(alone.weights, dict(plain_loop(loss, 2)), rtol=0, atol=1e-5)
    for strategy in ("ddp", "deepspeed_stage_2"):
        spread = job | {"trainer.strategy": strategy, "data.batch_size": 2}
        assert_same(two_ranks.run(partial(run, tmp_path / strategy, spread))[0], alone)


def test_extra_columns_are_exact_in_half_precision(job, two_ranks, tmp_path):
    job |= {"model.loss": f"{__name__}.WithMargin", "data.extra_columns": ["margin"]}
    job |= {"trainer.strategy": "deepspeed_stage_2", "trainer.precision": "bf16-mixed"}
    (first,) = two_ranks.run(partial(run, tmp_path, job))[0].series("train/loss")
    assert first == pytest.approx(
        sum(FORMULAS["WithMargin"](row, torch.zeros(())).item() for row in ROWS) / 7, abs=5e-3
    )


class SyncReference(L.Callback):
    """As docs/embedding.md gives it."""

    def __init__(self, every: int = 2, alpha: float = 0.6):
        self.every, self.alpha = every, alpha

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % trainer.accumulate_grad_batches == 0 and trainer.global_step % self.every == 0:
            for old, new in zip(module.reference.parameters(), module.policy.parameters(), strict=True):
                old.data.lerp_(new.data, self.alpha)


@pytest.mark.parametrize("stop", [2, 3])
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "fsdp2"])
def test_a_reference_that_follows_the_policy_equals_a_plain_loop_and_resumes(job, two_ranks, tmp_path, strategy, stop):
    job |= {"model.loss": "DPO", "trainer.strategy": strategy, "data.batch_size": 2, "ckpt_path": "last"}
    job["trainer.callbacks"] = [{"class_path": f"{__name__}.SyncReference"}]
    two_ranks.run(partial(run, tmp_path, job | {"trainer.max_epochs": stop}))
    resumed = two_ranks.run(partial(run, tmp_path, job | {"trainer.max_epochs": 5}))[0]
    torch.testing.assert_close(resumed.weights, dict(plain_loop("DPO", 5, sync_every=2)), rtol=0, atol=1e-5)


def test_a_copied_reference_gives_no_margin(llama):
    module = AlignmentModule(llama, loss=DPO(), learning_rate=1e-2, lr_scheduler="constant")
    steps = single.fit(module, ROWS, max_epochs=3, callbacks=[SyncReference(every=1, alpha=1)])
    assert [step["rewards/margins"] for step in steps] == pytest.approx([0, 0, 0], abs=1e-5)
    trainer = single.trainer()
    assert trainer.validate(module, PreferenceDataModule(val=ROWS))[0]["val/rewards/margins"] == pytest.approx(
        0, abs=1e-5
    )
