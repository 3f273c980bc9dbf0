"""From log-probs to losses and metrics. Every reduction over rows and ranks is here, as sums and counts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_align._batch import Batch, Row
from lit_align._errors import UserError
from lit_align._util import sum_ranks, to_device
from lit_align.losses import Loss, PairedLoss, Scores
from lit_align.metrics import PairedMetrics, RewardAUROC, UnpairedMetrics


class Outcome(NamedTuple):
    """What is known of each row once it is scored. Columns are those of `Scored`."""

    logp: Tensor
    ref_logp: Tensor
    length: Tensor  # of the first and the last completion
    desirable: Tensor
    has_partner: bool  # a split has partners for all its rows or, with a single prompt, for none

    @staticmethod
    def of(rows: Sequence[Row], logp: Tensor, ref_logp: Tensor) -> "Outcome":
        facts = [[*(row.completions[i].scored.sum() for i in (0, -1)), row.desirable] for row in rows]
        table = to_device(np.reshape(facts, (-1, 3)), logp.device, torch.float32)
        return Outcome(logp, ref_logp, table[:, :2], table[:, 2] > 0, any(row.partner is not None for row in rows))

    def scores(self, column: int) -> Scores:
        return Scores(self.logp[:, column], self.ref_logp[:, column], self.length[:, column])

    def sample(self, loss: Loss) -> Tensor:
        """The log-ratios whose mean an unpaired loss compares with."""
        if loss.needs_kl and self.has_partner:
            return self.scores(1).log_ratio.detach()
        return self.scores(0).log_ratio.detach()[: None if loss.needs_mean else 0]


def losses(loss: Loss, outcome: Outcome, baseline: Tensor) -> Tensor:
    """One value a row."""
    first = outcome.scores(0)
    with torch.autocast(outcome.logp.device.type, enabled=False):
        if isinstance(loss, PairedLoss):
            values = loss(first, outcome.scores(1))
        else:
            values = loss(first, outcome.desirable, baseline)
    if values.shape != first.logp.shape:
        raise UserError(f"{type(loss).__name__} must return one loss per example, not shape {tuple(values.shape)}.")
    return values - loss.sft_weight * outcome.desirable * first.logp / first.length if loss.sft_weight else values


def new_metrics(loss: Loss, **kwargs: Any) -> PairedMetrics | UnpairedMetrics:
    return PairedMetrics(**kwargs) if isinstance(loss, PairedLoss) else UnpairedMetrics(**kwargs)


def record(metrics: PairedMetrics | UnpairedMetrics, loss: Loss, outcome: Outcome, values: Tensor) -> None:
    first = outcome.scores(0)
    if isinstance(metrics, PairedMetrics):
        second = outcome.scores(1)
        rewards = loss.reward(first), loss.reward(second)
        metrics.update(*rewards, chosen_logps=first.logp, rejected_logps=second.logp, loss=values)
    else:
        kl = outcome.sample(loss) if loss.needs_kl else None
        metrics.update(loss.reward(first), outcome.desirable, logps=first.logp, loss=values, kl=kl)


def _sum_and_count(sample: Tensor) -> Tensor:
    return torch.stack([sample.sum(), sample.new_full((), len(sample))])


def _baseline(loss: Loss, totals: Tensor) -> Tensor:
    mean = totals[0] / totals[1].clamp(min=1)
    return mean.clamp(min=0) if loss.needs_kl else mean


class Baseline:
    """What an unpaired loss compares with: KTO's KL estimate, or BCO's running mean. Equal on all ranks."""

    def __init__(self) -> None:
        self.settled = torch.zeros(2, dtype=torch.float32)  # a sum and a count, from finished optimizer steps
        self._open: Tensor | None = None
        self._step: int | None = None

    def __call__(self, loss: Any, outcome: Outcome, world_size: int, *, training: bool, step: int | None) -> Tensor:
        """`step` is the Trainer's count of optimizer steps. Without one, each call is a step."""
        if not (loss.needs_kl or loss.needs_mean):
            return outcome.logp.new_zeros(())
        totals = sum_ranks(_sum_and_count(outcome.sample(loss)), world_size)
        if not training:
            return _baseline(loss, totals)
        self.settle(loss, step)
        self.settled = self.settled.to(totals.device)
        self._open = totals if self._open is None else self._open + totals
        if loss.kl_from == "previous_step":
            return _baseline(loss, self.settled)
        return _baseline(loss, totals if loss.needs_kl else self.settled + self._open)

    def settle(self, loss: Loss, step: int | None) -> Tensor:
        if self._open is not None and (step is None or step != self._step):
            self.settled = self._open if loss.needs_kl else self.settled + self._open
            self._open = None
        self._step = step
        return self.settled


