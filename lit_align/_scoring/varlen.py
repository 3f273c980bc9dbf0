"""Attention over a packed stream in one variable-length kernel call, for CUDA in half precision."""

import inspect
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lit_align._core.batch import Completion, Prompt
from lit_align._core.ranks import to_device
from lit_align._scoring.attention import by_segment, in_compute_dtype
from lit_align._scoring.copies import Copy, with_copies
from lit_align._scoring.plan import Plan, Stream

LARGEST_HEAD = 256


def in_one_call(
    stream: Stream,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    *,
    sinks: Tensor | None = None,
    chunk: int | None = None,
) -> Tensor:
    """As `by_segment`, which takes what the kernel cannot. A segment's keys are gathered behind those of its trunks."""
    size = query.size(3)
    chunked = chunk is not None and any(s.position + len(s.ids) > chunk for s in stream.segments)
    if softcap is not None or chunked or size != value.size(3) or size > LARGEST_HEAD or size % 8:
        return by_segment(stream, query, key, value, scale, window, softcap, sinks=sinks, chunk=chunk)
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    if ("varlen", query.device) not in stream.memo:  # a large model's layers lie on several devices
        stream.memo["varlen", query.device] = _layout(stream, query.device)
    gather, *bounds = stream.memo["varlen", query.device]
    q, k, v = (x[0].transpose(0, 1) for x in in_compute_dtype(query, key, value))
    options: dict = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # before torch had it, grouped heads needed no flag
        options["enable_gqa"] = q.size(1) != k.size(1)

    def attend(keys: Tensor, values: Tensor) -> Tensor:
        if sinks is None:
            return cast(Tensor, varlen_attn(q.contiguous(), keys, values, *bounds, **options))
        output, lse = varlen_attn(q.contiguous(), keys, values, *bounds, return_aux=AuxRequest(lse=True), **options)
        return _WithSinks.apply(output, lse.detach(), sinks)

    return with_copies(attend, *(Copy(lambda x: x.index_select(0, gather), [x]) for x in (k, v)))[None]


class _WithSinks(torch.autograd.Function):
    """Turns the kernel's output into that of a softmax with one more logit for each head, which has no value.

    That scales each query's output by `sigmoid(lse - sink)`. The kernel's backward takes no gradient for `lse`, but
    it is exact once the output that it saved, and the gradient that it gets, are both scaled so.
    """

    @staticmethod
    def forward(ctx: Any, output: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
        kept = torch.sigmoid(lse.T - sinks.float())[..., None]
        output.data.mul_(kept)
        ctx.save_for_backward(output, kept)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:  # type: ignore[override]
        output, kept = ctx.saved_tensors
        of_sinks = ((grad * output).sum(2, dtype=torch.float32) * (kept[..., 0] - 1)).sum(0)
        return torch.mul(grad, kept, out=torch.empty_like(output)), None, of_sinks


def _layout(stream: Stream, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int, int]:
    lengths = stream.lengths
    spans = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    fed = range(stream.first, len(lengths))
    seen = [np.concatenate([spans[j] for j in (*stream.segments[i].context, i)]) for i in fed]
    own, total = lengths[stream.first :], [len(span) for span in seen]
    starts_q, starts_k = (to_device(np.cumsum([0, *sizes]), device, torch.int32) for sizes in (own, total))
    return to_device(np.concatenate(seen), device), starts_q, starts_k, max(own), max(total)


def disagreement(device: torch.device, dtype: torch.dtype, *, with_sinks: bool = False) -> str | None:
    """Why the kernel cannot be trusted here, if so. Its causal mask must align bottom-right, in backward too."""
    prompts = [Prompt(np.arange(40)), Prompt(np.arange(20)), Prompt(np.arange(50, 57))]
    requests = [(p, Completion(np.arange(n), np.ones(n, bool))) for p in prompts for n in (3, 19)]
    generator = torch.Generator().manual_seed(0)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            stream = Plan(prompts, device).stream(requests, feed_trunks=True)
            inputs = [torch.randn(1, heads, stream.ids.numel(), 64, generator=generator) for heads in (4, 2, 2)]
            q, k, v = (x.to(device, dtype).requires_grad_() for x in inputs)
            sinks = torch.linspace(-1, 3, 4, device=device) if with_sinks else None
            for window in (None, 5):
                outputs = [way(stream, q, k, v, 0.2, window, None, sinks=sinks) for way in (in_one_call, by_segment)]
                results = [(out, *torch.autograd.grad(out.float().square().sum(), (q, k, v))) for out in outputs]
                if not all((got - want).norm() <= 0.03 * want.norm() for got, want in zip(*results, strict=True)):
                    return "its results differ from SDPA's"
    except (RuntimeError, TypeError, ImportError) as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return None
