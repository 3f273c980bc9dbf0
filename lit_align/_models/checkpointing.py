"""Gradient checkpointing: of all layers, of a share of them, or with their inputs kept in host memory."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_align._core.errors import UserError

Checkpointing = bool | float | Literal["offload"]
TILE = 2048  # tokens that go through a feed-forward block at once, under `offload`


def check(setting: Any) -> None:
    """Refuse a value that means nothing."""
    if setting != "offload" and not (isinstance(setting, int | float) and 0 <= setting <= 1):
        raise UserError(
            f"model.gradient_checkpointing must be true, false, a share such as 0.5, or offload, not {setting}."
        )


def enable(model: Any, setting: Checkpointing, *, sharded: bool) -> None:
    """Have backward run the model's layers again, in place of keeping their activations."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    if not getattr(model, "supports_gradient_checkpointing", False):
        raise UserError(f"{type(model).__name__} does not support model.gradient_checkpointing.")
    turn_on = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable  # renamed
    turn_on({"use_reentrant": False}, **{"offload": True} if setting == "offload" and has_accelerator() else {})
    layers: list[Any] = [part for part in model.get_decoder().modules() if isinstance(part, GradientCheckpointingLayer)]
    if isinstance(setting, str):
        # Ranks hold different numbers of tokens, and a sharded module must be called equally often on all.
        for block in [] if sharded else [layer.mlp for layer in layers if _is_dense(getattr(layer, "mlp", None))]:
            block.forward = partial(_in_tiles, block)
        return
    for number, layer in enumerate(layers):
        layer.gradient_checkpointing = round((number + 1) * setting) > round(number * setting)


def has_accelerator() -> bool:
    """Return whether there is a device to move activations off."""
    return torch.accelerator.is_available()


def _is_dense(block: Any) -> bool:
    """Return whether a feed-forward block treats each token alone. A mixture of experts also reports its routing."""
    return isinstance(block, nn.Module) and {"up_proj", "down_proj"} <= {name for name, _ in block.named_children()}


def _in_tiles(block: nn.Module, hidden: Tensor) -> Tensor:
    """Run a feed-forward block so that only one tile's wide activations exist at a time."""
    forward: Callable[[Tensor], Tensor] = partial(type(block).forward, block)
    if hidden.size(-2) <= TILE:
        return forward(hidden)
    tiles = [
        checkpoint(forward, tile, use_reentrant=False, preserve_rng_state=False) for tile in hidden.split(TILE, -2)
    ]
    return torch.cat(tiles, -2)
