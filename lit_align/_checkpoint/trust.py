"""A checkpoint runs no code: only known classes are unpickled, and it cannot vouch for a model's own code."""

import os
import pickle
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import fsspec
import torch

from lit_align._checkpoint.format import KEY
from lit_align._core.errors import UserError, visible

_TRUST = "trust_remote_code"
_IN_FSDP_INDEX = {
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties _MEM_FORMAT_ENCODING "
    "TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size " + " ".join(name for name, value in vars(torch).items() if isinstance(value, torch.dtype)),
    "pathlib": "PosixPath WindowsPath",
    "pathlib._local": "PosixPath WindowsPath",  # as Python 3.13 names them
}


def without_trust(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a module's settings without `trust_remote_code`, which only the user can give."""
    model_kwargs = settings.get("model_kwargs")
    if not isinstance(model_kwargs, Mapping):
        return dict(settings)
    return {**settings, "model_kwargs": {name: value for name, value in model_kwargs.items() if name != _TRUST}}


def overrides_of_trust(source: Any, overrides: dict[str, Any], weights_only: bool | None) -> dict[str, Any]:
    """Return overrides for `load_from_checkpoint` that pin the run's commit, and trust only what the caller does."""
    given = overrides.get("model_kwargs", {_TRUST: False}) or {}
    if given.keys() != {_TRUST}:  # the caller's replace the checkpoint's
        return overrides
    with nullcontext(source) if hasattr(source, "seek") else fsspec.open(os.fspath(source)) as file:
        position = file.tell()
        checkpoint = torch.load(file, map_location="meta", weights_only=weights_only)
        file.seek(position)
    hparams = without_trust(checkpoint.get("hyper_parameters", {}))
    stored = dict(hparams.get("model_kwargs") or {})
    started_from = f"{overrides.get('policy', hparams.get('policy'))}@{stored.get('revision') or 'main'}"
    if commit := checkpoint.get(KEY, {}).get("commits", {}).get(started_from):
        stored["revision"] = commit
    if "model_kwargs" not in hparams:  # a subclass may take none
        return overrides
    return overrides | {"model_kwargs": stored | overrides.get("model_kwargs", {})}


@contextmanager
def known_classes_only(path: Path, weights_only: bool | None, *, deepspeed: bool = False) -> Iterator[None]:
    """Refuse any foreign object while a checkpoint is read, unless the user gave `weights_only=False`.

    DeepSpeed and torch's distributed checkpoints pass `weights_only=False` themselves. torch's variable overrides that.
    """
    if weights_only is False:
        yield
        return
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    classes = _deepspeed_classes() if deepspeed else []
    added = [known for known in classes if known not in torch.serialization.get_safe_globals()]
    try:
        if (path / ".metadata").is_file():  # FSDP2's index, which torch reads with plain pickle
            with (path / ".metadata").open("rb") as file:
                _IndexUnpickler(file).load()
        with patch.dict(os.environ, forced), torch.serialization.safe_globals(added):
            yield
    except BaseException as error:  # torch's distributed checkpoints wrap it in an error that is no Exception
        if not isinstance(error, pickle.UnpicklingError) and "Weights only load failed" not in str(error):
            raise
        found = re.search(r"GLOBAL (\S+)", str(error))
        what = f"an object of {visible(found[1])}" if found else "something other than tensors and plain values"
        raise UserError(
            f"Cannot read the checkpoint {path}: it holds {what}, which could run code. If you trust it, give "
            "--weights_only false (in Python, weights_only=False)."
        ) from error


def _deepspeed_classes() -> list[Any]:
    """Return the classes that DeepSpeed puts into its optimizer state. They hold only numbers."""
    from deepspeed.runtime.fp16 import loss_scaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    classes = [value for value in vars(loss_scaler).values() if isinstance(value, type)]
    scalers = [value for value in classes if value.__module__ == loss_scaler.__name__]
    return [*scalers, ZeroStageEnum, fragment_address]


class _IndexUnpickler(pickle.Unpickler):
    """The reader of a distributed checkpoint's index, which knows only the classes that torch writes there."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_FSDP_INDEX.get(module, "").split():
            raise pickle.UnpicklingError(f"GLOBAL {module}.{name}")
        return super().find_class(module, name)
