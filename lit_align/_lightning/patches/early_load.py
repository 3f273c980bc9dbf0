"""Loads the models before the `setup` of those callbacks that read the weights there."""

import lightning as L
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.trainer.call import _call_configure_model

from lit_align._lightning.order import Slot, callbacks_of, set_callbacks


class _EarlyLoad(L.Callback):
    slot = Slot.EARLY_LOAD

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        _call_configure_model(trainer)


def install(trainer: L.Trainer) -> None:
    """Have the Trainer call `configure_model` first, if one of its callbacks needs that."""
    callbacks = callbacks_of(trainer)
    needed = any(isinstance(each, BaseFinetuning | ModelPruning | StochasticWeightAveraging) for each in callbacks)
    if needed and not any(isinstance(each, _EarlyLoad) for each in callbacks):
        set_callbacks(trainer, [*callbacks, _EarlyLoad()])
