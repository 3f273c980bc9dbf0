"""A key-value cache for decoding that is allocated once. transformers' own copies all of itself for each token."""

from collections.abc import Callable, Sequence
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lit_align._core.packing import pack
from lit_align._core.ranks import to_device

PROMPT_TOKENS = 1024  # in one forward pass. So few prompts are nearly of one length


def suits(config: Any) -> bool:
    """Return whether keys and values are all that a model's layers remember."""
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in DynamicCache(config=config).layers)


class _Layer(DynamicLayer):
    """One layer's keys and values, as views of two tensors that have room for the replies."""

    def __init__(self, like: DynamicLayer, rows: int, length: int, room: int) -> None:
        super().__init__()
        self.whole = [x.new_empty(rows, x.size(1), length + room, x.size(3)) for x in (like.keys, like.values)]
        self.device, self.is_initialized = like.keys.device, True
        self.show(rows, length)

    def show(self, rows: int, length: int) -> None:
        self.keys, self.values = (x[:rows, :, :length] for x in self.whole)

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.show(len(key_states), self.keys.size(2) + 1)
        self.keys[:, :, -1:], self.values[:, :, -1:] = key_states, value_states
        return self.keys, self.values


class PromptCache(Cache):
    """The keys and values of some prompts, padded on the left.

    The start that all prompts share is computed once, and so is each distinct prompt.

    Args:
        feed: It runs the model on token ids, behind those of a cache, to which it adds theirs.
        room: How many more tokens each row will get.
    """

    layers: list[_Layer]

    def __init__(
        self, feed: Callable[[np.ndarray, Cache], None], prompts: Sequence[np.ndarray], room: int, device: torch.device
    ) -> None:
        super().__init__(layers=[])
        rows_of: dict[tuple[int, ...], list[int]] = {}
        for row, prompt in enumerate(prompts):
            rows_of.setdefault(tuple(prompt.tolist()), []).append(row)
        distinct = sorted(rows_of, key=len)
        start, width = commonprefix(distinct)[: len(distinct[0]) - 1], len(distinct[-1])
        shared = DynamicCache()
        if start:
            feed(np.array([start]), shared)
        for group in pack(distinct, PROMPT_TOKENS, lambda prompt: {prompt: len(prompt) - len(start)}):
            cache = DynamicCache([[x.expand(len(group), -1, -1, -1) for x in layer[:2]] for layer in shared])
            padded = [prompt + prompt[-1:] * (len(group[-1]) - len(prompt)) for prompt in group]
            feed(np.array(padded)[:, len(start) :], cache)  # no token sees the padding to its right
            if not self.layers:
                self.layers = [_Layer(layer, len(prompts), width, room) for layer in cache.layers]
            places = [(row, at, len(prompt)) for at, prompt in enumerate(group) for row in rows_of[prompt]]
            rows, sources, lengths = to_device(places, device).T
            positions = (torch.arange(width, device=device) - width + lengths[:, None]).clamp(min=0)
            for ours, theirs in zip(self.layers, cache.layers, strict=True):
                ours.keys[rows] = theirs.keys[sources[:, None], :, positions].transpose(1, 2)
                ours.values[rows] = theirs.values[sources[:, None], :, positions].transpose(1, 2)

    def keep(self, rows: list[int]) -> None:
        """Keep these rows, in this order. One that stays in its place is not copied."""
        moves = [(place, row) for place, row in enumerate(rows) if place != row]
        places, sources = to_device(moves, self.layers[0].device).reshape(-1, 2).T
        for layer in self.layers:
            for states in (layer.keys, layer.values):
                states[places] = states[sources]
            layer.show(len(rows), layer.keys.size(2))
