"""The training objective: from a batch's scores to the loss that is differentiated, and to what a step logs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lit_align._checkpoint.format import BaselineState
from lit_align._core.batch import Batch, MicroStep, Row
from lit_align._core.ranks import sum_ranks, to_device
from lit_align._objective.baseline import Baseline, baseline_of, is_adaptive
from lit_align._objective.evaluation import Evaluations
from lit_align._objective.scores import BatchScores, combined, finite, losses, new_metrics, record, rows_with
from lit_align.losses import Loss


class StepTotals:
    """What one rank saw in one optimizer step. Nothing here waits for the device before `reduce`."""

    def __init__(self, loss: Loss, device: torch.device, world_size: int) -> None:
        self._loss, self._world_size = loss, world_size
        with device:  # moving it there would wait
            self._metrics = new_metrics(loss, world_size)
        self._scored: dict[Batch, tuple[Sequence[Row], BatchScores]] = {}  # in this micro-step
        self._finite: list[tuple[list[str], Tensor]] = []
        self._beside_loss: Tensor | float = 0.0  # the router's and the anchor's part of this micro-step
        self._tokens = 0

    def add_scores(self, batch: Batch, rows: Sequence[Row], scores: BatchScores) -> None:
        """Note a batch's scores. A subclass may score a batch twice, and it counts once."""
        if batch not in self._scored:
            self._scored[batch] = rows, combined(Tensor.detach, scores)
            self._finite.append(([row.source for row in rows], finite(scores)))

    def add_losses(self, values: Tensor, router_loss: Tensor, anchor: Tensor | None) -> None:
        """Note the losses of the batch that was scored last, and the other terms as they were weighted."""
        if self._finite and len(self._finite[-1][0]) == len(values):
            self._finite.append((self._finite[-1][0], values.isfinite()))
        self._beside_loss = router_loss
        if anchor is not None:
            self._metrics.add_sum("anchor", anchor.detach(), 1)
            self._beside_loss = router_loss + anchor.detach()

    def end_micro_step(self, loss: Tensor | None) -> None:
        """Add the micro-step to the metrics. `loss` is what `training_step` returned, with all its parts."""
        for rows, scores in self._scored.values():
            record(self._metrics, self._loss, scores)
            self._tokens += sum(row.tokens for row in rows)
            if is_adaptive(self._loss):
                self._metrics.add_sum("kl_share", len(rows_with("partner", rows)), len(rows))
        if loss is not None:
            self._metrics.add_sum("loss", loss.reshape(()) - self._beside_loss, 1)
        self._scored, self._beside_loss = {}, 0.0

    def nan_unless_finite(self, loss: Tensor) -> Tensor:
        """The loss, or NaN if a score in this step was not finite."""
        return _nan_unless(loss, torch.cat([flags for _, flags in self._finite])) if self._finite else loss

    def rows(self) -> list[tuple[str, bool]]:
        """Each row's source, and whether it scored finite."""
        return [row for sources, flags in self._finite for row in zip(sources, flags.tolist(), strict=True)]

    def reduce(self, seconds: float) -> dict[str, Tensor]:
        """Return the metrics over all ranks, from one all-reduce. `seconds` is how long the step took on this one."""
        self._metrics.add_sum("tokens_per_second", self._tokens, seconds / self._world_size)
        return self._metrics.compute_on_host()


class Objective:
    """The state of a module's loss: its baseline, the totals of the step under way, and its evaluations."""

    def __init__(self) -> None:
        self.baseline = Baseline()
        self.trained = False  # since the module was made or its checkpoint was loaded
        self.evaluations = Evaluations()
        self._step: StepTotals | None = None  # while a training batch runs

    def load_state_dict(self, baseline: BaselineState | None) -> None:
        """Stand where a checkpoint does."""
        self.baseline = Baseline(baseline)
        self.trained = False

    def count_into(self, totals: StepTotals | None) -> None:
        """Add what is scored and differentiated from now on to these totals, or to none."""
        self._step = totals

    def note_training(self, batch: Batch, rows: Sequence[Row], scores: BatchScores) -> None:
        """Note that the weights are about to change, and count the scores into the step."""
        self.trained = True
        self.evaluations.forget()
        if self._step is not None:
            self._step.add_scores(batch, rows, scores)

    def loss(
        self,
        loss: Loss,
        scores: BatchScores,
        micro_step: MicroStep | None,
        world_size: int,
        *,
        training: bool,
        step: int | None,
        anchor_weight: float,
    ) -> Tensor:
        """Weighted so that its mean over ranks and micro-steps is the mean over the step's rows."""
        if training:
            baseline = self.baseline.in_training(loss, scores, micro_step, world_size, step)
        else:
            baseline = baseline_of(loss, scores, world_size)
        values = losses(loss, scores, baseline)
        weight: Tensor | float
        if micro_step:
            weight = world_size * micro_step.accumulation / micro_step.step_rows
        else:  # only the ranks know their rows, and none knows those of the next micro-step
            weight = world_size / sum_ranks(to_device(len(values), values.device), world_size).clamp(min=1)
        router_loss = values.new_zeros(()) if scores.router_loss is None else scores.router_loss * len(values)
        total = (values.sum() + router_loss) * weight
        anchor = None if scores.anchor is None else scores.anchor * anchor_weight * weight
        if self._step is not None and training and values.requires_grad:
            self._step.add_losses(values, router_loss.detach() * weight, anchor)
        return _nan_unless(total if anchor is None else total + anchor, finite(scores))

    def checked(self, loss: Tensor) -> Tensor:
        """Return NaN if any score in this step was not finite. This covers subclasses that override `compute_loss`."""
        return self._step.nan_unless_finite(loss) if self._step is not None and isinstance(loss, Tensor) else loss


def _nan_unless(loss: Tensor, flags: Tensor) -> Tensor:
    """A sigmoid can hide an infinite score. Let it spoil the gradient, which stops the update on every rank."""
    return loss * torch.where(flags.all(), 1.0, torch.nan)
