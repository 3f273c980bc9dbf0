"""Generate a model's replies to some prompts."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from lit_align._core.batch import Prompt
from lit_align._core.ranks import to_device
from lit_align._generation import decoding

BATCH_TOKENS = 8192
CACHE_BYTES = 2 << 30
MOST_ROWS = 512  # of a batch, which bounds its logits
_NOISE = 1 << 22  # numbers. Half of them must be more than any vocabulary
_PLACEHOLDERS = ("image", "video", "audio", "vision_start", "boi")  # as a model's config names their tokens


class Reply(NamedTuple):
    """A generated reply."""

    text: str
    ids: list[int]  # without the end token
    stopped: bool
    end: int | None = None  # the token that it stopped on

    @property
    def written(self) -> list[int]:
        """All tokens that the model wrote, with the end token."""
        return self.ids if self.end is None else [*self.ids, self.end]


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
    batch_tokens: int | None = None,
    together: bool = False,
) -> list[Reply]:
    """Return a reply to each prompt. Of the model's generation config, only its end tokens are used.

    Replies are greedy by default, so that two differ only if the models do, and no penalty hides a loop.
    With `together`, all ranks of a sharded model call this with the same prompts, and make the same forward calls.
    """
    ends = _end_tokens(model, tokenizer)
    if positions := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        room = prompt_room(positions, max_new_tokens)
        prompts = [prompt if len(prompt) <= room or prompt.images else Prompt(prompt.ids[-room:]) for prompt in prompts]
        max_new_tokens = positions - room
    banned = _placeholder_tokens(model)
    shrinks = decoding.can_shrink(model) and not together
    replies = {}
    for batch in batches(model, prompts, max_new_tokens, BATCH_TOKENS if together else batch_tokens):
        perturb = _sampler(randomness, batch, max_new_tokens, model.device) if randomness else None
        job = decoding.Job([prompts[i] for i in batch], max_new_tokens, ends, banned, perturb, together)
        decode = decoding.shrinking if shrinks and not job.prompts[0].images else decoding.with_transformers
        for i, ids in zip(batch, decode(model, job), strict=True):
            at = next((at for at, token in enumerate(ids) if token in ends), len(ids))
            end = ids[at] if at < len(ids) else None
            replies[i] = Reply(tokenizer.decode(ids[:at]), ids[:at], end is not None, end)
    return [replies[i] for i in range(len(prompts))]


def batches(
    model: Any, prompts: Sequence[Prompt], max_new_tokens: int, budget: int | None = None
) -> Iterator[list[int]]:
    """Yield the numbers of each batch's prompts. Equal prompts stay together, as far as the budget allows."""
    budget, pads = budget or _budget(model), decoding.takes_padding(model)
    equal: dict[bytes, list[int]] = {}
    for number, prompt in enumerate(prompts):
        if pads and not prompt.images:
            equal.setdefault(prompt.key, []).append(number)
        else:
            yield [number]
    groups = []
    for numbers in equal.values():
        most = max(1, min(MOST_ROWS, budget // (len(prompts[numbers[0]]) + max_new_tokens)))
        groups += [numbers[at : at + most] for at in range(0, len(numbers), most)]
    batch: list[int] = []
    for group in sorted(groups, key=lambda group: len(prompts[group[0]])):
        rows, length = len(batch) + len(group), len(prompts[group[0]])
        # Halfway through the replies, at most half of a row is padding.
        is_too_long = batch and length > 2 * len(prompts[batch[0]]) + max_new_tokens // 2
        if batch and (is_too_long or rows > MOST_ROWS or rows * (length + max_new_tokens) > budget):
            yield batch
            batch = []
        batch += group
    if batch:
        yield batch


def _budget(model: Any) -> int:
    """Return how many tokens' keys and values fit into `CACHE_BYTES`, or into a quarter of the weights' size."""
    from lit_align._generation import kv_cache

    config = model.config.get_text_config()
    if not (decoding.can_shrink(model) and kv_cache.suits(model.config)):
        return BATCH_TOKENS  # all prompts of a batch then run in one forward pass
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = 2 * config.num_hidden_layers * heads * size * model.dtype.itemsize
    return max(CACHE_BYTES, sum(weight.nbytes for weight in model.parameters()) // 4) // per_token


def prompt_room(positions: int, max_new_tokens: int) -> int:
    """The longest prompt that a model of this many positions can answer. A reply gets at most half of them."""
    return positions - min(max_new_tokens, positions // 2)


def _sampler(randomness: Randomness, batch: list[int], steps: int, device: torch.device) -> decoding.Perturb:
    """Return a function that adds Gumbel noise to the logits, after which the greedy choice is a sample.

    Two models that get the same noise give the same reply for as long as they nearly agree. Drawing a number for each
    word of the vocabulary is slow, so each token's noise is a stretch of one long table, from a random place.
    """
    from transformers import TopPLogitsWarper

    places = np.array([np.random.default_rng(randomness.seeds[i]).integers(_NOISE // 2, size=steps) for i in batch])

    def perturb(rows: Sequence[int], step: int, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.div_(randomness.temperature)
        if randomness.top_p < 1:
            logits = TopPLogitsWarper(randomness.top_p)(None, logits)
        stretches = _gumbel_noise(device).unfold(0, logits.size(1), 1)
        return logits.add_(stretches[to_device(places[rows, step], device)])

    return perturb


@cache
def _gumbel_noise(device: torch.device) -> torch.Tensor:
    return to_device(np.random.default_rng(0).gumbel(size=_NOISE), device, torch.float32)


def continuation(tokenizer: Any, prompt: Prompt, reply: Reply) -> str:
    """The text that a reply adds to a plain prompt. Decoded alone, it may lose the space that it starts with."""
    end = prompt.tokens[-4:].tolist()
    before, whole = tokenizer.decode(end), tokenizer.decode(end + reply.ids)
    return whole.removeprefix(before) if whole.startswith(before) else reply.text


def _placeholder_tokens(model: Any) -> list[int]:
    """Return the tokens that stand for an image or other media. A reply that held one could not be scored."""
    names = [f"{kind}_token_{suffix}" for kind in _PLACEHOLDERS for suffix in ("id", "index")]
    tokens = {getattr(model.config, name, None) for name in names}
    size = model.config.get_text_config().vocab_size
    return sorted(token for token in tokens if token is not None and token < size)


def _end_tokens(model: Any, tokenizer: Any) -> list[int]:
    configured = model.generation_config.eos_token_id
    ends = [tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])]
    return sorted({token for token in ends if token is not None})