class HeldOut(NamedTuple):
    """The last validation, row by row, for the report."""

    step: int
    fingerprint: str
    logp: np.ndarray
    ref_logp: np.ndarray | None
    seen: np.ndarray


class Evaluation:
    """One pass over a split. Rows go into a table by index, summed over ranks once, so batching changes nothing."""

    def __init__(self, batch: Batch, columns: int, device: torch.device) -> None:
        self.fingerprint, self.world_size = batch.step.fingerprint, len(batch.step.dealt)
        self.widths = [columns, columns, 2, 1, 1, 1]  # as in Outcome, then whether the row was seen
        self.table = torch.zeros(batch.step.size, sum(self.widths), dtype=torch.float32, device=device)

    def add(self, batch: Batch, outcome: Outcome) -> None:
        ones = torch.ones_like(outcome.logp[:, :1])
        row = torch.cat([*outcome[:3], outcome.desirable[:, None], ones * outcome.has_partner, ones], 1)
        self.table[to_device(batch.index, row.device)] = row

    def finish(self) -> tuple[Tensor, Outcome]:
        """The indices of the rows seen on any rank, and their outcome."""
        sum_ranks(self.table, self.world_size)
        index = self.table[:, -1].nonzero()[:, 0]
        logp, ref_logp, length, desirable, has_partner, _ = self.table[index].split(self.widths, 1)
        return index, Outcome(logp, ref_logp, length, desirable[:, 0] > 0, bool(has_partner.any()))

    def held_out(self, loss: Loss, step: int) -> HeldOut:
        logp, ref_logp, *_, seen = (part.cpu().numpy() for part in self.table.split(self.widths, 1))
        columns = 2 if isinstance(loss, PairedLoss) else 1
        reference = ref_logp[:, :columns] if loss.needs_reference else None
        return HeldOut(step, self.fingerprint, logp[:, :columns], reference, seen[:, 0] > 0)


def summarize(loss: Loss, outcome: Outcome) -> dict[str, Tensor]:
    """The metrics of a whole split, with one baseline for all of it. Every rank holds all rows, so none is synced."""
    device = outcome.logp.device
    metrics = new_metrics(loss, sync_on_compute=False).to(device)
    record(metrics, loss, outcome, losses(loss, outcome, _baseline(loss, _sum_and_count(outcome.sample(loss)))))
    rewards, desirable = loss.reward(outcome.scores(0)), outcome.desirable
    if isinstance(loss, PairedLoss):
        rewards, desirable = torch.cat([rewards, loss.reward(outcome.scores(1))]), torch.cat([desirable, ~desirable])
    auroc = RewardAUROC(len(rewards), sync_on_compute=False).to(device)
    auroc.update(torch.arange(len(rewards), device=device), rewards, desirable)
    return metrics.compute() | auroc.compute()


def predictions(loss: Loss, index: Sequence[int], outcome: Outcome) -> list[dict[str, Any]]:
    columns: dict[str, list] = {"index": list(index)}
    sides = ("chosen_", "rejected_") if isinstance(loss, PairedLoss) else ("",)
    if len(sides) == 1:
        columns["label"] = outcome.desirable.tolist()
    for column, side in enumerate(sides):
        scores = outcome.scores(column)
        columns |= {f"{side}reward": loss.reward(scores).tolist(), f"{side}logp": scores.logp.tolist()}
        if loss.needs_reference:
            columns[f"{side}ref_logp"] = scores.ref_logp.tolist()
        columns[f"{side}tokens"] = scores.length.long().tolist()
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
