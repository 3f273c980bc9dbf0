"""Rounds weights for an export without losing what they learned.

A preference update is smaller than one step of bfloat16, and the starting weights lie on its grid. Rounding to nearest
would put most weights back where they began, so a weight moves to either neighbour with the odds that keep its mean.
"""

from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from lit_align._core.errors import UserError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
HALF = (torch.bfloat16, torch.float16)
# DoRA applies these in fp32 under autocast too, and peft loads them in fp32.
MAGNITUDES = "lora_magnitude_vector"
_CHUNK = 1 << 20  # elements that are rounded at once, which bounds the extra memory


def checked_dtype(dtype: Any) -> torch.dtype | None:
    """Return the dtype that the user asked for, by its name or as torch's object."""
    if dtype is None:
        return None
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise UserError(f"The export's dtype must be {', '.join(DTYPES)}, not {name!r}.")
    return DTYPES[name]


def rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a host copy of `weight` in `dtype`, rounded stochastically. The name is the seed, so an export repeats."""
    result = weight.to("cpu", dtype, copy=True).contiguous()
    if dtype == torch.float16 and result.isinf().sum() > weight.isinf().sum().item():
        raise UserError(f"{name} holds values too large for float16. Use bfloat16.")
    if dtype not in HALF or dtype == weight.dtype:
        return result
    random = np.random.default_rng(xxhash.xxh3_64_intdigest(name.encode()))
    for exact, nearest in zip(weight.flatten().split(_CHUNK), result.view(-1).split(_CHUNK), strict=True):
        error = exact.to("cpu", torch.float32) - nearest.float()
        other = nearest.nextafter(torch.full_like(error, torch.inf).copysign(error).to(dtype))
        chance = error / (other.float() - nearest.float())
        draws = torch.from_numpy(random.random(len(error), dtype=np.float32))
        nearest.copy_(other.where(draws < chance, nearest))
    return result
