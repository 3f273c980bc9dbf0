"""What the data side and the model side say to each other. Neither imports the other."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch


@dataclass(frozen=True)
class BatchSpec:
    """What a module needs of its batches."""

    tokenizer: Any
    paired: bool
    needs_kl: bool
    max_positions: int | None = None  # the longest sequence the model takes, where it says
    label_weights: tuple[float, float] = (1.0, 1.0)  # the loss's, of desirable and undesirable rows


class Completion(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray  # one bool a token: false on the user's and tools' turns inside a completion


class Row(NamedTuple):
    """One example, or one pair, as tokens."""

    prompt: np.ndarray  # at least one token
    completions: tuple[Completion, ...]  # (completion,) or (chosen, rejected); each scores at least one token
    desirable: bool  # true for a pair
    partner: Completion | None  # another prompt's completion, for the KL estimate, cut to fit behind this prompt
    source: str  # "file:line"


class Rows(Protocol):
    """A prepared split, as far as the model side knows it."""

    fingerprint: str  # of the tokens, labels and partners: equal on every machine, wherever the file lies

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class Step(NamedTuple):
    """Where a micro-batch stands in the job. Equal on all ranks, so decisions made from it need no collective."""

    fingerprint: str  # of the split
    size: int  # rows in the split
    dealt: tuple[tuple[int, ...], ...]  # for each rank, the rows it holds in this micro-step
    window_rows: int  # rows in the whole optimizer step, over all ranks
    accumulation: int  # micro-steps in it
    tokens: int  # in this micro-step, over all ranks


class Batch:
    """One rank's rows for one micro-step. There may be none, at the end of an epoch.

    Not a dataclass or a mapping, so that Lightning and DeepSpeed neither walk nor cast what it holds.
    """

    def __init__(self, split: Rows, step: Step, rank: int) -> None:
        self.step = step
        self.rank = rank
        self.index = step.dealt[rank]
        self.rows = [split[i] for i in self.index]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield torch.tensor(self.index)  # Lightning's `self.log` infers the batch size from the first tensor it finds
