"""The order in which callbacks run, whoever adds them and whenever."""

from enum import IntEnum, auto
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint, WeightAveraging


class Slot(IntEnum):
    """A callback's place in the order. Each of ours names its own as `slot`, and callbacks of one slot keep theirs."""

    POSITION = auto()  # a checkpoint that any later callback saves must know how far the loop has got
    LIFE_CYCLE = auto()  # starts the models and logs their evaluations, which later callbacks describe and use
    UPLOADS = auto()  # at the end, the last checkpoint is whole before the export and the report say that the run is
    LOG = auto()  # logs the steps' values, which early stopping and checkpoints monitor
    RUN_FOLDER = auto()  # claims the folder before anything is written to it
    AVERAGING = auto()  # at the end, puts the averaged weights into the module that is exported
    SET_UP = auto()  # at the end, frees the device for the export of the best step and for the report
    EXPORT = auto()
    REPORT = auto()  # reads the export
    EARLY_LOAD = auto()  # Lightning's fine-tuning callbacks read the weights in their `setup`
    USER = auto()
    RANKING = auto()  # checkpoints that monitor a value
    LATEST = auto()  # the checkpoint to resume from holds the state that all others have after this step
    STOP = auto()  # a stop on a signal ends the process


def slot_of(callback: L.Callback) -> Slot:
    """Return the callback's place in the order."""
    slot = getattr(callback, "slot", None)
    if isinstance(slot, Slot):
        return slot
    if isinstance(callback, WeightAveraging):
        return Slot.AVERAGING
    return Slot.RANKING if isinstance(callback, Checkpoint) else Slot.USER


def callbacks_of(trainer: L.Trainer) -> list[L.Callback]:
    """Return the Trainer's callbacks. Lightning does not declare the attribute."""
    return vars(trainer)["callbacks"]


def set_callbacks(trainer: Any, callbacks: list[L.Callback]) -> None:
    """Give the Trainer these callbacks, in their order. A hook that is under way goes on with the old list."""
    trainer.callbacks = sorted(callbacks, key=slot_of)
