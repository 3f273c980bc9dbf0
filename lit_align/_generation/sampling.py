"""Generate a model's replies to some prompts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from lit_align._core.batch import Prompt
from lit_align._core.packing import pack_padded

BATCH_TOKENS = 8192  # bounds the key-value cache


class Reply(NamedTuple):
    """A generated reply."""

    text: str
    ids: list[int]  # without the end token
    stopped: bool


class Randomness(NamedTuple):
    """How to sample. Each reply has its own seed, so it does not depend on the others in its batch."""

    seeds: Sequence[int]
    temperature: float = 1.0
    top_p: float = 1.0


def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    randomness: Randomness | None = None,
    *,
    batch_tokens: int = BATCH_TOKENS,
    together: bool = False,
) -> list[Reply]:
    """Greedy by default, so that two replies differ only if the models do, and with no penalty to hide a loop.

    With `together`, all ranks of a sharded model call this with the same prompts, and make the same forward calls.
    """
    ends = _end_tokens(model, tokenizer)
    tokens = [prompt.ids for prompt in prompts]
    if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        room = prompt_room(positions, max_new_tokens)
        tokens, max_new_tokens = [prompt[-room:] for prompt in tokens], positions - room
    pad = ends[0] if ends else 0
    replies = {}

    for batch in pack_padded([len(prompt) + max_new_tokens for prompt in tokens], batch_tokens):
        rows = [torch.tensor(tokens[i], dtype=torch.long, device=model.device) for i in batch]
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
            synced_gpus=together,
            logits_processor=_sampler(randomness, batch, model.device) if randomness else None,
        )
        for i, ids in zip(batch, output[:, inputs.shape[1] :].tolist(), strict=True):
            end = next((at for at, token in enumerate(ids) if token in ends), len(ids))
            replies[i] = Reply(tokenizer.decode(ids[:end]), ids[:end], end < len(ids))
    return [replies[i] for i in range(len(prompts))]


def prompt_room(positions: int, max_new_tokens: int) -> int:
    """The longest prompt that a model of this many positions can answer. A reply gets at most half of them."""
    return positions - min(max_new_tokens, positions // 2)


def _sampler(randomness: Randomness, batch: list[int], device: torch.device) -> Any:
    """Adds Gumbel noise to the logits, after which the greedy choice is a sample."""
    from transformers import LogitsProcessorList, TopPLogitsWarper

    generators = [torch.Generator(device).manual_seed(randomness.seeds[i]) for i in batch]

    def perturb(ids: Any, logits: Any) -> torch.Tensor:
        logits = logits / randomness.temperature
        if randomness.top_p < 1:
            logits = TopPLogitsWarper(randomness.top_p)(ids, logits)
        uniform = torch.stack([torch.rand(logits.size(1), generator=each, device=device) for each in generators])
        return logits - uniform.log_().neg_().log_()

    return LogitsProcessorList([perturb])


def continuation(tokenizer: Any, prompt: Prompt, reply: Reply) -> str:
    """The text that a reply adds to a plain prompt. Decoded alone, it may lose the space that it starts with."""
    end = prompt.ids[-4:].tolist()
    before, whole = tokenizer.decode(end), tokenizer.decode(end + reply.ids)
    return whole.removeprefix(before) if whole.startswith(before) else reply.text


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return sorted({token for token in ends if token is not None})


def _pad_left(rows: list[torch.Tensor], value: int) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value, padding_side="left")
