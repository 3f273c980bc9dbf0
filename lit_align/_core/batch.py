"""The types that the data side and the model side share. Neither imports the other."""

from bisect import bisect_right
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch

from lit_align._core.images import Image, Vision


@dataclass(frozen=True)
class BatchSpec:
    """What a module needs of its batches."""

    tokenizer: Any
    paired: bool
    needs_kl: bool
    max_positions: int | None = None  # the longest sequence the model takes, where it says
    label_weights: tuple[float, float] = (1.0, 1.0)  # the loss's, of desirable and undesirable rows
    supervised: bool = False  # the loss learns from desirable replies alone, so a row needs no label
    chat_template_kwargs: Mapping[str, Any] | None = None
    vision: Vision | None = None  # of a model that takes images
    anchored: bool = False  # training may also score unrated turns


@dataclass(frozen=True, eq=False)
class Prompt:
    """What a reply is scored behind. Two prompts are the same exactly when their keys are."""

    ids: np.ndarray  # at least one token. Those of an image are negative, and drawn from a hash of its content
    images: tuple[Image, ...] = ()

    @property
    def tokens(self) -> np.ndarray:
        """The ids that the model is fed."""
        return np.where(self.ids < 0, self.images[0].vision.token, self.ids) if self.images else self.ids

    @cached_property
    def key(self) -> bytes:
        return self.ids.astype("<i4").tobytes()

    def __len__(self) -> int:
        return len(self.ids)


def prompt_of(ids: np.ndarray, keys: Sequence[str], vision: Vision | None) -> Prompt:
    """Return a prompt with the images of these keys."""
    return Prompt(ids, tuple(Image(key, vision) for key in keys) if vision else ())


class Completion(NamedTuple):
    """The tokens of one reply."""

    ids: np.ndarray
    scored: np.ndarray  # one bool a token: false on the user's and tools' turns inside a completion

    def cut(self, length: int) -> "Completion":
        return Completion(self.ids[:length], self.scored[:length])


SHORTEST_SHARED = 8  # sharing fewer tokens between prompts saves less than the extra attention call costs
Request = tuple[Prompt, Completion]  # something to score
Side = Literal["reply", "rejected", "partner"]  # the completions that a row can hold


class Row(NamedTuple):
    """One labelled reply, or one pair, as tokens."""

    prompt: Prompt
    reply: Completion  # of a pair, the chosen one. Each completion scores at least one token
    desirable: bool = True
    rejected: Completion | None = None  # only in a pair
    partner: Completion | None = None  # another prompt's reply, for KTO's KL estimate
    source: str = ""  # "file:line"
    extra: Mapping[str, float] | None = None  # the row's `data.extra_columns`

    @property
    def replies(self) -> tuple[Completion, ...]:
        """The row's own completions."""
        return (self.reply,) if self.rejected is None else (self.reply, self.rejected)

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(len(reply.ids) for reply in self.replies)

    def side(self, side: Side) -> Completion:
        """The reply stands in for a missing partner, so that every rank makes the same calls. Its score is not used."""
        return getattr(self, side) or self.reply


def pieces_of(request: Request) -> dict[Hashable, int]:
    """Return the lengths of a request's prompt and reply, each by a hash of its content."""
    prompt, reply = request
    prompt_hash = hash(prompt.key)
    reply_hash = hash((prompt_hash, reply.ids.tobytes(), reply.scored.tobytes()))
    return {prompt_hash: len(prompt), reply_hash: len(reply.ids)}


class Rows(Protocol):
    """A prepared split, as far as the model side knows it."""

    fingerprint: str  # of the tokens, labels and partners: equal on every machine, wherever the file lies

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...


class AnchorRows(Rows, Protocol):
    """Unrated turns, each of which is scored beside one row of the training split."""

    def of(self, rows: Iterable[int]) -> list[Row]: ...


class PreparedData:
    """A DataModule whose rows are all known before the run, so that the reference can score them first."""

    splits: Mapping[str, Rows]
    batch_size: int
    max_tokens: int | None = None  # in one forward pass
    hold_out: Mapping[str, Any] | None = None  # how the training data was divided, for the run to store

    def anchors(self) -> AnchorRows | None:
        """Return the unrated turns that are trained on, if there are any. All ranks get the same."""
        return None

    def epoch_steps(self) -> int | None:
        """Return the optimizer steps of a whole epoch under the Trainer."""
        return None

    def largest_pass(self) -> Sequence[Row]:
        """Return the rows of the largest training pass, with their unrated turns. All ranks get the same."""
        return []


class MicroStep(NamedTuple):
    """Which rows every rank holds in one micro-step. All ranks have it, so deciding by it needs no collective."""

    fingerprint: str  # of the split
    size: int  # rows in the split
    rows_by_rank: tuple[tuple[int, ...], ...]
    step_rows: int  # in the whole optimizer step, over all ranks
    accumulation: int  # micro-steps in it
    step_index: tuple[int, ...] = ()  # the rows of the whole optimizer step, in any order. By default this micro-step's
    worked_out: bool = False  # the DataModule chose the micro-steps, so no result may depend on them
    continues_step: bool = False  # it is not its optimizer step's first


class Batch:
    """One rank's rows for one micro-step. There may be none, at the end of an epoch.

    Not a dataclass or a mapping, so that Lightning and DeepSpeed neither walk nor cast what it holds.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        micro_step: MicroStep | None = None,
        rank: int = 0,
        split: Rows | None = None,
    ) -> None:
        self.rows = rows
        self.micro_step = micro_step  # None for the rows of a user's own DataLoader
        self.rank = rank
        self.extra_names = tuple(split[0].extra or ()) if split is not None and not rows else ()  # for want of a row

    @staticmethod
    def at(split: Rows, micro_step: MicroStep, rank: int) -> "Batch":
        return Batch([split[i] for i in micro_step.rows_by_rank[rank]], micro_step, rank, split=split)

    @property
    def index(self) -> tuple[int, ...] | None:
        """Where each row stands in its split. None for the rows of a user's own DataLoader."""
        return None if self.micro_step is None else self.micro_step.rows_by_rank[self.rank]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[torch.Tensor]:
        yield torch.zeros(len(self))  # Lightning's `self.log` infers the batch size from the first tensor it finds


class Continuations:
    """Finds the prompt that holds a reply, as the next prompt of a conversation does. That reply costs no tokens."""

    def __init__(self, prompts: Iterable[Prompt]) -> None:
        self._by_key = {prompt.key: prompt for prompt in prompts}
        self.keys = sorted(self._by_key)

    def holder(self, request: Request) -> Prompt | None:
        """Return a prompt that goes on after all the tokens that scoring the reply reads, or None."""
        prompt, reply = request
        at = bisect_right(self.keys, prompt.key)
        if at == len(self.keys) or not self.keys[at].startswith(prompt.key):
            return None
        read = prompt.key + Prompt(reply.ids[: np.flatnonzero(reply.scored)[-1]]).key
        at = bisect_right(self.keys, read)
        return self._by_key[self.keys[at]] if at < len(self.keys) and self.keys[at].startswith(read) else None
