"""Reads where Lightning's fit loop stands, and starts it at a given batch. It has no public interface for either."""
# ruff: noqa: SLF001

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lit_align._core.patching import patched
from lit_align._lightning.order import callbacks_of


class Start(NamedTuple):
    """Where a resumed loop starts."""

    epoch: int
    batches: int  # of that epoch, that are done
    validated: int  # no validation runs after any of the epoch's first so many batches
    unfinished: bool  # what follows the last batch, such as a validation or the epoch's end, has yet to run


def closes_step(trainer: L.Trainer) -> bool:
    """Return whether the current micro-step ends an optimizer step."""
    done = trainer.fit_loop.batch_idx + 1
    return done % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch or done == trainer.num_training_batches


def stopped_early(trainer: L.Trainer) -> bool:
    """Return whether an EarlyStopping has fired. Lightning restores one that has, and trains on all the same."""
    callbacks = [callback for callback in callbacks_of(trainer) if isinstance(callback, EarlyStopping)]
    return any(callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED for callback in callbacks)


def start_at(trainer: L.Trainer, find_start: Callable[[], Start] | None) -> None:
    """Have the next fit loop start where `find_start` says once the loader is made. None takes that back.

    Lightning's own restart guesses the place from the hook that saved, and skips what was still due. So it is turned
    off, and the loop runs as a new one whose counters do not start at 0.
    """
    loop = trainer.fit_loop

    def run(find_start: Callable[[], Start]) -> None:
        del vars(loop)["run"]
        loop.on_iteration_done()
        loop.epoch_loop.restarting = False
        loop._combined_loader = None  # `estimated_stepping_batches` may have made one before the checkpoint was read
        loop.setup_data()
        _run_from(trainer, find_start())

    vars(loop).pop("run", None)
    if find_start:
        vars(loop)["run"] = lambda: run(find_start)


def _run_from(trainer: L.Trainer, start: Start) -> None:
    loop, inner = trainer.fit_loop, trainer.fit_loop.epoch_loop
    _set_counters(trainer, start.epoch, start.batches)
    trainer.should_stop = trainer.should_stop or stopped_early(trainer)
    is_due = inner._should_check_val_fx

    def is_still_due(fetcher: Any) -> bool:
        return (trainer.current_epoch, loop.batch_idx) >= (start.epoch, start.validated) and is_due(fetcher)

    def catch_up() -> None:
        """Begin the first epoch with what the last batch left to do, in place of resetting the counters."""
        until_first_epoch.close()
        if start.unfinished:
            inner._batches_that_stepped -= 1
            inner.on_advance_end(None)  # type: ignore[arg-type]

    with patched(inner, "_should_check_val_fx", is_still_due), ExitStack() as until_first_epoch:
        until_first_epoch.enter_context(patched(inner, "reset", catch_up))
        if start.unfinished and not trainer.should_stop:  # even at `max_steps`
            until_first_epoch.enter_context(patch.object(type(loop), "done", False))
        loop.run()


def _set_counters(trainer: L.Trainer, epoch: int, done: int) -> None:
    """Make the Trainer's counters say what the loader's do.

    Lightning's own depend on the hook that saved the checkpoint, count an epoch cut short by `max_steps` as complete,
    and count micro-steps of the old layout.
    """
    loop, inner = trainer.fit_loop, trainer.fit_loop.epoch_loop
    for tracker, count in (
        (loop.epoch_progress.total, epoch),
        (loop.epoch_progress.current, epoch),
        (inner.batch_progress.total, trainer.global_step * trainer.accumulate_grad_batches),
        (inner.batch_progress.current, done),
    ):
        tracker.load_state_dict(dict.fromkeys(("ready", "started", "processed", "completed"), count))
    inner.batch_progress.is_last_batch = done == trainer.num_training_batches
    inner._batches_that_stepped = trainer.global_step
