"""Adaptive KL: while the estimate lies far below 0 its clamp hides it, and a few partners are enough to watch it."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lit_align._core.batch import Batch

DECAY = 0.7  # of the running sums, at each optimizer step
STANDARD_ERRORS = 2.0  # of the next estimate's distance from the running mean, whose own error is counted too
MARGIN = 0.1  # nats, so that rounding never decides
WATCHED_SHARE, FEWEST_WATCHED = 1 / 8, 2


@dataclass
class KLWatch:
    """The running moments of the partners' log-ratios, and what they say about the next step. Equal on all ranks."""

    count: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    resting: bool = False  # the next step scores only a few partners, and takes the clamped estimate to be 0

    @staticmethod
    def moments(log_ratios: Tensor) -> Tensor:
        """Negative values are drawn towards 0. That errs on the safe side, and a long reply's is then no outlier."""
        tamed = torch.where(log_ratios > 0, log_ratios, 2 - 2 * (1 - log_ratios.clamp(max=0)).sqrt())
        return torch.stack([tamed.sum(), tamed.square().sum()])

    def update(self, count: float, total: float, squares: float, rows: float) -> None:
        """Add one optimizer step's sums. `rows` is how many partners a full estimate is the mean of."""
        self.count, self.total = DECAY * self.count + count, DECAY * self.total + total
        self.squares = DECAY * self.squares + squares
        self.resting = False
        if self.count > FEWEST_WATCHED and rows:
            error = math.sqrt(self._variance() * (1 / rows + 1 / self.count))
            self.resting = self.total / self.count + STANDARD_ERRORS * error < -MARGIN

    def lower_bound(self) -> float:
        """Return the clamped estimate that the running sums can vouch for. While the watch rests, that is 0."""
        if self.count <= FEWEST_WATCHED:
            return 0.0
        return max(0.0, self.total / self.count - STANDARD_ERRORS * math.sqrt(self._variance() / self.count))

    def _variance(self) -> float:
        return max(0, self.squares - self.total**2 / self.count) / (self.count - 1)


def watched_rows(batch: Batch) -> frozenset[int]:
    """Return the rows whose partners a resting step scores: by index, or else by position. No layout changes them."""
    step = batch.micro_step
    if step is None:
        return _few_of(tuple(range(len(batch))))
    return _few_of(step.step_index or sum(step.rows_by_rank, ()))


@lru_cache(maxsize=1)  # all micro-steps of a step ask for the same
def _few_of(step_rows: tuple[int, ...]) -> frozenset[int]:
    rows = np.array(step_rows, np.int64)
    distinct = np.unique(rows)
    chosen = np.random.default_rng(int(rows.sum())).permutation(distinct)
    return frozenset(chosen[: max(FEWEST_WATCHED, math.ceil(WATCHED_SHARE * len(rows)))].tolist())
