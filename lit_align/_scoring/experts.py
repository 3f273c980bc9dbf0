"""Has a mixture's experts follow autocast. torch's grouped product is not on its list, so fp32 weights run in fp32."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor

from lit_align._scoring.stand_ins import replaced


def under_autocast() -> AbstractContextManager:
    """Return a context in which transformers' grouped products run in autocast's dtype."""
    moe = sys.modules.get("transformers.integrations.moe")
    if moe is None:
        return nullcontext()
    own = vars(moe).setdefault("lit_align_grouped_mm", vars(moe)["_grouped_mm"])
    return replaced(moe, "_grouped_mm", partial(_cast, own), role="experts")


def _cast(own: Callable[..., Tensor], input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    kind = weight.device.type
    if weight.dtype == torch.float32 and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        weight = weight.to(torch.get_autocast_dtype(kind))
    return own(input, weight, offs)
