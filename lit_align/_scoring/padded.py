"""The plain path: one right-padded row per sequence. The fallback for any model, and the packed path's oracle."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_align._scoring.plan import Request
from lit_align._util import to_device


def score(model: nn.Module, requests: Sequence[Request], device: torch.device, **options: Any) -> tuple[Tensor, Any]:
    """Summed log-probs, and the model's output."""
    width = max(len(prompt) + len(completion.ids) for prompt, completion in requests)
    ids, real, scored = (np.zeros((len(requests), width), np.int64) for _ in range(3))
    for row, (prompt, completion) in enumerate(requests):
        end = len(prompt) + len(completion.ids)
        ids[row, :end] = np.concatenate([prompt, completion.ids])
        real[row, :end] = 1
        scored[row, len(prompt) : end] = completion.scored
    if hasattr(model, "generation_config"):
        options["use_cache"] = False
    if "attention_mask" in inspect.signature(model.forward).parameters:  # a causal model can do without
        options["attention_mask"] = to_device(real[:, :-1], device)
    output = model(to_device(ids[:, :-1], device), **options)
    rows, columns = np.nonzero(scored[:, 1:])
    logits = _logits(output)[to_device(rows, device), to_device(columns, device)]
    logps = pick(logits, to_device(ids[rows, columns + 1], device))
    return torch.stack([part.sum() for part in logps.split(scored.sum(1).tolist())]), output


def pick(logits: Tensor, targets: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]


def _logits(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    if isinstance(output, dict):
        return output["logits"]
    return output.logits if hasattr(output, "logits") else output[0]
