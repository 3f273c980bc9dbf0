"""Runs a job's largest forward and backward pass before step 1, so that it runs out of memory at once or never."""

from collections.abc import Sequence
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lit_align._core.batch import Row
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.scoring import Scoring

DEVICES = ("cuda",)  # a host swaps, or is killed by its kernel, so a rehearsal there would raise nothing

# How many copies of each weight an optimizer allocates in its first step. Others count as none.
_STATE_COPIES = {torch.optim.Adam: 2, torch.optim.AdamW: 2, torch.optim.RMSprop: 1}


def rehearse(trainer: L.Trainer, scoring: Scoring, rows: Sequence[Row]) -> None:
    """Score and differentiate `rows` beside the memory that later steps will hold. All ranks call this together.

    The gradient is taken for the embedded tokens alone. No weight gets one, so no strategy reduces or stores anything.
    """
    policy: Any = scoring.policy
    device = trainer.strategy.root_device
    trained = [(row.prompt, row.side(side)) for side in scoring.sides if side != "partner" for row in rows]
    partners = [(row.prompt, row.side("partner")) for row in rows if "partner" in scoring.sides]
    embedded: list[Tensor] = []

    def keep(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return output
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    ballast = torch.empty(_bytes_to_come(trainer), dtype=torch.uint8, device=device)
    with policy.get_input_embeddings().register_forward_hook(keep), trainer.precision_plugin.forward_context():
        logps = scoring.scorer.score(policy, trained, partners).main
    if embedded:
        torch.autograd.grad(logps.sum(), embedded, allow_unused=True)
    del ballast


def _bytes_to_come(trainer: L.Trainer) -> int:
    """Return the size of the optimizer state and the accumulated gradients that this device does not hold yet."""
    total = 0
    for optimizer in trainer.optimizers:
        inner = getattr(optimizer, "optimizer", optimizer)  # ZeRO wraps the one that has the state
        copies = 0 if inner.state else _STATE_COPIES.get(type(inner), 0)
        if trainer.accumulate_grad_batches > 1 and not deepspeed.strategy_of(trainer):
            copies += 1
        for group in inner.param_groups:
            for weight in group["params"]:
                local = weight.to_local() if isinstance(weight, DTensor) else weight
                if local.device.type == trainer.strategy.root_device.type:
                    total += copies * local.numel() * local.element_size()
    return total
