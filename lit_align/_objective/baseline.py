"""What an unpaired loss compares each reply with."""

from collections.abc import Sequence
from dataclasses import asdict

import torch
from torch import Tensor

from lit_align._checkpoint.format import BaselineState
from lit_align._core.batch import Batch, MicroStep, Row
from lit_align._core.ranks import sum_ranks
from lit_align._objective.kl_watch import KLWatch, watched_rows
from lit_align._objective.scores import BatchScores, ReplyScores, baseline_sample
from lit_align.losses import Loss


def is_adaptive(loss: Loss) -> bool:
    return loss.needs_kl and getattr(loss, "kl_estimate", None) == "adaptive"


class Baseline:
    """KTO's KL estimate, or BCO's running mean, kept as sums and counts that are equal on all ranks."""

    def __init__(self, state: BaselineState | None = None) -> None:
        state = state or BaselineState(totals=[0.0, 0.0], kl_watch={})
        self._settled = torch.tensor(state["totals"], dtype=torch.float32, device="cpu")  # a sum and a count so far
        self._watch = KLWatch(**state["kl_watch"])
        self._open: list[Tensor] = []  # the totals of each micro-step of the step under way
        self._step: int | None = None
        self._delayed = False  # that step trains with the value from before it
        self._thinned = False  # that step scores only a few partners

    def state_dict(self, loss: Loss, step: int) -> BaselineState:
        self._settle(loss, step)
        return BaselineState(totals=self._settled.tolist(), kl_watch=asdict(self._watch))

    def thin_partners(self, loss: Loss, batch: Batch, step: int | None, *, anchored: bool) -> Sequence[Row]:
        """Return a training batch's rows, without the partners that are not worth scoring.

        An anchor keeps the estimate small, so that a few partners will do on every step after the first.
        """
        self._settle(loss, step)
        self._thinned = is_adaptive(loss) and (self._watch.resting or (anchored and self._watch.count > 0))
        if not self._thinned:
            return batch.rows
        watched = watched_rows(batch)
        numbered = zip(batch.index or range(len(batch)), batch.rows, strict=True)
        return [row if number in watched else row._replace(partner=None) for number, row in numbered]

    def in_training(
        self, loss: Loss, scores: BatchScores, micro_step: MicroStep | None, world_size: int, step: int | None
    ) -> Tensor | None:
        """`step` is the Trainer's count of optimizer steps. Without one, each call is a step."""
        totals = _totals(loss, scores, world_size)
        if totals is None:
            return None
        self._settle(loss, step)
        self._settled = self._settled.to(totals.device)
        self._open.append(totals)
        self._delayed = loss.kl_from == "previous_step" or bool(micro_step and micro_step.worked_out)
        if self._thinned and not self._watch.resting:
            return totals.new_full((), self._watch.lower_bound())
        if self._delayed:
            return _mean(loss, self._settled)
        if loss.needs_kl:
            return totals.new_zeros(()) if self._thinned else _mean(loss, totals)
        return _mean(loss, self._settled + sum(self._open[1:], self._open[0])[:2])

    def _settle(self, loss: Loss, step: int | None) -> None:
        """Close the optimizer step before `step`."""
        if self._open and (step is None or step != self._step):
            totals = sum(self._open[1:], self._open[0])
            self._settled = totals[:2] if loss.needs_kl else self._settled + totals[:2]
            if is_adaptive(loss):
                if self._thinned:  # a few partners are no estimate to train with
                    self._settled = torch.zeros_like(self._settled)
                _, count, total, squares, rows = totals.tolist()
                self._watch.update(count, total, squares, rows if self._delayed else rows / len(self._open))
            self._open = []
        self._step = step


def baseline_of(loss: Loss, scores: BatchScores, world_size: int = 1) -> Tensor | None:
    """The baseline of these rows alone, as evaluation uses it."""
    totals = _totals(loss, scores, world_size)
    return None if totals is None else _mean(loss, totals)


def _totals(loss: Loss, scores: BatchScores, world_size: int) -> Tensor | None:
    """The sample's sum and count over all ranks; for adaptive KL also its moments, and the rows."""
    if not isinstance(scores, ReplyScores):
        return None
    sample = baseline_sample(loss, scores)
    totals = torch.stack([sample.sum(), sample.new_full((), len(sample))])
    if is_adaptive(loss):
        totals = torch.cat([totals, KLWatch.moments(sample), sample.new_full((1,), len(scores.desirable))])
    return sum_ranks(totals, world_size) if loss.needs_kl or loss.needs_mean else totals


def _mean(loss: Loss, totals: Tensor) -> Tensor:
    mean = totals[0] / totals[1].clamp(min=1)
    return mean.clamp(min=0) if loss.needs_kl else mean
