"""Both attention paths against the formula, on one row at a time."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

from lit_align._core.batch import Completion, Prompt
from lit_align._scoring import attention
from lit_align._scoring.attention import by_segment
from lit_align._scoring.plan import Plan
from lit_align._scoring.varlen import in_one_call
from tests import flash

CPU = torch.device("cpu")


def formula(q, k, v, scale, window=None, softcap=None, sinks=None, chunk=None):
    """(heads, tokens, size) in and out. The queries are the last tokens."""
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    key_at = torch.arange(k.size(1))
    query_at = key_at[-q.size(1) :, None]
    seen = (key_at <= query_at) & (query_at - key_at < (window or 10**9))
    if chunk:
        seen &= key_at // chunk == query_at // chunk
    logits = q @ k.mT * scale
    weights = (softcap * torch.tanh(logits / softcap) if softcap else logits).exp() * seen
    return weights / (weights.sum(2, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])) @ v


def stream_of(prompts, replies, feed_trunks=True):
    prompts = [Prompt(ids) for ids in prompts]
    requests = [(p, Completion(np.arange(n), np.ones(n, bool))) for p in prompts for n in replies]
    return Plan(prompts, CPU).stream(requests, feed_trunks=feed_trunks)


def row_by_row(stream, q, k, v, *settings):
    spans = torch.arange(k.size(2)).split(stream.lengths)
    outputs = []
    for index, queries in enumerate(q[0].split(stream.lengths[stream.first :], 1), stream.first):
        row = torch.cat([spans[i] for i in (*stream.segments[index].context, index)])
        outputs.append(formula(queries, k[0][:, row], v[0][:, row], *settings))
    return torch.cat(outputs, 1).transpose(0, 1)[None]


@pytest.mark.parametrize("attend", [by_segment, in_one_call])
@given(
    prompts=st.lists(st.integers(1, 25), min_size=1, max_size=3),
    replies=st.lists(st.integers(1, 14), min_size=1, max_size=2),
    window=st.none() | st.integers(1, 30),
    chunk=st.none() | st.integers(1, 40),
    softcap=st.sampled_from([None, None, 0.7]),
    has_sinks=st.sampled_from([False, False, True]),
    sizes=st.sampled_from([(8, 8), (8, 8), (8, 4), (4, 8), (6, 6), (264, 264)]),
    block=st.sampled_from([3, 8, 512]),
    feed_trunks=st.booleans(),
    checkpointed=st.booleans(),
)
@settings(max_examples=80)
def test_attention_equals_the_formula(
    attend, prompts, replies, window, chunk, softcap, has_sinks, sizes, block, feed_trunks, checkpointed
):
    torch.manual_seed(0)
    stream = stream_of([np.arange(n) for n in prompts], replies, feed_trunks)
    fed, total = stream.ids.numel(), sum(stream.lengths)
    shapes = [(1, 4, fed, sizes[0]), (1, 2, total, sizes[0]), (1, 2, total, sizes[1]), (4,)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes[: 3 + has_sinks]]
    scale = sizes[0] ** -0.5

    def ours(q, k, v, sinks=None):
        return attend(stream, q, k, v, scale, window, softcap, sinks=sinks, chunk=chunk)

    want = row_by_row(stream, *inputs[:3], scale, window, softcap, inputs[3] if has_sinks else None, chunk)
    direction = torch.randn_like(want)
    with (
        mock.patch.object(attention, "BLOCK", block),
        flash.on_the_cpu(),
    ):
        got = checkpoint(ours, *inputs, use_reentrant=False) if checkpointed else ours(*inputs)
        torch.autograd.grad(got, inputs, direction, retain_graph=True)  # a second backward must work too
        results = [(out, *torch.autograd.grad(out, inputs, direction)) for out in (got, want)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_attention_under_autocast(softcap):
    torch.manual_seed(0)
    stream = stream_of([np.arange(20)], [5, 9])
    inputs = [torch.randn(1, heads, stream.ids.numel(), 8, requires_grad=True) for heads in (4, 2, 2)]
    with torch.autocast("cpu", torch.bfloat16):
        got = by_segment(stream, *inputs, 0.3, 7, softcap)
    assert got.dtype == torch.bfloat16
    outputs = (got.float(), row_by_row(stream, *inputs, 0.3, 7, softcap))
    for a, b in zip(*([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs), strict=True):
        assert (a - b).norm() < 0.02 * b.norm()
