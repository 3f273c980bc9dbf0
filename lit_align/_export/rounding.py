"""Rounds weights for an export without losing what they learned.

A preference update is smaller than one step of bfloat16, and the starting weights lie on its grid. Rounding to nearest
would put most weights back where they began, so a weight moves to either neighbour with the odds that keep its mean.
"""

from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from lit_align._core.errors import UserError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
HALF = (torch.bfloat16, torch.float16)
# DoRA applies these in fp32 under autocast too, and peft loads them in fp32.
MAGNITUDES = "lora_magnitude_vector"
_CHUNK = 1 << 22  # elements that are rounded at once, which bounds the extra memory


def checked_dtype(dtype: Any) -> torch.dtype | None:
    """Return the dtype that the user asked for, by its name or as torch's object."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise UserError(f"The export's dtype must be {', '.join(DTYPES)}, not {name!r}.")
    return DTYPES[name]


def kept_in_fp32(model: nn.Module) -> list[str]:
    """Return the parts of names by which a weight is never rounded."""
    return [MAGNITUDES, *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that train and are rounded, under the names that seed their rounding."""
    kept = kept_in_fp32(model)
    return {
        name.replace("_orig_mod.", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad and not any(part in name for part in kept)
    }


def rounded(name: str, weight: Tensor, dtype: torch.dtype, start: int = 0) -> Tensor:
    """Return a copy of `weight` in `dtype`, rounded stochastically, and alike on every device.

    The name is the seed. Where `weight` is a shard, `start` is the place of its first element in the whole.
    """
    weight = weight.detach()
    result = weight.to(dtype, copy=True).contiguous()
    if dtype == torch.float16 and result.isinf().sum() > weight.isinf().sum():
        raise UserError(f"{name} holds values too large for float16. Use bfloat16.")
    if dtype not in HALF or dtype == weight.dtype:
        return result
    seed = xxhash.xxh32_intdigest(f"{name} {dtype}".encode())  # a second rounding must not repeat the first's draws
    for exact, nearest in zip(weight.flatten().split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        error = exact.float() - nearest.float()
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
        chance = error / (other.float() - nearest.float())
        places = torch.arange(start, start + len(exact), device=weight.device)
        nearest.copy_(other.where(_uniform(places + seed) < chance, nearest))
        start += len(exact)
    return result


def _uniform(numbers: Tensor) -> Tensor:
    """Return a draw between 0 and 1 for each integer. It is a hash, since torch's generators differ by device."""
    for _ in range(3):
        numbers = ((numbers >> 16) ^ numbers) * 0x45D9F3B & 0xFFFFFFFF
    return (numbers >> 8) / 2**24
