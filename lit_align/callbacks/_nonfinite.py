"""Stop every rank, before the update, when a loss or gradient is not finite."""

import math
from typing import Any

import lightning as L
import torch

from lit_align import _deepspeed
from lit_align._errors import UserError
from lit_align._util import sum_ranks
from lit_align.callbacks._common import alignment_module, closes_step


class NonFiniteGuard(L.Callback):
    """Gradients are equal on all ranks once reduced, so all ranks see a bad norm and stop together."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._module = alignment_module(pl_module)
        self._module._window.clear()
        strategy = _deepspeed.strategy_of(trainer)
        # ZeRO holds the gradients itself, and skips an update whose norm is not finite: ask it afterwards.
        self._zero = strategy.deepspeed_engine if strategy and strategy.deepspeed_engine.zero_optimization() else None

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, optimizer: Any) -> None:
        if self._zero is None and closes_step(trainer):  # under DeepSpeed this hook runs on every micro-step
            gradients = [p.grad for p in pl_module.parameters() if p.grad is not None]
            norm: Any = torch.nn.utils.get_total_norm(gradients)
            self._judge(
                trainer, float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm), trainer.global_step
            )

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self._zero is not None and closes_step(trainer):
            skipped = getattr(self._zero.optimizer, "overflow", False)
            self._judge(
                trainer, math.inf if skipped else float(self._zero.get_global_grad_norm()), trainer.global_step - 1
            )

    def _judge(self, trainer: L.Trainer, norm: float, step: int) -> None:
        window, self._module._window = self._module._window, []
        finite = math.isfinite(norm) and norm >= 0  # DeepSpeed can report -1
        self._module._grad_norm = norm if finite else None
        if finite:
            return
        rows = [(source, ok) for sources, flags in window for source, ok in zip(sources, flags.tolist(), strict=True)]
        bad = torch.tensor(sum(not ok for _, ok in rows), device=trainer.strategy.root_device)
        loss_is_finite = not sum_ranks(bad, trainer.world_size).item()
        if loss_is_finite and str(trainer.precision).startswith("16") and _has_scaler(trainer):
            return  # an overflow, which the loss scaler deals with
        gathered: list[Any] = [rows] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(gathered, rows)
        named = list(dict.fromkeys(source for part in gathered for source, ok in part if loss_is_finite or not ok))
        listing = ", ".join(named[:32]) + (f" and {len(named) - 32} more" if len(named) > 32 else "")
        raise UserError(
            f"The {'gradient' if loss_is_finite else 'loss'} is not finite at step {step} (counted from 0), so "
            f"training stopped before the update. Weights and checkpoints are as they were. Rows: {listing}. "
            "Check them, lower the learning rate, or use bf16 rather than fp16."
        )


def _has_scaler(trainer: L.Trainer) -> bool:
    return bool(_deepspeed.strategy_of(trainer) or getattr(trainer.precision_plugin, "scaler", None))
