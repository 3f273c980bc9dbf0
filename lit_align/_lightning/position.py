"""Where a fit stands in its data and in its loop, as a checkpoint holds it.

After a batch the loop validates if that is due. After an epoch's last batch it also runs the epoch's hooks, and then
steps a plateau schedule. A user's callback or a signal can save between any two of these, so a checkpoint says how far
the loop got, and a resumed run does the rest before its first step.
"""

from enum import StrEnum
from typing import Any

import lightning as L

from lit_align._data.batches.loader import TrainLoader
from lit_align._lightning.order import Slot, callbacks_of, set_callbacks
from lit_align._lightning.patches.fit_loop import Start, closes_step, start_at


class Due(StrEnum):
    """What the loop has yet to do for its last batch. Each implies those after it. Checkpoints hold the values."""

    VALIDATION = "validation"
    EPOCH_END = "epoch end"
    PLATEAU = "plateau"
    NOTHING = "nothing"


class Position(L.Callback):
    """Follows a fit through its loader and its loop, and puts a resumed one back there."""

    slot = Slot.POSITION

    def __init__(self, trainer: L.Trainer | None = None) -> None:
        self.loader: TrainLoader | None = None
        self._restored: dict[str, Any] | None = None  # a checkpoint's state, until a batch has ended
        self._epoch = self._batches = 0
        self._due = Due.NOTHING
        self._validated_at = -1  # the step under which the last validation was logged
        self._before_left_out: dict[str, Any] | None = None  # the logged values, once a validation is left out
        if trainer:
            set_callbacks(trainer, [self, *(each for each in callbacks_of(trainer) if not isinstance(each, Position))])
            start_at(trainer, None)  # `lr_find` leaves a resume that never ran

    def track(self, loader: TrainLoader, trainer: L.Trainer | None) -> None:
        """Follow this loader, which starts where the checkpoint stopped if there is one."""
        if trainer and self._restored:
            loader.load_state_dict(self._restored, trainer.ckpt_path)
        self.loader = loader

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._due, self._before_left_out = Due.NOTHING, None

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self._epoch, self._batches = trainer.current_epoch, trainer.fit_loop.batch_idx + 1
        self._due, self._restored = Due.VALIDATION, None

    def leave_out_validation(self, trainer: L.Trainer) -> None:
        """Have checkpoints know nothing of this batch's validation, which a longer run would not make."""
        self._before_left_out = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._before_left_out is None:
            self._due = Due.EPOCH_END
            self._validated_at = trainer.global_step - closes_step(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._due = Due.PLATEAU

    def on_train_epoch_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._due == Due.PLATEAU:
            self._due = Due.NOTHING

    on_train_end = on_train_epoch_start

    def saved(self, trainer: L.Trainer | None, day: str | None) -> dict[str, Any]:
        """Return the place, with the last logged values, which early stopping and a plateau schedule may yet read."""
        if self.loader is None or trainer is None:
            return self._restored or (self.loader.state_dict() if self.loader else {})
        metrics = trainer.callback_metrics if self._before_left_out is None else self._before_left_out
        loop = {
            "epoch": self._epoch,
            "batches": self._batches,
            "accumulation": trainer.accumulate_grad_batches,
            "due": self._due.value,
            "validated_at": self._validated_at,
            "metrics": {name: value.detach().cpu() for name, value in metrics.items()},
        }
        return self.loader.state_after(self._epoch, self._batches) | {"day": day, "loop": loop}

    def resume(self, state: dict[str, Any], trainer: L.Trainer) -> None:
        """Have the loader and the loop start where `saved` gave this state."""
        self._restored = state
        start_at(trainer, lambda: self._start(trainer, state["loop"]))

    def _start(self, trainer: L.Trainer, saved: dict[str, Any]) -> Start:
        """Return where the loop starts, in the batches of today's layout."""
        epoch, done = self.loader.sampler.resume_at if self.loader else (0, 0)
        self._epoch, self._batches, self._due = epoch, done, Due.NOTHING
        trainer.callback_metrics.update({n: v.to(trainer.strategy.root_device) for n, v in saved["metrics"].items()})
        self._validated_at = saved["validated_at"]
        # A step that was begun is done again, but not the validations inside it.
        begun = saved["batches"] % saved["accumulation"]
        validated = min(begun - (saved["due"] == Due.VALIDATION), trainer.accumulate_grad_batches - 1)
        unfinished = not begun and saved["due"] in (Due.VALIDATION, Due.EPOCH_END)
        if epoch > saved["epoch"] and saved["due"] == Due.PLATEAU:
            _step_plateau_schedules(trainer, epochs=epoch)
        if epoch > saved["epoch"] and unfinished:  # all batches were done, and the epoch was not
            self._epoch, self._batches = epoch - 1, int(trainer.num_training_batches)
        if unfinished:
            self._due = Due(saved["due"])
        return Start(self._epoch, self._batches, self._batches + validated, unfinished)


def _step_plateau_schedules(trainer: L.Trainer, epochs: int) -> None:
    for config in trainer.lr_scheduler_configs:
        is_due = config.reduce_on_plateau and config.interval == "epoch" and epochs % config.frequency == 0
        if is_due and config.monitor in trainer.callback_metrics:
            trainer.lightning_module.lr_scheduler_step(config.scheduler, trainer.callback_metrics[config.monitor])
