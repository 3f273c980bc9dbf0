"""Runs a job's largest forward and backward pass before step 1, so that it runs out of memory at once or never."""

from collections.abc import Iterable, Sequence
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from lit_align._core.batch import Row
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.scoring import Scoring
from lit_align._models import sharding

DEVICES = ("cuda",)  # a host swaps, or is killed by its kernel, so a rehearsal there would raise nothing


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
    """Return the size of the optimizer state and the gradients that this device does not hold yet."""
    total = _gradient_bytes(trainer)
    for optimizer in trainer.optimizers:
        inner = getattr(optimizer, "optimizer", optimizer)  # ZeRO wraps the one that has the state
        for group in () if inner.state else inner.param_groups:
            copies = 2.0 if "betas" in group else float(bool(group.get("momentum") or group.get("alpha")))
            if "8bit" in type(inner).__name__:
                copies /= 4
            total += int(copies * _local_bytes(group["params"]))
    return total


def _gradient_bytes(trainer: L.Trainer) -> int:
    """Return the size of a step's gradients. With accumulation they lie beside a whole pass."""
    whole = _local_bytes(weight for weight in trainer.lightning_module.parameters() if weight.requires_grad)
    strategy = deepspeed.strategy_of(trainer)
    if strategy is None:
        return 0 if getattr(trainer.model, "gradient_as_bucket_view", False) else whole
    engine = strategy.deepspeed_engine
    stage = engine.zero_optimization_stage()
    if stage == 3:  # it allocates them when it starts
        return 0
    bucket = engine.zero_reduce_bucket_size() * next(engine.parameters()).element_size() if stage else 0
    return bucket + whole // (trainer.world_size if stage == 2 else 1)


def _local_bytes(weights: Iterable[Tensor]) -> int:
    """Return how much of these weights this rank holds on its device."""
    return sum(piece.nbytes for piece in map(sharding.local, weights) if piece.device.type in DEVICES)
