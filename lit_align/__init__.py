"""Preference alignment (KTO, DPO) for language models, as a PyTorch Lightning module."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.4.0"
__all__ = ["AlignmentModule", "PreferenceDataModule", "collate", "compare", "inspect"]

if TYPE_CHECKING:
    from lit_align._api import compare, inspect
    from lit_align._data.batches.collate import collate
    from lit_align.datamodule import PreferenceDataModule
    from lit_align.module import AlignmentModule
else:  # torch is imported at the first use of a name, so that `lit-align --help` can do without it
    _HOMES = {
        "AlignmentModule": "module",
        "PreferenceDataModule": "datamodule",
        "collate": "_data.batches.collate",
        "compare": "_api",
        "inspect": "_api",
    }
    _MODULES = ("callbacks", "datamodule", "losses", "metrics", "module", "strategies")

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        if name in _MODULES:
            return import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES, *_MODULES})
