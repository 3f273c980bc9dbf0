"""Attention over a packed stream in one variable-length kernel call, for CUDA in half precision."""

import inspect

import numpy as np
import torch
from torch import Tensor

from lit_align._batch import Completion
from lit_align._scoring.attention import by_segment
from lit_align._scoring.plan import Plan, Stream
from lit_align._util import to_device


def in_one_call(
    stream: Stream, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    """As `by_segment`. Each segment's keys and values are gathered behind those of its trunks."""
    if softcap is not None:  # the kernel has none
        return by_segment(stream, query, key, value, scale, window, softcap)
    from torch.nn.attention.varlen import varlen_attn

    if "varlen" not in stream.memo:
        stream.memo["varlen"] = _layout(stream, query.device)
    gather, *bounds = stream.memo["varlen"]
    # Autocast does not know this kernel, and rotary embeddings hand it fp32.
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    q, k, v = (x[0].transpose(0, 1).to(dtype) for x in (query, key, value))
    k, v = k.index_select(0, gather), v.index_select(0, gather)
    options: dict = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:
        options["enable_gqa"] = q.size(1) != k.size(1)
    else:
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    output = varlen_attn(q.contiguous(), k, v, *bounds, **options)
    assert isinstance(output, Tensor)
    return output[None]


def _layout(stream: Stream, device: torch.device) -> tuple[Tensor, Tensor, Tensor, int, int]:
    lengths = stream.lengths
    spans = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    fed = range(stream.first, len(lengths))
    seen = [np.concatenate([spans[j] for j in (*stream.segments[i].context, i)]) for i in fed]
    own, total = lengths[stream.first :], [len(span) for span in seen]
    starts_q, starts_k = (to_device(np.cumsum([0, *sizes]), device, torch.int32) for sizes in (own, total))
    return to_device(np.concatenate(seen), device), starts_q, starts_k, max(own), max(total)


def disagreement(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernel cannot be trusted here, if so. Its causal mask must align bottom-right, in backward too."""
    prompts = [np.arange(40), np.arange(20), np.arange(50, 57)]
    requests = [(p, Completion(np.arange(n), np.ones(n, bool))) for p in prompts for n in (3, 19)]
    generator = torch.Generator().manual_seed(0)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            stream = Plan(prompts, device).stream(requests, feed_trunks=True)
            inputs = [torch.randn(1, heads, stream.ids.numel(), 64, generator=generator) for heads in (4, 2, 2)]
            q, k, v = (x.to(device, dtype).requires_grad_() for x in inputs)
            for window in (None, 5):
                outputs = [attend(stream, q, k, v, 0.2, window, None) for attend in (in_one_call, by_segment)]
                results = [(out, *torch.autograd.grad(out.float().square().sum(), (q, k, v))) for out in outputs]
                if not all((got - want).norm() <= 0.03 * want.norm() for got, want in zip(*results, strict=True)):
                    return "its results differ from SDPA's"
    except (RuntimeError, TypeError, ImportError) as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return None
