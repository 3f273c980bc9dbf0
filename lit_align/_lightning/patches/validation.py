"""When a run validates: every so many optimizer steps, and on its last weights."""
# ruff: noqa: SLF001  Lightning has no hook for this decision

from functools import partial
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import EarlyStopping

from lit_align._lightning.order import Slot
from lit_align._lightning.patches.fit_loop import LoopState, closes_step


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
        loop = trainer.fit_loop.epoch_loop
        vars(loop)["_should_check_val_fx"] = partial(self._is_due, trainer, loop._should_check_val_fx)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, EarlyStopping):
                vars(callback)["_should_skip_check"] = partial(self._skips, callback._should_skip_check)

    def _skips(self, skips_anyway: Any, trainer: L.Trainer) -> bool:
        return self._only_for_the_end or skips_anyway(trainer)

    def _is_due(self, trainer: L.Trainer, by_lightning: Any, fetcher: Any) -> bool:
        if not trainer.enable_validation:
            return False
        if (closes_step(trainer) and trainer.global_step % self._every == 0) if self._every else by_lightning(fetcher):
            return True
        self._only_for_the_end = _at_the_end(trainer) and sum(trainer.num_val_batches) > 0
        for state in trainer.callbacks if self._only_for_the_end else ():  # type: ignore[attr-defined]
            if isinstance(state, LoopState):
                state.leave_out_validation(trainer)
        return self._only_for_the_end


def _at_the_end(trainer: L.Trainer) -> bool:
    loop = trainer.fit_loop
    last_epoch = 0 < (trainer.max_epochs or 0) <= trainer.current_epoch + 1
    return (
        0 <= trainer.max_steps <= trainer.global_step
        or (last_epoch and loop.batch_idx + 1 == trainer.num_training_batches)
        or (trainer.should_stop and loop._can_stop_early)
    )
