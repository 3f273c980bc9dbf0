"""Stop on SIGTERM or Ctrl-C with nothing lost."""

import signal
import sys
import threading
from typing import Any

import lightning as L
import torch

from lit_align._util import sum_ranks
from lit_align.callbacks._checkpoints import save_latest
from lit_align.callbacks._common import closes_step

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopOnSignal(L.Callback):
    """The handler only sets a flag, which the ranks compare after each step.

    Lightning's own broadcasts from inside the handler, and so hangs unless rank 0 alone got the signal.
    """

    def __init__(self) -> None:
        self._received = 0
        self._before: dict[int, Any] = {}

    def _handle(self, number: int, _: Any) -> None:
        self._received = number
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _listen(self, trainer: L.Trainer, _: L.LightningModule) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        if trainer.state.fn != "fit":  # nothing to save
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        elif not self._before:
            self._before = {number: signal.signal(number, self._handle) for number in _SIGNALS}

    on_sanity_check_start = on_train_start = on_validation_start = on_test_start = on_predict_start = _listen  # type: ignore[assignment]

    def _release(self) -> None:
        # Lightning puts back the handler that it found for SIGTERM.
        if handler := self._before.get(signal.SIGINT):
            signal.signal(signal.SIGINT, handler)
        self._before = {}

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._release()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        self._release()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if closes_step(trainer) and (number := self._agreed(trainer)):
            trainer._logger_connector.update_train_step_metrics()  # the loop will not get to it
            self._stop(trainer, number)

    def on_validation_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and (number := self._agreed(trainer)):
            self._stop(trainer, number)

    def _agreed(self, trainer: L.Trainer) -> int:
        device = trainer.strategy.root_device if trainer.world_size > 1 else None
        counts = torch.tensor([self._received == number for number in _SIGNALS], dtype=torch.int32, device=device)
        return next(
            (n for n, count in zip(_SIGNALS, sum_ranks(counts, trainer.world_size).tolist(), strict=True) if count), 0
        )

    def _stop(self, trainer: L.Trainer, number: int) -> None:
        path = save_latest(trainer)
        if trainer.is_global_zero:
            cause = "Ctrl-C (SIGINT)" if number == signal.SIGINT else "SIGTERM"
            print(
                f"\nStopped by {cause} after step {trainer.global_step}. The checkpoint is saved as {path}\n"
                "Resume by giving it as ckpt_path, or with `--ckpt_path last`.",
                file=sys.stderr,
                flush=True,
            )
        trainer.strategy.barrier()  # the first rank to exit gets the others killed
        raise SystemExit(128 + number)
