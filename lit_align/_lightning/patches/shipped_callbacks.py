"""What Lightning's own callbacks need of a module that loads late and holds a reference."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.trainer.call import _call_configure_model

from lit_align._core.errors import UserError
from lit_align._lightning.order import Slot, callbacks_of, set_callbacks


class _ForFinetuning(L.Callback):
    """Loads the models before `BaseFinetuning` freezes their layers, and schedules the layers that it thaws."""

    slot = Slot.EARLY_LOAD

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        _call_configure_model(trainer)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            schedule: Any = config.scheduler
            known = len(getattr(schedule, "base_lrs", schedule.optimizer.param_groups))
            for group in schedule.optimizer.param_groups[known:]:
                schedule.base_lrs.append(group.setdefault("initial_lr", group["lr"]))
                if hasattr(schedule, "lr_lambdas"):
                    schedule.lr_lambdas.append(schedule.lr_lambdas[0])


def adapt(trainer: L.Trainer) -> None:
    """Prepare the Trainer for its callbacks, or refuse one that would give a wrong result."""
    callbacks = callbacks_of(trainer)
    for callback in callbacks:
        name = type(callback).__name__
        if isinstance(callback, ModelPruning):
            raise UserError(f"{name} would prune the reference too. Prune the exported model instead.")
        if isinstance(callback, StochasticWeightAveraging):
            raise UserError(f"{name} ends on weights that no validation or checkpoint saw. Use WeightAveraging.")
    if any(isinstance(each, BaseFinetuning) for each in callbacks) and _ForFinetuning not in map(type, callbacks):
        set_callbacks(trainer, [*callbacks, _ForFinetuning()])
