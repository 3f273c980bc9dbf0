"""Validation, test and prediction. Rows are gathered from all ranks once, at the end, so batching changes nothing."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_align._checkpoint.format import Validation
from lit_align._core.batch import Batch, MicroStep
from lit_align._core.ranks import gather_ranks
from lit_align._objective.baseline import baseline_of
from lit_align._objective.scores import BatchScores, joined, labelled_rewards, losses, new_metrics, own_replies, record
from lit_align.losses import Loss
from lit_align.metrics import RewardAUROC


class Evaluated(NamedTuple):
    """The rows of one set that any rank scored."""

    scores: BatchScores  # in the order of their split, where they have one
    whole_split: str | None  # the split's fingerprint, if every row of it was scored


class Evaluation:
    """One rank's share of one pass over one set."""

    def __init__(self) -> None:
        self.rows = 0
        self._parts: list[BatchScores] = []
        self._index: list[int] = []
        self.micro_step: MicroStep | None = None
        self._last_row = 0

    def add(self, batch: Batch, scores: BatchScores, last_row: int) -> None:
        """`last_row` is how many of the scores are those of the batch's last row."""
        self.rows += len(batch)
        self._parts.append(scores.detached())
        self._index += batch.index or ()
        self.micro_step = batch.micro_step
        self._last_row = last_row

    def drop_last_row(self) -> None:
        self._parts[-1] = self._parts[-1].detached(rows=-self._last_row or None)

    def finish(self, device: torch.device, world_size: int) -> Evaluated | None:
        """All ranks call this, and get the same."""
        mine = joined(self._parts).detached("cpu") if self._parts else None
        parts, indices = zip(*gather_ranks((mine, self._index), world_size), strict=True)
        if not any(parts):
            return None
        scores, index = joined(parts), [at for part in indices for at in part]
        if index:
            scores = scores.in_order(torch.from_numpy(np.argsort(index)))
        last = self.micro_step
        whole = last.fingerprint if last and len(index) == last.size else None
        return Evaluated(scores.detached(device), whole)


class Evaluations:
    """The evaluations under way, one for each loader, and the scores that today's weights got in the last ones."""

    def __init__(self) -> None:
        self._under_way: defaultdict[int, Evaluation] = defaultdict(Evaluation)
        self.latest: Validation = {}

    def __getitem__(self, loader: int) -> Evaluation:
        return self._under_way[loader]

    def begin(self) -> None:
        """Start with no rows."""
        self._under_way.clear()

    def end(self, sets: list[Evaluated], *, has_reference: bool) -> None:
        """Keep the log-probs of the splits that were scored whole."""
        self._under_way.clear()
        names = ("logp", "ref_logp") if has_reference else ("logp",)
        self.latest = {}
        for scores, fingerprint in sets:
            if fingerprint is not None:
                sides = zip(("reply", "rejected"), own_replies(scores.detached("cpu")).values(), strict=False)
                self.latest[fingerprint] = {side: {name: getattr(of, name) for name in names} for side, of in sides}

    def forget(self) -> None:
        """Drop the kept log-probs, because the weights have changed."""
        self.latest = {}


def summarize(loss: Loss, scores: BatchScores) -> dict[str, Tensor]:
    """The metrics of a whole set, with one baseline for all of it."""
    rewards, desirable = labelled_rewards(loss, scores)
    metrics = new_metrics(loss).to(rewards.device)
    record(metrics, loss, scores, losses(loss, scores, baseline_of(loss, scores)))
    auroc = RewardAUROC(len(rewards), sync_on_compute=False).to(rewards.device)
    auroc.update(torch.arange(len(rewards), device=rewards.device), rewards, desirable)
    return metrics.compute() | auroc.compute()
