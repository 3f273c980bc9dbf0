"""Answers a few prompts with a model that is in memory, and may be in training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lit_align._core import images
from lit_align._core.batch import BatchSpec, Prompt
from lit_align._core.errors import UserError
from lit_align._core.patching import all_patched
from lit_align._core.ranks import from_first_rank
from lit_align._data.formats.columns import Columns, Seen
from lit_align._data.formats.example import BadRow, Example
from lit_align._data.formats.pictures import RowImages
from lit_align._data.formats.turns import read_turns
from lit_align._data.prepare import uses_template
from lit_align._data.prompts import encode_prompts
from lit_align._data.settings import DataSettings
from lit_align._generation import sampling
from lit_align._models.placement import Placement


def reply(
    model: Any,
    placement: Placement,
    spec: BatchSpec,
    data: DataSettings | None,
    prompts: Sequence[Any],
    max_new_tokens: int,
    temperature: float,
) -> list[str]:
    """Return the text of one reply to each prompt. `data` says how plain prompts were formatted in training."""
    if isinstance(prompts, str) or any(isinstance(prompt, dict) for prompt in prompts):
        raise UserError("generate takes a list of prompts. Put a single text or conversation in a list.")
    if max_new_tokens < 1 or not temperature >= 0:
        raise UserError("generate needs a max_new_tokens of 1 or more, and a temperature of 0 or more.")
    try:
        examples = [_read(prompt, spec) for prompt in prompts]
    except BadRow as error:
        raise UserError(f"generate cannot read a prompt: {error}.") from None
    settings = DataSettings(chat_format=data.chat_format, day=data.day) if data else DataSettings()
    limit = settings.token_limit(spec.max_positions)
    encoded = [prompt for prompt in encode_prompts(examples, spec, settings, limit) if prompt is not None]
    if len(encoded) < len(examples):
        raise UserError(f"A prompt is longer than the model's {limit:,} tokens.")
    randomness = None
    if temperature:
        ranks = placement.world_size if placement.sharded else 1
        seeds = from_first_rank(torch.randint(2**62, (len(encoded),)).tolist(), ranks)
        randomness = sampling.Randomness(seeds, temperature)
    replies = generate_in_place(model, placement, spec.tokenizer, encoded, max_new_tokens, randomness)
    templated = uses_template(settings, spec.tokenizer)
    return [
        each.text if templated or example.is_chat else sampling.continuation(spec.tokenizer, prompt, each)
        for example, prompt, each in zip(examples, encoded, replies, strict=True)
    ]


def _read(prompt: Any, spec: BatchSpec) -> Example:
    """Return a prompt as text or as turns, with its images stored."""
    if isinstance(prompt, str):
        return Example(images.as_text(prompt), ())
    fields = Columns(None).pick({"messages": prompt}, Seen())
    anywhere = DataSettings(image_root="/")  # the caller's own code names the images, and no log
    pictures = RowImages(fields, Path(), 0, anywhere, takes_images=bool(spec.vision))
    example = Example(read_turns(fields["messages"]), ())
    if example.unread:
        raise BadRow(example.unread)
    return pictures.placed_in(example)


def generate_in_place(
    model: Any,
    placement: Placement,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    max_new_tokens: int,
    randomness: sampling.Randomness | None = None,
) -> list[sampling.Reply]:
    """Return the replies of a policy as its strategy holds it, and leave it in its mode."""
    if placement.fsdp:  # peft's `generate` goes around the `forward` that gathers the weights
        torch.distributed.fsdp.register_fsdp_forward_method(model, "generate")
    together = placement.sharded and placement.world_size > 1
    with all_patched(model.modules(), "training", False):
        return sampling.generate(model, tokenizer, prompts, max_new_tokens, randomness, together=together)
