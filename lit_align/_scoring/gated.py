"""Has backward recompute the gate of a feed-forward block. That saves a quarter of the activations."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def suits(block: Any) -> bool:
    """Return whether a module is a plain gated block, which is not adapted, quantized, sharded or compiled."""
    last = getattr(block, "down_proj", None)
    if type(last) is not nn.Linear or type(last.weight) is not nn.Parameter or hasattr(last.weight, "ds_id"):
        return False
    kind: Any = type(block)
    return not {"forward", "_compiled_call_impl"} & vars(block).keys() and _is_gated(kind)


@cache
def _is_gated(kind: Any) -> bool:
    """Return whether a class computes what `forward` does. Some scale or thin out the gate."""
    block = SimpleNamespace(gate_proj=torch.sin, up_proj=torch.cos, act_fn=torch.tanh, down_proj=torch.exp)
    hidden = torch.arange(-20.0, 20.0, device="cpu")
    try:
        return torch.equal(kind.forward(block, hidden), (hidden.sin().tanh() * hidden.cos()).exp())
    except (AttributeError, TypeError, RuntimeError):  # it needs more than these four
        return False


def forward(block: Any, hidden: Tensor) -> Tensor:
    """Return the block's output. Backward's second run stops once it has the input of the last product."""

    def rest(gate: Tensor, up: Tensor) -> Tensor:
        return block.down_proj(block.act_fn(gate) * up)

    return checkpoint(
        rest, block.gate_proj(hidden), block.up_proj(hidden), use_reentrant=False, preserve_rng_state=False
    )
