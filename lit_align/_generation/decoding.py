"""Two ways to decode a batch: a loop that wastes nothing, and transformers' own for the models that it cannot serve."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from lit_align._core.batch import Prompt
from lit_align._core.patching import patched
from lit_align._scoring.attention import KERNELS
from lit_align._scoring.features import pixel_inputs

Perturb = Callable[[Sequence[int], Tensor], Tensor]  # from the numbers of some rows and their logits, to new logits


class Job(NamedTuple):
    """One batch to decode. Each step takes the likeliest token, after `perturb`."""

    prompts: Sequence[Prompt]
    max_new_tokens: int
    ends: list[int]
    banned: list[int]  # tokens that are never taken
    perturb: Perturb | None
    together: bool  # all ranks make the same forward calls

    def scores(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        """Return the scores of which each row's next token has the highest."""
        for token in self.banned:
            logits[:, token] = -torch.inf
        return self.perturb(rows, logits) if self.perturb else logits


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
    """Return each prompt's new tokens. Equal prompts are fed once, and a reply that has ended leaves the batch."""
    distinct = {prompt.key: prompt for prompt in job.prompts}
    ids, mask = _padded(list(distinct.values()), job, model.device)
    place = {key: at for at, key in enumerate(distinct)}
    kept = [place[prompt.key] for prompt in job.prompts]  # for each live reply, its row in the last forward call
    live = list(range(len(job.prompts)))
    replies: list[list[int]] = [[] for _ in live]
    name, cache = str(_cache_argument(model)), None
    for _ in range(job.max_new_tokens):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
        with sdpa_kernel(KERNELS):
            output = model(
                input_ids=ids,
                attention_mask=mask,
                position_ids=positions,
                use_cache=True,
                logits_to_keep=1,
                **{name: cache},
            )
        cache, logits = getattr(output, name), output.logits[kept, -1].float()
        tokens = job.scores(live, logits).argmax(1).tolist()
        for row, token in zip(live, tokens, strict=True):
            replies[row].append(token)
        going = [at for at, token in enumerate(tokens) if token not in job.ends]
        if not going:
            break
        rows = [kept[at] for at in going]
        if rows != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(rows, device=mask.device))
        mask = nn.functional.pad(mask[rows], (0, 1), value=1)
        ids = torch.tensor([[tokens[at]] for at in going], device=mask.device)
        live, kept = [live[at] for at in going], list(range(len(going)))
    return replies


def with_transformers(model: Any, job: Job) -> list[list[int]]:
    """Return each prompt's new tokens, from `generate` with a blank generation config."""
    from transformers import GenerationConfig, LogitsProcessorList

    ids, mask = _padded(job.prompts, job, model.device)
    blank = GenerationConfig()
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
            logits_processor=LogitsProcessorList([lambda _, logits: job.scores(range(len(logits)), logits)]),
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
    rows = [torch.tensor(prompt.tokens, dtype=torch.long, device=device) for prompt in prompts]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=_pad(job), padding_side="left")
    mask = nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    return ids, mask
