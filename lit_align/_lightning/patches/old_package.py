"""A clear refusal for `pytorch_lightning`, whose classes are not those of `lightning.pytorch`."""

import sys
from collections.abc import Callable
from functools import partial

import lightning as L

from lit_align._core.errors import UserError

_CHECKING = ("pytorch_lightning.utilities.compile", "pytorch_lightning.utilities.model_helpers")


def explain_mixed_imports() -> None:
    """Extend that package's check for mixed imports to subclasses, if the user's program has imported it."""
    for name in _CHECKING:
        names = vars(sys.modules[name]) if name in sys.modules else {}
        check = names.get("_check_mixed_imports")
        if check and not isinstance(check, partial):
            names["_check_mixed_imports"] = partial(_check, check)


def _check(original: Callable[[object], None], given: object) -> None:
    original(given)
    if isinstance(given, L.LightningModule | L.LightningDataModule | L.Callback):
        raise UserError(
            f"{type(given).__name__} is built on lightning.pytorch. Import your Trainer and your own modules from "
            "there, and not from pytorch_lightning."
        )
