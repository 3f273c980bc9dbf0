from typing import Any

import lightning as L

from lit_align._errors import UserError


def alignment_module(pl_module: L.LightningModule) -> Any:
    """The AlignmentModule being trained, which may be an attribute of a host."""
    for module in pl_module.modules():
        if "_pair" in vars(module):
            return module
    raise UserError(f"{type(pl_module).__name__} holds no AlignmentModule.")


def closes_step(trainer: L.Trainer) -> bool:
    """Whether the current micro-step ends an optimizer step."""
    return not trainer.fit_loop._should_accumulate()
