"""Where Lightning's fit loop stands, and how a resumed one is put back there.

After a batch the loop validates if that is due; after an epoch's last batch it also runs the epoch's hooks, and then
steps a plateau schedule. A checkpoint can be saved between any two of these, and Lightning resumes past the rest. So
we save how far it got, and do the rest first. Lightning's loops have no public interface, hence the private members.
"""
# ruff: noqa: SLF001

from collections.abc import Callable
from enum import StrEnum
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from lit_align._core.patching import patched
from lit_align._lightning.order import Slot, callbacks_of, set_callbacks


def closes_step(trainer: L.Trainer) -> bool:
    """Whether the current micro-step ends an optimizer step."""
    done = trainer.fit_loop.batch_idx + 1
    last = trainer.is_last_batch or done == trainer.num_training_batches
    return done % trainer.accumulate_grad_batches == 0 or last


def stopped_early(trainer: L.Trainer) -> bool:
    """Lightning restores an EarlyStopping that has fired, and trains on all the same."""
    callbacks = [callback for callback in trainer.callbacks if isinstance(callback, EarlyStopping)]  # type: ignore[attr-defined]
    return any(callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED for callback in callbacks)


class PendingWork(StrEnum):
    """What the loop had yet to do for its last batch. Each implies those after it. Checkpoints hold the values."""

    VALIDATION = "validation"
    EPOCH_END = "epoch end"
    PLATEAU = "plateau"
    NOTHING = "nothing"


class LoopState(L.Callback):
    """The fit loop's progress: the batches that are finished, and what is still due for the last one."""

    slot = Slot.POSITION

    def __init__(self) -> None:
        self.epoch = self.batches = 0
        self.moved = False  # a batch has ended since the run began or resumed
        self._due = PendingWork.NOTHING
        self._validated_at = -1  # the step under which the last validation was logged
        self._before_left_out: dict[str, Any] | None = None  # the logged values, once a validation is left out

    def install(self, trainer: L.Trainer) -> None:
        set_callbacks(trainer, [self, *(other for other in callbacks_of(trainer) if not isinstance(other, LoopState))])
        vars(trainer.fit_loop).pop("run", None)  # left by a resume that never ran, as `lr_find` leaves one

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._due, self._before_left_out = PendingWork.NOTHING, None

    def on_train_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.epoch, self.batches, self.moved, self._due = (
            trainer.current_epoch,
            batch_idx + 1,
            True,
            PendingWork.VALIDATION,
        )

    def leave_out_validation(self, trainer: L.Trainer) -> None:
        """Have checkpoints know nothing of this batch's validation, which a longer run would not make."""
        self._before_left_out = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._before_left_out is None:
            self._due, self._validated_at = PendingWork.EPOCH_END, trainer.fit_loop.epoch_loop._batches_that_stepped

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._due = PendingWork.PLATEAU

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._due == PendingWork.PLATEAU:
            self._due = PendingWork.NOTHING

    on_train_end = on_train_epoch_start

    def saved(self, trainer: L.Trainer) -> dict[str, Any]:
        """With the last logged values, which early stopping and a plateau schedule read at the epoch's end."""
        metrics = trainer.callback_metrics if self._before_left_out is None else self._before_left_out
        return {
            "epoch": self.epoch,
            "batches": self.batches,
            "accumulation": trainer.accumulate_grad_batches,
            "due": self._due.value,
            "validated_at": self._validated_at,
            "metrics": {name: value.detach().cpu() for name, value in metrics.items()},
        }

    def resume(self, trainer: L.Trainer, saved: dict[str, Any] | None, place: Callable[[], tuple[int, int]]) -> None:
        """Have the fit loop start where the checkpoint was saved.

        Args:
            trainer: It has not yet restored its own counters.
            saved: What `saved` gave. Format 1 had none, and then nothing is due.
            place: Once the loader is made, its epoch and the batches of it that are done, in today's layout.
        """
        self.moved = False
        loop = trainer.fit_loop

        def run() -> None:
            del vars(loop)["run"]
            loop._restarting = False
            loop.epoch_loop.restarting = False
            loop.on_iteration_done()
            loop._combined_loader = (
                None  # `estimated_stepping_batches` may have made one before the checkpoint was read
            )
            loop.setup_data()
            self._run_from(trainer, saved, *place())

        vars(loop)["run"] = run

    def _run_from(self, trainer: L.Trainer, saved: dict[str, Any] | None, epoch: int, done: int) -> None:
        loop, inner = trainer.fit_loop, trainer.fit_loop.epoch_loop
        due, validated = PendingWork.NOTHING, done
        if saved:
            device = trainer.strategy.root_device
            trainer.callback_metrics.update({name: value.to(device) for name, value in saved["metrics"].items()})
            due, self._validated_at = PendingWork(saved["due"]), saved["validated_at"]
            # A step that was begun is done again, but not the validations inside it.
            if begun := saved["batches"] % saved["accumulation"]:
                same = saved["accumulation"] == trainer.accumulate_grad_batches
                if same:
                    validation_was_pending = due == PendingWork.VALIDATION
                    validated = done + begun - int(validation_was_pending)
                due = PendingWork.NOTHING
        if (
            saved and epoch > saved["epoch"] and due != PendingWork.NOTHING
        ):  # all batches were done, and the epoch was not
            epoch, done, validated = epoch - 1, int(loop.max_batches), int(loop.max_batches)
            if due == PendingWork.PLATEAU:
                _set_counters(trainer, epoch, done)
                inner.update_lr_schedulers("epoch", update_plateau_schedulers=True)
                epoch, done, validated = epoch + 1, 0, 0
        unfinished = due in (PendingWork.VALIDATION, PendingWork.EPOCH_END)
        self.epoch, self.batches, self._due = epoch, done, due if unfinished else PendingWork.NOTHING
        _set_counters(trainer, epoch, done)
        trainer.should_stop = trainer.should_stop or stopped_early(trainer)

        def first_epoch(fetcher: Any) -> None:
            """Run the resumed epoch: finish the last batch's pending validation, then continue."""
            del vars(inner)["run"]
            on_advance_end = inner.on_advance_end

            def after_batch(fetcher: Any) -> None:
                inner._skip_next_val = inner.batch_idx < validated - (due == PendingWork.VALIDATION)
                on_advance_end(fetcher)

            with patched(inner, "reset", lambda: None), patched(inner, "on_advance_end", after_batch):
                if unfinished:
                    inner._batches_that_stepped -= 1
                    after_batch(fetcher)
                inner.run(fetcher)

        vars(inner)["run"] = first_epoch
        try:
            if unfinished and loop.skip and not trainer.should_stop:  # at `max_steps`, which ends the epoch too
                loop.reset()
                for part in (
                    loop.on_run_start,
                    loop.on_advance_start,
                    loop.advance,
                    loop.on_advance_end,
                    loop.on_run_end,
                ):
                    part()
            else:
                loop.run()
        finally:
            vars(inner).pop("run", None)


def last_validation(saved: dict[str, Any] | None, step: int) -> int:
    """The step under which a checkpoint's last validation was logged."""
    return saved["validated_at"] if saved else step - 1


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
    inner.batch_progress.is_last_batch = done == loop.max_batches
    inner._batches_that_stepped = trainer.global_step
