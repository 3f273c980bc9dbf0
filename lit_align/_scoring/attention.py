"""Attention over a packed stream, segment by segment. It runs on every device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_align._scoring.plan import Stream


def by_segment(
    stream: Stream, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    """(1, heads, tokens, size) in, (1, tokens, heads, size) out. Keys and values cover the unfed trunks too."""
    lengths = stream.lengths
    # One split, not a slice each: the gradient of a slice is as large as the whole stream.
    queries, keys, values = query.split(lengths[stream.first :], 2), key.split(lengths, 2), value.split(lengths, 2)
    outputs = []
    for index, q in enumerate(queries, stream.first):
        seen = (*stream.segments[index].context, index)
        k, v = (torch.cat([parts[i] for i in seen], 2) if len(seen) > 1 else parts[index] for parts in (keys, values))
        outputs.append(_attend(stream, q, k, v, scale, window, softcap).transpose(1, 2))
    return torch.cat(outputs, 1)


def _attend(
    stream: Stream, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    own, total = q.size(2), k.size(2)
    before = total - own
    if window is not None and total <= window:
        window = None
    if softcap is not None or q.device.type != "cpu":  # other devices' fused kernels take no mask with grouped heads
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    if softcap is not None:
        weights = torch.tanh(q @ k.transpose(2, 3) * (scale / softcap)) * softcap + _mask(stream, q, total, window)
        return weights.softmax(-1, dtype=torch.float32).to(v.dtype) @ v
    grouped = q.size(1) != k.size(1)
    if window is None and before == 0:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)
    if window is None and own > max(before, 512):
        # `is_causal` aligns top-left. Dummy queries buy its halved work and spare a mask of quadratic size.
        q = F.pad(q, (0, 0, before, 0))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)[:, :, before:]
    return F.scaled_dot_product_attention(q, k, v, _mask(stream, q, total, window), scale=scale, enable_gqa=grouped)


def _mask(stream: Stream, q: Tensor, total: int, window: int | None) -> Tensor:
    """Additive, since SDPA would turn a boolean mask into a new float one for each layer and keep them all."""
    name = (q.size(2), total, window, q.dtype)
    if name not in stream.memo:
        positions = torch.arange(total, device=q.device)
        distance = positions[-q.size(2) :, None] - positions
        hidden = (distance < 0) | (distance >= (window or total))
        stream.memo[name] = torch.zeros_like(hidden, dtype=q.dtype).masked_fill_(hidden, -torch.inf)
    return stream.memo[name]
