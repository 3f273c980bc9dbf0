"""The plain path: one right-padded row per sequence. The fallback for any model, and the packed path's oracle."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_align._core.batch import Request
from lit_align._core.ranks import to_device
from lit_align._scoring import longrope
from lit_align._scoring.logits import Logits, pick
from lit_align._scoring.plan import PassResult


def score(
    model: nn.Module, requests: Sequence[Request], device: torch.device, head: Logits | None, **options: Any
) -> PassResult:
    """One forward pass. With `head`, only the scored tokens go through the head, in chunks."""
    width = max(len(prompt) + len(completion.ids) for prompt, completion in requests)
    ids, real, scored = (np.zeros((len(requests), width), np.int64) for _ in range(3))
    for row, (prompt, completion) in enumerate(requests):
        end = len(prompt) + len(completion.ids)
        # Not with the padding token, on which transformers asks for a mask.
        ids[row] = np.pad(np.concatenate([prompt.ids, completion.ids]), (0, width - end), mode="edge")
        real[row, :end] = 1
        scored[row, len(prompt) : end] = completion.scored
    # No token sees the padding behind it, and a mask takes quadratic memory. But a router's loss must leave it out.
    masked = head is None or options.get("output_router_logits")
    if masked and "attention_mask" in inspect.signature(model.forward).parameters:
        options["attention_mask"] = to_device(real[:, :-1], device)
    if hasattr(model, "generation_config"):
        options["use_cache"] = False
    rows, columns = np.nonzero(scored[:, 1:])
    places, targets = (to_device(rows, device), to_device(columns, device)), to_device(ids[rows, columns + 1], device)
    with (
        longrope.by_row(model, lambda: to_device(longrope.long_rows(model, requests), device, torch.bool)[:, None]),
        head.as_logps(model, lambda hidden: hidden.to(device)[places], targets) if head else nullcontext(),
    ):
        output = model(to_device(ids[:, :-1], device), **options)
    logits = _logits(output)[0 if head else places]
    logps = logits[:, 0] if head else pick(logits, targets)
    by_token = list(logps.split(scored.sum(1).tolist()))
    states = {at: output.hidden_states[at][places] for at in options.get("output_hidden_states", ())}
    return PassResult(logits, getattr(output, "aux_loss", None), by_token, states)


def _logits(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, dict):
        return output["logits"]
    return output.logits if hasattr(output, "logits") else output[0]
