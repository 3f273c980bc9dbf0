"""Lay a batch out as one flat token stream in which nothing is computed twice.

Prompts form a tree of trunks, split where they stop being equal. Each distinct completion is a branch on its prompt's
trunk. A branch starts with the prompt's last token and lacks its own last, so that every position predicts a target.
A reply that a later prompt of its conversation holds needs no branch: it is scored where it lies in the trunks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_align._core.batch import SHORTEST_SHARED, Continuations, Prompt, Request
from lit_align._core.images import Image
from lit_align._core.ranks import to_device


class PassResult(NamedTuple):
    """The result of one forward pass, packed or padded."""

    logits: Tensor  # a row for each scored token. From the chunked head, it holds only the target's log-prob
    aux_loss: Any  # a mixture of experts' balancing loss, if the model gave one
    by_token: list[Tensor]  # for each request, of its scored tokens
    states: dict[int, Tensor]  # at those tokens, for each layer that the option `output_hidden_states` lists

    @property
    def logps(self) -> Tensor:
        """The summed log-prob of each request."""
        return torch.stack([tokens.sum() for tokens in self.by_token])


class Segment(NamedTuple):
    """A run of tokens in a stream: a trunk or a branch."""

    ids: np.ndarray
    position: int  # of its first token, which is also the number of tokens before it
    context: tuple[int, ...]  # the trunks that it sees, in order
    long: bool  # its row is past LongRoPE's switch
    prompt: Prompt  # one that it is a part of, or a reply to


@dataclass
class Stream:
    """The input of one forward pass."""

    segments: list[Segment]  # trunks, then branches
    first: int  # segments before this one are not fed: what layers need of them comes from an earlier pass
    ids: Tensor
    positions: Tensor
    keep: Tensor  # the positions whose next token is scored
    targets: Tensor
    counts: list[int]  # scored tokens of each distinct request
    order: list[int]  # for each request, which of those it is
    trunks: int  # how many of the segments are trunks
    memories: list[Any]  # the trunks' keys, values and states, in the layers' order. One pass adds, the next takes
    remembering: bool  # whether a later pass will go on from these trunks
    memo: dict[Any, Any] = field(default_factory=dict)  # masks and indices, made once for all layers

    def stop_remembering(self) -> None:
        """Note that the forward pass is over. Backward may run its layers again."""
        self.remembering = False

    @property
    def lengths(self) -> list[int]:
        return [len(segment.ids) for segment in self.segments]

    def long_tokens(self) -> Tensor:
        long = np.repeat([segment.long for segment in self.segments[self.first :]], self.lengths[self.first :])
        return to_device(long, self.ids.device, torch.bool)[None]

    def images(self) -> list[Image]:
        """Return the images among the fed tokens, in their order. A trunk never ends inside one."""
        found: list[Image] = []
        for segment in self.segments[self.first : self.trunks]:
            prompt = segment.prompt
            counts = [image.vision.spelling(image.key).tokens for image in prompt.images]
            starts = np.flatnonzero(prompt.ids < 0)[np.cumsum([0, *counts])[:-1]] - segment.position
            found += [
                image for image, start in zip(prompt.images, starts, strict=True) if 0 <= start < len(segment.ids)
            ]
        return found

    def by_request(self, token_logps: Tensor) -> list[Tensor]:
        """Return each request's share of the scored tokens' log-probs."""
        parts = token_logps.split(self.counts)
        return [parts[branch] for branch in self.order]


class Plan:
    """The trunks of some prompts, and streams of completions on them.

    `long` marks the rows that are past LongRoPE's switch. They are rotated otherwise, and share nothing with the rest.
    """

    def __init__(self, prompts: Sequence[Prompt], device: torch.device, long: Sequence[bool] = ()) -> None:
        self.device = device
        self.trunks: list[Segment] = []
        self._memories: list[Any] = []
        self._paths: dict[tuple[bytes, bool], tuple[int, ...]] = {}
        self._continuations: dict[bool, Continuations] = {}
        for kind in (False, True):
            of_kind = [prompt for prompt, is_long in _marked(prompts, long) if is_long == kind]
            self._grow(of_kind, kind)
            self._continuations[kind] = Continuations(of_kind)

    def _grow(self, prompts: list[Prompt], long: bool) -> None:
        pending: list[tuple[list[Prompt], int, tuple[int, ...]]] = [(prompts, 0, ())]
        while pending:
            members, start, path = pending.pop()
            groups: dict[bytes, list[Prompt]] = {}
            for prompt in members:
                if start == len(prompt) - 1:
                    self._paths[prompt.key, long] = path
                else:
                    groups.setdefault(_key(prompt.ids[:-1][start : start + SHORTEST_SHARED]), []).append(prompt)
            for group in groups.values():
                end = _common_length(group, start)
                pending.append((group, end, (*path, len(self.trunks))))
                self.trunks.append(Segment(group[0].ids[start:end], start, path, long, group[0]))

    @property
    def trunk_tokens(self) -> int:
        return sum(len(trunk.ids) for trunk in self.trunks)

    def stream(
        self, requests: Sequence[Request], *, feed_trunks: bool, long: Sequence[bool] = (), remember: bool = False
    ) -> Stream:
        """Return one pass's input. With `remember`, its layers keep what a later pass will need of the trunks."""
        segments = list(self.trunks)
        branches: dict[tuple[bytes, ...], int] = {}
        order, keep, targets = [], [], []
        offset = self.trunk_tokens if feed_trunks else 0
        for (prompt, reply), is_long in _marked(requests, long):
            ids, scored = reply
            key = (prompt.key, _key(ids), _key(scored))
            if key not in branches:
                branches[key] = len(branches)
                holder = self._continuations[is_long].holder((prompt, reply)) if feed_trunks else None
                if holder is None:
                    fed_ids = np.concatenate([prompt.ids[-1:], ids[:-1]])
                    segments.append(
                        Segment(fed_ids, len(prompt) - 1, self._paths[prompt.key, is_long], is_long, prompt)
                    )
                    keep.append(offset + np.flatnonzero(scored))
                    offset += len(ids)
                else:
                    keep.append(self._places(holder, is_long)[len(prompt) - 1 + np.flatnonzero(scored)])
                targets.append(ids[scored])
            order.append(branches[key])
        first = 0 if feed_trunks else len(self.trunks)
        fed = segments[first:]
        columns = ([_fed_ids(s) for s in fed], [s.position + np.arange(len(s.ids)) for s in fed], keep, targets)
        tokens, positions, kept, wanted = (to_device(np.concatenate(column), self.device) for column in columns)
        counts = [len(places) for places in keep]
        tensors = tokens[None], positions[None], kept, wanted
        return Stream(segments, first, *tensors, counts, order, len(self.trunks), self._memories, remember)

    def _places(self, prompt: Prompt, long: bool) -> np.ndarray:
        """Return where each of a prompt's tokens but its last lies in a stream that feeds the trunks."""
        starts = np.cumsum([0, *(len(trunk.ids) for trunk in self.trunks)])
        return np.concatenate([np.arange(starts[at], starts[at + 1]) for at in self._paths[prompt.key, long]])


def _fed_ids(segment: Segment) -> np.ndarray:
    return Prompt(segment.ids, segment.prompt.images).tokens


def _marked(rows: Sequence[Any], long: Sequence[bool]) -> list[tuple[Any, bool]]:
    return list(zip(rows, long or [False] * len(rows), strict=True))


def _key(ids: np.ndarray) -> bytes:
    return ids.astype(np.int32, copy=False).tobytes()


def _common_length(prompts: list[Prompt], start: int) -> int:
    """Return where prompts that are equal up to `start` first differ, or where the shortest has one token left."""
    shortest = min(len(prompt) for prompt in prompts) - 1
    table = np.stack([prompt.ids[start:shortest] for prompt in prompts])
    differences = np.flatnonzero((table != table[0]).any(axis=0))
    return start + int(differences[0]) if len(differences) else shortest
