"""Log each optimizer step: all its micro-steps on all ranks, in one reduction."""

import time
from typing import Any

import lightning as L

from lit_align._batch import Batch
from lit_align.callbacks._common import alignment_module, closes_step


class StepLog(L.Callback):
    """A callback, since the module's own hook would run after the checkpoints that monitor these values."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._module = alignment_module(pl_module)
        self._module._metrics.reset()
        self._tokens, self._seconds = 0, 0.0
        self._logged: set[str] = set()

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()
        self._rate = trainer.optimizers[0].param_groups[0]["lr"]  # the schedule moves on before the batch ends

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._tokens += batch.step.tokens if isinstance(batch, Batch) else 0
        self._seconds += time.perf_counter() - self._started
        if not closes_step(trainer):
            return
        module = self._module
        values = module._metrics.compute() | {"lr": self._rate, "tokens_per_second": self._tokens / self._seconds}
        if module._grad_norm is not None:
            values["grad_norm"] = module._grad_norm
        module._metrics.reset()
        self._tokens, self._seconds = 0, 0.0
        names = {f"train/{name}": value for name, value in values.items()}
        for name in self._logged - names.keys():  # Lightning would repeat a mean's last value where it has none
            trainer.fit_loop._results.pop(f"on_train_batch_end.{name}", None)
            trainer.callback_metrics.pop(name, None)
            trainer.logged_metrics.pop(name, None)
        self._logged = set(names)
        for name, value in names.items():
            pl_module.log(name, value, prog_bar=name == "train/loss")
