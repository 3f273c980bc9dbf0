"""Two ways to decode a batch: a loop that wastes nothing, and transformers' own for the models that it cannot serve."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from lit_align._core.batch import Prompt
from lit_align._core.patching import patched
from lit_align._core.ranks import to_device
from lit_align._scoring.attention import KERNELS
from lit_align._scoring.features import pixel_inputs

Perturb = Callable[[Sequence[int], int, Tensor], Tensor]  # from the rows' numbers, the step and logits, to new logits


class Job(NamedTuple):
    """One batch to decode. Each step takes the likeliest token, after `perturb`."""

    prompts: Sequence[Prompt]
    max_new_tokens: int
    ends: list[int]
    banned: list[int]  # tokens that are never taken
    perturb: Perturb | None
    together: bool  # all ranks make the same forward calls

    def scores(self, rows: Sequence[int], step: int, logits: Tensor) -> Tensor:
        """Return the scores of which each row's next token has the highest."""
        for token in self.banned:
            logits[:, token].fill_(-torch.inf)
        return self.perturb(rows, step, logits) if self.perturb else logits


def _inner(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _arguments(model: Any) -> set[str]:
    return set(inspect.signature(type(_inner(model)).forward).parameters)


def _cache_argument(model: Any) -> str | None:
    """Return the name under which the model takes its cache. Releases of transformers differ."""
    return next((name for name in ("cache", "past_key_values") if name in _arguments(model)), None)


def takes_padding(model: Any) -> bool:
    """Return whether a batch leaves each reply as it is. RWKV reads its padding, and mixes the rows of its state."""
    return _cache_argument(model) is not None


def can_shrink(model: Any) -> bool:
    """Return whether `shrinking` serves this model. With LongRoPE, transformers must rebuild the cache midway."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None)
    is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    takes_positions = {"position_ids", "logits_to_keep"} <= _arguments(model)
    return takes_padding(model) and takes_positions and "longrope" not in str(rope) and not is_spread


@torch.no_grad()
def shrinking(model: Any, job: Job) -> list[list[int]]:
    """Return each prompt's new tokens. Equal prompts are fed once, and a reply that has ended leaves the batch.

    The host waits for the device once a step, for the tokens.
    """
    from transformers import masking_utils

    from lit_align._generation import kv_cache

    name, device = str(_cache_argument(model)), model.device

    def forward(ids: Tensor, cache: Any, **inputs: Tensor) -> Any:
        with sdpa_kernel(KERNELS):
            return model(input_ids=ids, use_cache=True, logits_to_keep=1, **{name: cache}, **inputs)

    def feed(ids: np.ndarray, cache: Any) -> None:
        positions = torch.arange(ids.shape[1], device=device) + cache.get_seq_length()
        forward(to_device(ids, device), cache, position_ids=positions.expand(len(ids), -1))

    live = list(range(len(job.prompts)))
    cache: Any = None
    if kv_cache.suits(model.config) and min(map(len, job.prompts)) > 1:
        ids, mask = _padded(job.prompts, job, device)
        cache = kv_cache.PromptCache(feed, [prompt.ids[:-1] for prompt in job.prompts], job.max_new_tokens, device)
        ids, kept = ids[:, -1:], live  # for each live reply, its row in the forward call
    else:
        distinct = {prompt.key: prompt for prompt in job.prompts}
        ids, mask = _padded(list(distinct.values()), job, device)
        place = {key: at for at, key in enumerate(distinct)}
        kept = [place[prompt.key] for prompt in job.prompts]
    replies: list[list[int]] = [[] for _ in live]
    for step in range(job.max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
        with patched(masking_utils, "_ignore_causal_mask_sdpa", lambda *_, **__: False):  # it would read the mask
            output = forward(ids, cache, attention_mask=mask, position_ids=positions)
        cache, logits = getattr(output, name), output.logits[:, -1].float()
        if len(kept) != len(logits):
            logits = logits[to_device(kept, device)]
        tokens = job.scores(live, step, logits).argmax(1).tolist()
        for row, token in zip(live, tokens, strict=True):
            replies[row].append(token)
        going = _in_their_places([at for at, token in enumerate(tokens) if token not in job.ends])
        if not going:
            break
        rows = [kept[at] for at in going]
        if rows != list(range(len(mask))):
            index = to_device(rows, device)
            mask = mask[index]
            if isinstance(cache, kv_cache.PromptCache):
                cache.keep(rows)
            else:
                cache.reorder_cache(index)
        mask = nn.functional.pad(mask, (0, 1), value=1)
        ids = to_device([[tokens[at]] for at in going], device)
        live, kept = [live[at] for at in going], list(range(len(going)))
    return replies


def _in_their_places(rows: list[int]) -> list[int]:
    """Return some rows in the order that moves the fewest: the last ones fill the gaps."""
    present, last = set(rows), reversed(rows)
    return [place if place in present else next(last) for place in range(len(rows))]


def with_transformers(model: Any, job: Job) -> list[list[int]]:
    """Return each prompt's new tokens, from `generate` with a blank generation config."""
    from transformers import GenerationConfig, LogitsProcessorList

    ids, mask = _padded(job.prompts, job, model.device)
    blank = GenerationConfig()

    def scores(so_far: Tensor, logits: Tensor) -> Tensor:
        return job.scores(range(len(logits)), so_far.size(1) - ids.size(1), logits)

    with patched(_inner(model), "generation_config", blank), patched(model, "generation_config", blank):
        output = model.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=job.max_new_tokens,
            eos_token_id=job.ends or None,
            pad_token_id=_pad(job),
            do_sample=False,
            use_cache=True,
            synced_gpus=job.together,
            logits_processor=LogitsProcessorList([scores]),
            **_image_inputs(model, job.prompts[0]),
        )
    return output[:, ids.size(1) :].tolist()


def _image_inputs(model: Any, prompt: Prompt) -> dict[str, Tensor]:
    """Return what the model needs for the images of a prompt that is alone in its batch."""
    if not prompt.images:
        return {}
    kinds = torch.tensor(prompt.ids < 0, dtype=torch.long, device=model.device)[None]
    inputs = pixel_inputs(prompt.images, model.device) | {"token_type_ids": kinds, "mm_token_type_ids": kinds}
    return {name: value for name, value in inputs.items() if name in _arguments(model)}


def _pad(job: Job) -> int:
    return job.ends[0] if job.ends else 0


def _padded(prompts: Sequence[Prompt], job: Job, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the prompts padded on the left, and their attention mask."""
    rows = [torch.tensor(prompt.tokens, dtype=torch.long) for prompt in prompts]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=_pad(job), padding_side="left")
    mask = nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    return to_device(ids, device), to_device(mask, device)
