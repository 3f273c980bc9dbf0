"""Stop on SIGTERM or Ctrl-C with nothing lost."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import lightning as L

from lit_align._core.errors import visible
from lit_align._core.ranks import gather_ranks
from lit_align._lightning.order import Slot
from lit_align._lightning.patches.fit_loop import closes_step
from lit_align._lightning.patches.saving import save_latest
from lit_align._lightning.uploads import uploads_of

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class _Listener:
    """A signal handler that only sets a flag, which the ranks compare when they can stop together.

    Lightning's own broadcasts from inside the handler, and so hangs unless rank 0 alone got the signal.
    """

    def __init__(self) -> None:
        self._received = 0
        self._before: dict[int, Any] = {}

    def _handle(self, number: int, _: Any) -> None:
        self._received = number
        if number == signal.SIGINT:  # a second Ctrl-C does not wait
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def listen(self) -> None:
        if _may_handle() and not self._before:
            self._before = {number: signal.signal(number, self._handle) for number in _SIGNALS}

    def release(self, numbers: tuple[int, ...] = _SIGNALS) -> None:
        for number in numbers:
            if self._before.get(number) is not None:
                signal.signal(number, self._before[number])
        self._received, self._before = 0, {}

    def agreed(self, trainer: L.Trainer) -> int:
        """The signal that any rank got, or 0."""
        return max(gather_ranks(self._received, trainer.world_size))


def _may_handle() -> bool:
    return threading.current_thread() is threading.main_thread()


def _leave(trainer: L.Trainer, number: int, message: str) -> NoReturn:
    if trainer.is_global_zero:
        cause = "Ctrl-C (SIGINT)" if number == signal.SIGINT else "SIGTERM"
        print(f"\nStopped by {cause} {message}", file=sys.stderr, flush=True)
    trainer.strategy.barrier()  # the first rank to exit gets the others killed
    raise SystemExit(128 + number)


@contextmanager
def stoppable(trainer: L.Trainer, message: str) -> Iterator[Callable[[], None]]:
    """Yield a function for long work outside the training loop. All ranks call it wherever they could stop."""
    listener = _Listener()

    def check() -> None:
        if number := listener.agreed(trainer):
            raise _Signalled(number)

    listener.listen()
    try:
        yield check
        check()
    except _Signalled as stop:
        _leave(trainer, stop.args[0], message)
    finally:
        listener.release()


class _Signalled(BaseException):
    """The signal that the ranks agreed on, on its way out through the work's own clean-up."""


class StopOnSignal(_Listener, L.Callback):
    """Saves a checkpoint and exits, at the end of the step or validation batch in which a signal came."""

    slot = Slot.STOP

    def _listen(self, trainer: L.Trainer, _: L.LightningModule) -> None:
        if trainer.state.fn == "fit":
            self.listen()
        elif _may_handle():  # nothing to save
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    on_sanity_check_start = on_train_start = on_validation_start = on_test_start = on_predict_start = _listen  # type: ignore[assignment]

    def on_fit_end(self, *_: Any, **__: Any) -> None:
        self.release((signal.SIGINT,))  # Lightning puts back the handler that it found for SIGTERM

    on_exception = on_fit_end

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if closes_step(trainer) and (number := self.agreed(trainer)):
            trainer._logger_connector.update_train_step_metrics()  # noqa: SLF001  the loop will not get to it
            self._stop(trainer, number)

    def on_validation_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if trainer.state.fn == "fit" and (number := self.agreed(trainer)):
            self._stop(trainer, number)

    def _stop(self, trainer: L.Trainer, number: int) -> None:
        path = save_latest(trainer)
        uploads_of(trainer).finish(trainer)
        _leave(
            trainer,
            number,
            f"after step {trainer.global_step}. The checkpoint is saved as {visible(path)}\n"
            "Resume by giving it as ckpt_path, or with `--ckpt_path last`.",
        )
