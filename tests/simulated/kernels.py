"""The ops that only CUDA has, or that differ there, on host tensors. Each holds to what the real kernel checks."""

import torch

from tests.simulated.machine import SM, require, wait

HALF = (torch.float16, torch.bfloat16)


def _spans(q, k, v, starts_q, starts_k, max_q, max_k, causal, scale, left, right):
    """Yield each sequence's places, its keys and values for every query head, its masked logits, and the scale."""
    require(SM >= 80, "FlashAttention only supports Ampere GPUs or newer.")
    require(q.dtype in HALF and q.dtype == k.dtype == v.dtype, "FlashAttention only support fp16 and bf16 data type")
    require(starts_q.dtype == starts_k.dtype == torch.int32, "cu_seqlens must have dtype int32")
    require(
        starts_q.is_contiguous() and starts_k.is_contiguous() and len(starts_q) == len(starts_k) > 1, "bad cu_seqlens"
    )
    require(
        all(x.dim() == 3 and x.stride(2) == 1 for x in (q, k, v)), "Input tensor must have contiguous last dimension"
    )
    require(q.size(2) <= 256 and q.size(2) % 8 == 0, "head_size must be a multiple of 8, and at most 256")
    require(k.shape == v.shape and q.size(2) == k.size(2) and q.size(1) % k.size(1) == 0, "bad heads in key or value")
    # The real kernel does not check these three, and would read or leave rubbish.
    require(all(x.data_ptr() % 16 == x.stride(0) % 8 == x.stride(1) % 8 == 0 for x in (q, k, v)), "misaligned address")
    require(starts_q[-1] == len(q) and starts_k[-1] == len(k), "cu_seqlens do not cover the tokens")
    require(starts_q.diff().max() <= max_q and starts_k.diff().max() <= max_k, "max_seqlen is too small")
    scale, right = scale or q.size(2) ** -0.5, 0 if causal else right
    for at in range(len(starts_q) - 1):
        asking, seen = slice(*starts_q[at : at + 2].tolist()), slice(*starts_k[at : at + 2].tolist())
        keys, values = (x[seen].float().repeat_interleave(q.size(1) // x.size(1), 1).transpose(0, 1) for x in (k, v))
        logits = q[asking].float().transpose(0, 1) @ keys.mT * scale
        back = torch.arange(keys.size(1) - logits.size(1), keys.size(1))[:, None] - torch.arange(keys.size(1))
        for distance, limit in ((back, left), (-back, right)):
            if limit is not None and limit >= 0:
                logits.masked_fill_(distance > limit, -torch.inf)
        yield asking, seen, keys, values, logits, scale


def _flash(q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, debug, *, scale=None, **more):
    output, lse = torch.empty_like(q), torch.empty(q.size(1), len(q), dtype=torch.float32)
    window = more.get("window_size_left"), more.get("window_size_right")
    for asking, _, _, values, logits, _ in _spans(q, k, v, starts_q, starts_k, max_q, max_k, causal, scale, *window):
        output[asking], lse[:, asking] = (logits.softmax(2) @ values).transpose(0, 1), logits.logsumexp(2)
    return output, lse, torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), q.new_empty(0)


def _flash_backward(grad, q, k, v, output, lse, starts_q, starts_k, max_q, max_k, dropout, causal, *_, **more):
    require(grad.dtype == output.dtype == q.dtype, "query and dout must have the same dtype")
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    options = causal, more.get("scale"), more.get("window_size_left"), more.get("window_size_right")
    for asking, seen, keys, values, logits, scale in _spans(q, k, v, starts_q, starts_k, max_q, max_k, *options):
        weights, given = (logits - lse[:, asking, None]).exp(), grad[asking].float().transpose(0, 1)
        of_logits = weights * (given @ values.mT - (given * output[asking].transpose(0, 1)).sum(2, True)) * scale
        dq[asking] = (of_logits @ keys).transpose(0, 1)
        for target, part in ((dk, of_logits.mT @ q[asking].float().transpose(0, 1)), (dv, weights.mT @ given)):
            target[seen] = part.unflatten(0, (k.size(1), -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


def _rms_norm(x, shape, weight, eps):
    require(
        len(shape) == 1 and weight.dtype == x.dtype and list(weight.shape) == shape, "the norm's weight does not fit"
    )
    rstd = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * rstd * weight).to(x.dtype), rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    require(grad.dtype == x.dtype, f"expected scalar type {x.dtype} but found {grad.dtype}")
    unit, scaled = x * rstd, grad.float() * weight
    both = rstd * (scaled - unit * (scaled * unit).mean(-1, keepdim=True)), (grad * unit).reshape(-1, *shape).sum(0)
    return tuple(each.to(x.dtype) if want else None for each, want in zip(both, wanted, strict=True))


def _mm_to(a, b, dtype):
    require(a.dtype == b.dtype and (dtype == a.dtype or (dtype == torch.float32 and a.dtype in HALF)), "bad out_dtype")
    return (a.float() @ b.float()).to(dtype)


def _grouped_mm(a, b, offs=None, *more):  # The CPU's kernel makes the same checks of dtypes, strides and offsets.
    require(a.data_ptr() % 16 == b.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
    if not (SM // 10 in (9, 10) and a.dtype == torch.bfloat16):
        wait("_grouped_mm")
    return torch._grouped_mm(a, b, offs, *more)


KERNELS = {
    "aten._flash_attention_forward.default": _flash,
    "aten._flash_attention_backward.default": _flash_backward,
    "aten._fused_rms_norm.default": _rms_norm,
    "aten._fused_rms_norm_backward.default": _rms_norm_backward,
    "aten.mm.dtype": _mm_to,
    "aten._grouped_mm.default": _grouped_mm,
    "aten.histc.default": lambda x, *more: torch.histc(x.double(), *more).to(x.dtype),
    "aten._softmax.default": lambda x, dim, wide: (x.float() if wide else x).softmax(dim),
    "aten._log_softmax.default": lambda x, dim, wide: (x.float() if wide else x).log_softmax(dim),
    "aten._softmax_backward_data.default": lambda g, y, dim, to: (y * (g - (g * y).sum(dim, True))).to(to),
    "aten._log_softmax_backward_data.default": lambda g, y, dim, to: (g - y.exp() * g.sum(dim, True)).to(to),
}
