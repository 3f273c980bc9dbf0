"""FlashAttention's two variable-length ops on a CPU, so that torch's own `varlen_attn` runs there."""

from contextlib import contextmanager

import torch
from torch.library import _scoped_library


def _spans(q, k, v, starts_q, starts_k, causal, scale, left):
    """Yield each sequence's places, its keys and values for every query head, and its masked logits."""
    assert q.size(2) == v.size(2) <= 256 and q.size(2) % 8 == 0 and q.dtype == k.dtype == v.dtype
    for at in range(len(starts_q) - 1):
        asking, seen = slice(*starts_q[at : at + 2].tolist()), slice(*starts_k[at : at + 2].tolist())
        keys, values = (x[seen].float().repeat_interleave(q.size(1) // x.size(1), 1).transpose(0, 1) for x in (k, v))
        logits = q[asking].float().transpose(0, 1) @ keys.mT * scale
        back = torch.arange(keys.size(1))[-logits.size(1) :, None] - torch.arange(keys.size(1))
        hidden = (back < 0) if causal else (back < 0) | (back > left)
        yield asking, seen, keys, values, logits.masked_fill(hidden, -torch.inf)


def _forward(q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left, **_):
    output, lse = torch.empty_like(q), torch.empty(q.size(1), len(q))
    for asking, _, _, values, logits in _spans(q, k, v, starts_q, starts_k, causal, scale, window_size_left):
        output[asking] = (logits.softmax(2) @ values).transpose(0, 1)
        lse[:, asking] = logits.logsumexp(2)
    return output, lse, *(torch.empty(0) for _ in range(3))


def _backward(grad, q, k, v, output, lse, starts_q, starts_k, max_q, max_k, dropout, causal, *_, **options):
    """As the paper's: the softmax's correction comes from the saved output."""
    scale, left = options["scale"], options["window_size_left"]
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    for asking, seen, keys, values, logits in _spans(q, k, v, starts_q, starts_k, causal, scale, left):
        weights, given = (logits - lse[:, asking, None]).exp(), grad[asking].float().transpose(0, 1)
        correction = (given * output[asking].transpose(0, 1)).sum(2, keepdim=True)
        of_logits = weights * (given @ values.mT - correction) * scale
        dq[asking] = (of_logits @ keys).transpose(0, 1)
        for target, part in ((dk, of_logits.mT @ q[asking].float().transpose(0, 1)), (dv, weights.mT @ given)):
            target[seen] = part.unflatten(0, (k.size(1), -1)).sum(1).transpose(0, 1)
    return dq, dk, dv


@contextmanager
def on_the_cpu():
    with _scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", _forward, "CPU")
        library.impl("_flash_attention_backward", _backward, "CPU")
        yield
