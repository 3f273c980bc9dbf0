"""Validation, test and prediction. Rows are gathered from all ranks once, at the end, so batching changes nothing."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler

from lit_align._checkpoint.format import Validation
from lit_align._core.batch import Batch, MicroStep
from lit_align._core.ranks import gather_ranks
from lit_align._objective.baseline import baseline_of
from lit_align._objective.scores import (
    BatchScores,
    ReplyScores,
    combined,
    joined,
    losses,
    new_metrics,
    own_replies,
    record,
)
from lit_align.losses import Loss
from lit_align.metrics import RewardAUROC


class _Part(NamedTuple):
    """What is kept of one batch."""

    scores: BatchScores
    micro_step: MicroStep | None
    places: Sequence[int]  # of its rows in their split
    rows: int
    last_row: int  # how many of the scores are those of the batch's last row


class Evaluations:
    """The batches of the evaluation under way, by loader, and the scores that today's weights got in the last one."""

    def __init__(self) -> None:
        self._parts: defaultdict[int, list[_Part]] = defaultdict(list)
        self.latest: Validation = {}

    def begin(self) -> None:
        """Start with no rows."""
        self._parts.clear()
        self.forget()

    def add(self, loader: int, batch: Batch, scores: BatchScores, last_row: int) -> None:
        """Keep a batch's scores. `last_row` is how many of them are those of its last row."""
        part = _Part(combined(Tensor.detach, scores), batch.micro_step, batch.index or (), len(batch), last_row)
        self._parts[loader].append(part)

    def finish(
        self, number: int, loader: object, loss: Loss, device: torch.device, world_size: int
    ) -> BatchScores | None:
        """Return a loader's scores from all ranks. All ranks call this together, and get the same."""
        parts = self._parts.pop(number, [])
        mine = [part.scores for part in parts]
        if parts and not parts[-1].micro_step and _ends_on_a_repeat(loader, sum(part.rows for part in parts)):
            mine[-1] = combined(lambda tensor: tensor[: -parts[-1].last_row or None], mine[-1])
        on_host = [combined(Tensor.cpu, joined(mine))] if mine else []
        by_rank = gather_ranks((on_host, [at for part in parts for at in part.places]), world_size)
        found = [scores for of_rank, _ in by_rank for scores in of_rank]
        if not found:
            return None
        scores = joined(found)
        index = [at for _, of_rank in by_rank for at in of_rank]
        if parts and (split := parts[-1].micro_step) and len(index) == split.size:
            self.latest[split.fingerprint] = _logps(scores, np.argsort(index), loss)
        return combined(lambda tensor: tensor.to(device), scores)

    def forget(self) -> None:
        """Drop the kept log-probs, because the weights have changed."""
        self.latest = {}


def _logps(scores: BatchScores, order: np.ndarray, loss: Loss) -> dict[str, dict[str, Tensor]]:
    """Return each side's log-probs, in the order of their split."""
    names = ("logp", "ref_logp") if loss.needs_reference else ("logp",)
    sides = zip(("reply", "rejected"), own_replies(scores).values(), strict=False)
    return {side: {name: getattr(replies, name)[order] for name in names} for side, replies in sides}


def _ends_on_a_repeat(loader: object, rows: int) -> bool:
    """Return whether torch's DistributedSampler has evened this rank out with a row that would count twice."""
    sampler = getattr(loader, "sampler", None)
    if not isinstance(sampler, DistributedSampler) or rows != len(sampler):
        return False
    return rows > len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]


def summarize(loss: Loss, scores: BatchScores) -> dict[str, Tensor]:
    """Return the metrics of a whole set, with one baseline for all of it."""
    rewards = torch.cat([loss.reward(side) for side in own_replies(scores).values()])
    places = torch.arange(len(rewards), device=rewards.device)
    desirable = scores.desirable if isinstance(scores, ReplyScores) else places < len(scores.chosen.logp)
    metrics = new_metrics(loss).to(rewards.device)
    record(metrics, loss, scores, losses(loss, scores, baseline_of(loss, scores)))
    auroc = RewardAUROC(len(rewards), sync_on_compute=False).to(rewards.device)
    auroc.update(places, rewards, desirable)
    return metrics.compute() | auroc.compute()
