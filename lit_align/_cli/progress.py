"""Progress for a log file."""

import math
import time
from datetime import timedelta
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ProgressBar

from lit_align._cli.terminal import SECONDS_BETWEEN_LINES
from lit_align._lightning.patches.fit_loop import closes_step


class ProgressLines(ProgressBar):
    """A line for the first step, the last, each validation, and now and then between. A bar would fill the file."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled, self._printed_at = True, time.monotonic()

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._began, self._first = time.monotonic(), trainer.global_step

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        step, total = trainer.global_step, trainer.estimated_stepping_batches
        if closes_step(trainer) and (step in (self._first + 1, total) or self._is_time()):
            spent = time.monotonic() - self._began
            place, clock = f"Epoch {trainer.current_epoch}, step {step:,}", f"{_clock(spent)} so far"
            if 0 < total < math.inf:
                place += f" of {total:,.0f}"
                clock += f", about {_clock(spent * (total - step) / max(1, step - self._first))} left"
            self._say(f"{place}: {_values(trainer, 'train/loss', 'train/rewards/margins')}; {clock}")

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            values = _values(trainer, "val/loss", "val/rewards/margins", "val/rewards/auroc")
            self._say(f"Validation after step {trainer.global_step:,}: {values}")

    def _evaluated(self, trainer: L.Trainer, _: Any, outputs: Any, batch: Any, index: int, *__: Any) -> None:
        if self._is_time():
            self._say(f"Scoring: batch {index + 1:,}")

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _evaluated  # type: ignore[assignment]

    def _is_time(self) -> bool:
        return time.monotonic() - self._printed_at >= SECONDS_BETWEEN_LINES

    def _say(self, line: str) -> None:
        self._printed_at = time.monotonic()
        if self._enabled:
            print(line, flush=True)


def _values(trainer: L.Trainer, *names: str) -> str:
    metrics = trainer.callback_metrics
    return ", ".join(f"{name} {metrics[name]:.4g}" for name in names if name in metrics)


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
