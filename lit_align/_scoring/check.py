"""The start-up check's yardstick: a few short rows, and how far rounding alone moves their logits.

A fixed tolerance that is wide enough for bf16 on every model lets real faults through. So it is measured on the model.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_align._core.batch import Completion, Prompt, Request
from lit_align._scoring import padded

_MARGIN = 2  # a path may differ by this many times the measured rounding


def probe(model: Any) -> list[Request]:
    """Prompts of which two share their start, and two completions on each.

    Common words, where the vocabulary's size is known. Its first ids are often untrained special tokens, whose
    log-probs bf16 rounding alone moves by a tenth.
    """
    size = model.config.get_text_config().vocab_size if hasattr(model, "generation_config") else 32
    ids = size // 50 + np.random.default_rng(0).integers(min(size // 2, 500), size=64)
    prompts = [ids[:11], np.concatenate([ids[:9], ids[20:23]]), ids[30:33], ids[24:29], ids[34:38]]
    completions = [Completion(ids[start : start + n], np.ones(n, bool)) for start, n in ((40, 4), (50, 6))]
    return [(Prompt(prompt), completion) for completion in completions for prompt in prompts]


def coarsest_dtype(model: nn.Module, device: torch.device) -> torch.dtype:
    """The least precise type that the model computes in. TF32 has fp16's precision."""
    dtypes: set[torch.dtype | None] = {parameter.dtype for parameter in model.parameters()}
    dtypes |= {getattr(module, "compute_dtype", None) for module in model.modules()}  # of quantized layers
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtypes.add(torch.float16)
    if dtypes <= {torch.float32, torch.float64, None}:
        return torch.float32
    return torch.float16 if torch.float16 in dtypes and torch.bfloat16 not in dtypes else torch.bfloat16


class Expected(NamedTuple):
    """What the model gives for the probe on the plain path."""

    logps: Tensor
    logits: Tensor
    rounding: float | None  # the median token's `_distances` when every layer rounds otherwise; None in fp32

    @staticmethod
    def of(model: Any, device: torch.device) -> "Expected":
        plain = padded.score(model, probe(model), device, None)
        logps, logits = plain.logps, plain.logits
        dtype = coarsest_dtype(model, device)
        if dtype == torch.float32:
            return Expected(logps, logits, None)
        with _rounding_otherwise(model, dtype):
            other = padded.score(model, probe(model), device, None).logits
        return Expected(logps, logits, _distances(other, logits).median().item())

    def matches(self, logits: Tensor) -> bool:
        """In half precision the median token decides, since rounding sends a few tokens to other experts."""
        distances = _distances(logits, self.logits)
        if self.rounding is None:
            return bool(distances.mean() <= 1e-3)
        return bool(distances.median() <= _MARGIN * self.rounding)


def _distances(logits: Tensor, expected: Tensor) -> Tensor:
    """For each token, how much its logits differ, as a share of how much they vary over the vocabulary."""
    logits, expected = (x.float().nan_to_num(torch.nan, 0, 0) for x in (logits, expected))  # some ban tokens by -inf
    return (logits - expected).std(1) / expected.std(1).clamp(min=1e-12)


@contextmanager
def _rounding_otherwise(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Move each linear layer's outputs by up to one rounding step, as another order of summing would."""
    generator, step = torch.Generator().manual_seed(0), torch.finfo(dtype).eps

    def move(_: nn.Module, __: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):  # a router, which also returns its choices
            return output
        noise = torch.rand(output.shape, generator=generator, device="cpu", dtype=torch.float32) - 0.5
        return (output * (1 + step * noise.to(output.device))).to(output.dtype)

    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                stack.enter_context(module.register_forward_hook(move))
        yield
