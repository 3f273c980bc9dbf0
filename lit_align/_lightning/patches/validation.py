"""When a run validates: every so many optimizer steps, and on its last weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping

from lit_align._lightning.order import Slot, callbacks_of
from lit_align._lightning.patches.fit_loop import closes_step
from lit_align._lightning.position import Position


class ValidationSchedule(L.Callback):
    """A callback that validates every `every` optimizer steps, or as the Trainer says, and when the run ends.

    A run can be given a higher limit and go on, and must then equal one that never stopped. So a validation that only
    the end brought about does not count for EarlyStopping, and a checkpoint does not recall it.
    """

    slot = Slot.SET_UP

    def __init__(self, every: int | None) -> None:
        self._every = every
        self._only_for_the_end = False

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        loop = trainer.fit_loop.epoch_loop  # Lightning has no hook for this decision
        vars(loop)["_should_check_val_fx"] = partial(self._is_due, trainer, loop._should_check_val_fx)  # noqa: SLF001
        for callback in callbacks_of(trainer):
            for name in ("on_validation_end", "on_train_epoch_end") if isinstance(callback, EarlyStopping) else ():
                setattr(callback, name, partial(self._unless_for_the_end, getattr(callback, name)))

    def _unless_for_the_end(self, hook: Callable[..., None], *arguments: Any) -> None:
        if not self._only_for_the_end:
            hook(*arguments)

    def _is_due(self, trainer: L.Trainer, by_lightning: Callable[[Any], bool], fetcher: Any) -> bool:
        if not trainer.enable_validation:
            return False
        if (closes_step(trainer) and trainer.global_step % self._every == 0) if self._every else by_lightning(fetcher):
            return True
        self._only_for_the_end = _at_the_end(trainer) and sum(trainer.num_val_batches) > 0
        for callback in callbacks_of(trainer):
            if self._only_for_the_end and isinstance(callback, Position):
                callback.leave_out_validation(trainer)
        return self._only_for_the_end


def _at_the_end(trainer: L.Trainer) -> bool:
    last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    may_stop = trainer.global_step >= (trainer.min_steps or 0) and trainer.current_epoch >= (trainer.min_epochs or 0)
    return (
        0 <= trainer.max_steps <= trainer.global_step
        or (last_epoch and trainer.fit_loop.batch_idx + 1 == trainer.num_training_batches)
        or (trainer.should_stop and may_stop)
    )
