"""Generate from held-out prompts, and measure what goes wrong in replies: no end, no content, loops."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lit_align._report import stats

BATCH_TOKENS = 8192  # bounds the key-value cache
NGRAM = 3


class Reply(NamedTuple):
    text: str
    ids: list[int]  # without the end token
    stopped: bool


def repetition(ids: Sequence[int]) -> float:
    """The share of token trigrams that occurred earlier in the same reply."""
    grams = [tuple(ids[i : i + NGRAM]) for i in range(len(ids) - NGRAM + 1)]
    return 1 - len(set(grams)) / len(grams) if grams else 0.0


def generate(model: Any, tokenizer: Any, prompts: Sequence[np.ndarray], max_new_tokens: int) -> list[Reply]:
    """Greedy, so that two replies differ only if the models do, and with no penalty to hide a loop."""
    ends = _end_tokens(model, tokenizer)
    if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        max_new_tokens = min(max_new_tokens, positions // 2)
        prompts = [prompt[-(positions - max_new_tokens) :] for prompt in prompts]
    pad = ends[0] if ends else 0
    replies = {}
    for batch in _batches([len(prompt) for prompt in prompts], max_new_tokens):
        rows = [torch.tensor(prompts[i], dtype=torch.long, device=model.device) for i in batch]
        inputs = _pad_left(rows, pad)
        output = model.generate(
            input_ids=inputs,
            attention_mask=_pad_left([torch.ones_like(row) for row in rows], 0),
            max_new_tokens=max_new_tokens,
            eos_token_id=ends or None,
            pad_token_id=pad,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            use_cache=True,
            synced_gpus=False,  # the other ranks are not here
        )
        for i, ids in zip(batch, output[:, inputs.shape[1] :].tolist(), strict=True):
            end = next((at for at, token in enumerate(ids) if token in ends), len(ids))
            replies[i] = Reply(tokenizer.decode(ids[:end]), ids[:end], end < len(ids))
    return [replies[i] for i in range(len(prompts))]


def summarize(before: Sequence[Reply], after: Sequence[Reply]) -> dict[str, Any]:
    """Each measure's mean before and after, and its change on the same prompts."""
    old, new = _measure(before), _measure(after)
    return {
        name: {"before": old[name].mean(), "after": new[name].mean(), "change": stats.mean(new[name] - old[name])}
        for name in old
    }


def _measure(replies: Sequence[Reply]) -> dict[str, np.ndarray]:
    return {
        "stopped": np.array([reply.stopped for reply in replies], float),
        "empty": np.array([not reply.text.strip() for reply in replies], float),
        "repetition": np.array([repetition(reply.ids) for reply in replies]),
        "tokens": np.array([len(reply.ids) for reply in replies], float),
    }


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return sorted({token for token in ends if token is not None})


def _batches(lengths: list[int], new_tokens: int) -> Iterator[list[int]]:
    """Prompts of like length together, so that little of the work is padding."""
    batch: list[int] = []
    for i in sorted(range(len(lengths)), key=lengths.__getitem__):
        width = lengths[i] + new_tokens
        if batch and (width * (len(batch) + 1) > BATCH_TOKENS or width > 2 * (lengths[batch[0]] + new_tokens)):
            yield batch
            batch = []
        batch.append(i)
    yield batch


def _pad_left(rows: list[torch.Tensor], value: int) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
