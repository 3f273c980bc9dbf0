"""What the callbacks need to find in a Trainer."""

import lightning as L

from lit_align._core.errors import UserError
from lit_align._data.tokens.split import Split
from lit_align.datamodule import PreferenceDataModule
from lit_align.module import AlignmentModule


def alignment_module(pl_module: L.LightningModule) -> AlignmentModule:
    """The AlignmentModule being trained, which may be an attribute of a host."""
    for module in pl_module.modules():
        if isinstance(module, AlignmentModule):
            return module
    raise UserError(f"{type(pl_module).__name__} holds no AlignmentModule.")


def our_data(trainer: L.Trainer) -> PreferenceDataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, PreferenceDataModule) else None


def splits_of(trainer: L.Trainer) -> dict[str, Split]:
    data = our_data(trainer)
    return data.splits if data else {}
