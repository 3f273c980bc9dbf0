"""Short convolutions and recurrent layers over a packed stream.

Each segment goes on from where its trunk ended. The arithmetic stays the model's own: we only rearrange the arguments
of transformers' functions, which call causal-conv1d, flash-linear-attention or mamba-ssm where those are installed.
No module is called more often than on a single row, so ranks stay in step whatever their batches hold.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_align._core.ranks import to_device
from lit_align._scoring.plan import Stream

SCANS = ("torch_chunk_gated_delta_rule", "mamba2_chunk_scan")
CONVOLUTION = "causal_conv1d_fn"
_FUSED_MAMBA = "mamba2_split_conv1d_scan_combined"
_CHUNK = 64  # the delta rule pads every sequence to a multiple of this
_FILL = 0.7  # segments share a padded batch while the shortest has this share of the longest one's chunks


def sources(model: nn.Module) -> list[ModuleType]:
    """The files of transformers whose convolution and scan this model's layers may call."""
    files = (sys.modules.get(name) for name in sorted({type(module).__module__ for module in model.modules()}))
    return [file for file in files if file is not None and CONVOLUTION in vars(file)]


def replacements(file: ModuleType, stream: Stream) -> dict[str, Callable]:
    """Our function for each of this file's that mixes tokens."""
    ours: dict[str, Callable] = {CONVOLUTION: _convolve, SCANS[0]: _delta_rule, SCANS[1]: _mamba2}
    found: dict[str, Callable] = {n: partial(f, stream, vars(file)[n]) for n, f in ours.items() if n in vars(file)}
    if _FUSED_MAMBA in vars(file):  # on None, the layer calls the convolution and the scan one by one
        found[_FUSED_MAMBA] = lambda *_, **__: None
    return found


def _convolve(stream: Stream, own: Callable, hidden: Tensor, weight: Tensor, *args: Any, **options: Any) -> Tensor:
    """One call, in which each segment has the last tokens of its trunks before it. `hidden` is (1, size, tokens)."""
    reach = (weight.size(-1) - 1) * options.get("dilation", 1)
    if ("convolution", reach) not in stream.memo:
        stream.memo["convolution", reach] = _with_lead_ins(stream, reach)
    tails, spread, back = (index.to(hidden.device) for index in stream.memo["convolution", reach])
    tokens = hidden[0].T
    earlier = stream.memories.pop(0) if stream.first else tokens[:0]
    if stream.remembering:
        stream.memories.append(tokens.detach()[tails])
    wide = torch.cat([tokens.new_zeros(1, tokens.size(1)), earlier, tokens]).index_select(0, spread)
    return own(wide.T[None], weight, *args, **options)[0].T.index_select(0, back).T[None]


def _with_lead_ins(stream: Stream, reach: int) -> list[Tensor]:
    """Three indices: the trunks' last tokens, the convolution's input, and the fed tokens in its output.

    The input is picked from a row of zeros, then the last tokens of the trunks that are not fed, then the fed tokens.
    """
    sizes = [min(length, reach) if at < stream.first else length for at, length in enumerate(stream.lengths)]
    spans = [np.arange(end - size, end) + 1 for size, end in zip(sizes, accumulate(sizes), strict=True)]
    tails = [span[max(len(span) - reach, 0) :] for span in spans]
    spread, is_fed = [], []
    for at in range(stream.first, len(spans)):
        before = np.concatenate([np.zeros(reach, int), *(tails[trunk] for trunk in stream.segments[at].context)])
        spread += [before[len(before) - reach :], spans[at]]
        is_fed += [np.zeros(reach, bool), np.ones(sizes[at], bool)]
    of_trunks = np.concatenate([np.zeros(0, int), *tails[: stream.trunks]]) - 1
    indices = of_trunks, np.concatenate(spread), np.flatnonzero(np.concatenate(is_fed))
    return [to_device(index, stream.ids.device) for index in indices]


def _delta_rule(
    stream: Stream, own: Callable, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Gated DeltaNet. Padding has a log-decay `g` and a rate `beta` of 0, and so leaves the state as it is."""

    def scan(state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        return own(q, k, v, g=g, beta=beta, **options | {"initial_state": state, "output_final_state": True})

    return _scan(stream, scan, query, key, value, g, beta), None


def _mamba2(
    stream: Stream, own: Callable, hidden: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Any
) -> Tensor:
    """Mamba2. The time step `dt` is worked out here, so that padding can have one of 0, which leaves the state."""
    dt = dt.float()
    if (bias := options.pop("dt_bias", None)) is not None:
        dt = dt + bias
    if options.pop("dt_softplus", False):
        dt = F.softplus(dt)
    dt = dt.clamp(*options.pop("dt_limit", (0.0, torch.inf)))

    def scan(state: Tensor | None, hidden: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        return own(hidden, dt, a, b, c, **options | {"initial_states": state, "return_final_states": True})

    return _scan(stream, scan, hidden, dt, b, c)


class _Wave(NamedTuple):
    """Segments that are scanned as one batch. They have equally many trunks, and are of like length."""

    segments: list[int]
    parents: list[int]  # the last trunk of each, or empty where they have none


def _scan(stream: Stream, scan: Callable[..., tuple[Tensor, Tensor]], *inputs: Tensor) -> Tensor:
    """`scan(states, *batches)` gives outputs and final states. `inputs` are (1, tokens, ...), and padded with 0."""
    if "waves" not in stream.memo:
        stream.memo["waves"] = _waves(stream)
    lengths, first = stream.lengths, stream.first
    # One split, not a slice each: the gradient of a slice is as large as the whole stream.
    parts = [dict(enumerate(x[0].split(lengths[first:]), first)) for x in inputs]
    states: dict[int, Tensor] = dict(enumerate(stream.memories.pop(0))) if first else {}
    outputs: dict[int, Tensor] = {}
    for segments, parents in stream.memo["waves"]:
        starts = torch.stack([states[at] for at in parents]) if parents else None
        batch, ends = scan(starts, *(_padded([part[at] for at in segments]) for part in parts))
        for at, output, end in zip(segments, batch.unbind(), ends.unbind(), strict=True):
            outputs[at] = output[: lengths[at]]
            if at < stream.trunks:
                states[at] = end
    if stream.remembering:
        stream.memories.append([states[at].detach().clone() for at in range(stream.trunks)])
    return torch.cat([outputs[at] for at in sorted(outputs)])[None]


def _padded(parts: Sequence[Tensor]) -> Tensor:
    longest = max(len(part) for part in parts)
    pieces = [piece for part in parts for piece in (part, part.new_zeros(longest - len(part), *part.shape[1:]))]
    return torch.cat(pieces).unflatten(0, (len(parts), longest))


def _waves(stream: Stream) -> list[_Wave]:
    """The fed segments in batches, each after those that hold its trunks."""
    contexts = [segment.context for segment in stream.segments]
    chunks = [-(-length // _CHUNK) for length in stream.lengths]
    order = sorted(range(stream.first, len(chunks)), key=lambda at: (len(contexts[at]), -chunks[at]))
    batches: list[list[int]] = []
    for at in order:
        first = batches[-1][0] if batches else None
        if first is not None and len(contexts[first]) == len(contexts[at]) and chunks[at] >= _FILL * chunks[first]:
            batches[-1].append(at)
        else:
            batches.append([at])
    return [_Wave(batch, [contexts[at][-1] for at in batch if contexts[at]]) for batch in batches]
