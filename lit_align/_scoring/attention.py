"""Attention over a packed stream, segment by segment. It runs on every device, in memory linear in a row's length."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from lit_align._scoring.copies import Copy, with_copies
from lit_align._scoring.plan import Stream

BLOCK = 512  # the most queries that share a mask, or a table of weights
# All but cuDNN's, which compiles for each new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


class _Piece(NamedTuple):
    """Up to a block of one segment's tokens, all in one chunk."""

    number: int  # in the stream
    start: int  # positions in the row
    end: int


class _Tile(NamedTuple):
    """One attention call. Its queries stand at the last positions of its keys."""

    queries: int
    pieces: list[int]  # of the keys
    keys: int
    causal: bool = True  # if not, its queries also see the later ones among them


def by_segment(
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
    whole_images: bool = False,
) -> Tensor:
    """(1, heads, tokens, size) in, (1, tokens, heads, size) out. Keys and values cover the unfed trunks too.

    `sinks` is one more logit for each query head, which has no value. With `chunk`, a token sees only the positions
    in its own chunk of that many. With `whole_images`, an image's tokens see each other.
    """
    fused = softcap is None and sinks is None
    name = ("tiles", window, chunk, fused, whole_images)
    if name not in stream.memo:
        stream.memo[name] = _tiles(stream, window, chunk, fused, whole_images)
    lengths, tiles = stream.memo[name]
    size = value.size(3)
    query, key, value = in_compute_dtype(query, key, value)
    if fused and size != query.size(3):  # fused kernels want one size, and the others keep every weight
        widest = max(size, query.size(3))
        query, key, value = (F.pad(x, (0, widest - x.size(3))) for x in (query, key, value))
    # One split, not a slice each: the gradient of a slice is as large as the whole stream.
    keys, values = key.split(lengths, 2), value.split(lengths, 2)
    outputs = []
    with sdpa_kernel(KERNELS):
        for tile, q in zip(tiles, query.split([tile.queries for tile in tiles], 2), strict=True):
            k, v = [keys[i] for i in tile.pieces], [values[i] for i in tile.pieces]
            if fused:
                output = _fused(tile, q, k, v, scale, window)
            else:
                attend = partial(_written_out, tile, scale, window, softcap)
                output = checkpoint(attend, q, sinks, *k, *v, use_reentrant=False, preserve_rng_state=False)
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, 1)[..., :size]


def in_compute_dtype(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Rotary embeddings hand on fp32 under autocast. Cast first, and the kernel saves the very tensors it is given."""
    kind = query.device.type
    autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return [x.to(torch.get_autocast_dtype(kind) if autocast else value.dtype) for x in (query, key, value)]


def _tiles(
    stream: Stream, window: int | None, chunk: int | None, fused: bool, whole_images: bool
) -> tuple[list[int], list[_Tile]]:
    """The lengths of the pieces that the keys are split in, and the calls that cover the fed tokens in order."""
    lengths: list[int] = []
    by_index: list[list[_Piece]] = []
    tiles = []
    for index, segment in enumerate(stream.segments):
        first, last = segment.position, segment.position + len(segment.ids)
        cuts = {*range(first, last, BLOCK), *(range(first - first % chunk + chunk, last, chunk) if chunk else ()), last}
        in_image = (segment.ids < 0) & whole_images
        edges = first + 1 + np.flatnonzero(np.diff(in_image))
        cuts = {cut for cut in cuts if cut in (first, last) or not in_image[cut - first]} | set(edges.tolist())
        own = [_Piece(number, *span) for number, span in enumerate(pairwise(sorted(cuts)), len(lengths))]
        lengths += [piece.end - piece.start for piece in own]
        by_index.append(own)
        if index < stream.first:
            continue
        if fused and first == 0 and last <= min(window or last, chunk or last) and not in_image.any():  # no mask
            tiles.append(_Tile(last, [piece.number for piece in own], last))
            continue
        seen = [piece for trunk in segment.context for piece in by_index[trunk]]
        for piece in own:
            earliest = max(piece.start - window + 1 if window else 0, piece.start // chunk * chunk if chunk else 0)
            seen = [other for other in (*seen, piece) if other.end > earliest]
            numbers, causal = [other.number for other in seen], not in_image[piece.start - first]
            tiles.append(_Tile(piece.end - piece.start, numbers, piece.end - seen[0].start, causal))
    return lengths, tiles


def _fused(tile: _Tile, q: Tensor, k: list[Tensor], v: list[Tensor], scale: float, window: int | None) -> Tensor:
    # Only a CPU's fused kernel takes grouped heads together with a mask, or in fp32.
    repeats = 1 if q.device.type == "cpu" else q.size(1) // k[0].size(1)
    copies = [Copy(partial(_joined, repeats), parts) for parts in (k, v)]
    causal = tile.causal and tile.queries == tile.keys <= (window or tile.keys)
    if not causal:
        copies.append(Copy(partial(_mask, tile, window, q.dtype, q.device)))
    grouped = q.size(1) != k[0].size(1) * repeats
    attend = partial(F.scaled_dot_product_attention, q, is_causal=causal, scale=scale, enable_gqa=grouped)
    return with_copies(attend, *copies)


def _joined(repeats: int, *parts: Tensor) -> Tensor:
    joined = torch.cat(parts, 2).contiguous()
    return joined if repeats == 1 else joined.repeat_interleave(repeats, 1)


def _written_out(
    tile: _Tile,
    scale: float,
    window: int | None,
    softcap: float | None,
    q: Tensor,
    sinks: Tensor | None,
    *parts: Tensor,
) -> Tensor:
    """What no fused kernel does. Its weights are not kept: backward runs it again."""
    k, v = torch.cat(parts[: len(tile.pieces)], 2), torch.cat(parts[len(tile.pieces) :], 2)
    heads, groups = q.size(1), k.size(1)
    logits = (q.reshape(1, groups, -1, q.size(3)) @ k.transpose(2, 3)).view(heads, tile.queries, tile.keys).float()
    logits = logits * scale if softcap is None else torch.tanh(logits * (scale / softcap)) * softcap
    logits = logits + _mask(tile, window, logits.dtype, logits.device)
    if sinks is not None:
        logits = torch.cat([logits, sinks.float().view(heads, 1, 1).expand(-1, tile.queries, 1)], 2)
    weights = logits.softmax(2)[..., : tile.keys].to(v.dtype)
    return (weights.reshape(1, groups, -1, tile.keys) @ v).view(1, heads, tile.queries, -1)


def _mask(tile: _Tile, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Additive, with rows a multiple of 16 apart. SDPA would make any other into one such, and keep that."""
    before = tile.keys - tile.queries
    hidden = torch.full((tile.queries, -(-tile.keys // 16) * 16), -torch.inf, dtype=dtype, device=device)
    mask = hidden.triu(before + 1 if tile.causal else tile.keys)
    if window is not None and tile.keys > window:
        mask += hidden.tril_(before - window)
    return mask[:, : tile.keys]
