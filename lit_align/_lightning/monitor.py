"""Watches each optimizer step: logs it, and stops every rank before an update that is not finite."""

import math
import time
from collections.abc import Mapping
from typing import Any

import lightning as L
import torch

from lit_align._core.errors import UserError
from lit_align._core.ranks import gather_ranks
from lit_align._lightning.order import Slot
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.patches.fit_loop import closes_step
from lit_align._objective.objective import Objective, StepTotals
from lit_align.losses import Loss


class StepMonitor(L.Callback):
    """The log and the non-finite stop of a run. Each value covers all micro-steps of a step, on all ranks.

    A callback, since the module's own hook would run after the checkpoints that monitor these values.
    """

    slot = Slot.LOG

    def __init__(self, objective: Objective, loss: Loss) -> None:
        self._objective, self._loss = objective, loss

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._logged: set[str] = set()
        self._begin_step(trainer)
        strategy = deepspeed.strategy_of(trainer)
        # ZeRO holds the gradients itself, and skips an update whose norm is not finite: ask it afterwards.
        self._zero = strategy.deepspeed_engine if strategy and strategy.deepspeed_engine.zero_optimization() else None

    def _begin_step(self, trainer: L.Trainer) -> None:
        self._totals = StepTotals(self._loss, trainer.strategy.root_device, trainer.world_size)
        self._seconds = 0.0
        self._grad_norm: float | None = None  # before clipping

    def on_train_batch_start(
        self, trainer: L.Trainer, pl_module: L.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        begins_step = pl_module.automatic_optimization and batch_idx % trainer.accumulate_grad_batches == 0
        if begins_step and not deepspeed.strategy_of(trainer):
            # Lightning would do so only after the forward pass, when the activations lie beside the old gradients.
            pl_module.optimizer_zero_grad(trainer.current_epoch, batch_idx, trainer.optimizers[0])
        self._objective.count_into(self._totals)
        self._started = time.perf_counter()
        self._rate = trainer.optimizers[0].param_groups[0]["lr"]  # the schedule moves on before the batch ends

    def on_before_optimizer_step(self, trainer: L.Trainer, pl_module: L.LightningModule, optimizer: Any) -> None:
        if self._zero is None and closes_step(trainer):  # under DeepSpeed this hook runs on every micro-step
            norm: Any = torch.nn.utils.get_total_norm([p.grad for p in pl_module.parameters() if p.grad is not None])
            whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
            self._judge(trainer, float(whole), trainer.global_step)

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._objective.count_into(None)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else None  # Lightning has divided it
        self._totals.end_micro_step(None if loss is None else loss.detach() * trainer.accumulate_grad_batches)
        self._seconds += time.perf_counter() - self._started
        if not closes_step(trainer):
            return
        if self._zero is not None:
            skipped = getattr(self._zero.optimizer, "overflow", False)
            self._judge(
                trainer, math.inf if skipped else float(self._zero.get_global_grad_norm()), trainer.global_step - 1
            )
        self._log(trainer, pl_module)
        self._begin_step(trainer)

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._objective.count_into(None)

    def _log(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        values = self._totals.reduce(self._seconds) | {"lr": self._rate, "grad_norm": self._grad_norm}
        names = {f"train/{name}": value for name, value in values.items() if value is not None}
        for name in self._logged - names.keys():  # Lightning would repeat a mean's last value where it has none
            trainer.fit_loop._results.pop(f"on_train_batch_end.{name}", None)  # noqa: SLF001  no public way to unlog
            trainer.callback_metrics.pop(name, None)
            trainer.logged_metrics.pop(name, None)
        self._logged = set(names)
        for name, value in names.items():
            pl_module.log(name, torch.as_tensor(value))  # Lightning would send a number to the device, and back
        if "train/loss" in names:  # with `prog_bar`, Lightning would read it from the device after every micro-step
            trainer.progress_bar_metrics["train/loss"] = float(names["train/loss"])

    def _judge(self, trainer: L.Trainer, norm: float, step: int) -> None:
        """Gradients are equal on all ranks once reduced, so all ranks see a bad norm and stop together."""
        if math.isfinite(norm) and norm >= 0:  # DeepSpeed can report -1
            self._grad_norm = norm
            return
        rows = sum(gather_ranks(self._totals.rows(), trainer.world_size), [])
        loss_is_finite = all(ok for _, ok in rows)
        scaler = deepspeed.strategy_of(trainer) or getattr(trainer.precision_plugin, "scaler", None)
        if loss_is_finite and str(trainer.precision).startswith("16") and scaler:
            return  # an overflow, which the loss scaler deals with
        named = list(dict.fromkeys(source for source, ok in rows if loss_is_finite or not ok))
        listing = ", ".join(named[:32]) + (f" and {len(named) - 32} more" if len(named) > 32 else "")
        raise UserError(
            f"The {'gradient' if loss_is_finite else 'loss'} is not finite at step {step} (counted from 0), so "
            f"training stopped before the update. Weights and checkpoints are as they were. Rows: {listing}. "
            "Check them, lower the learning rate, or use bf16 rather than fp16."
        )
