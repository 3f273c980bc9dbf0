"""Checkpoints that are whole or absent, and one to resume from at all times."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities import rank_zero_warn

from lit_align import _resume
from lit_align._errors import UserError
from lit_align._models.checkpoint import our_part, read_metadata
from lit_align._run import run_folder
from lit_align.callbacks._common import closes_step


class SafeCheckpoints(L.Callback):
    """Wraps the strategy's save and load, so that it holds for every checkpoint callback."""

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        strategy = trainer.strategy
        for name, wrapper in (("save_checkpoint", _save_whole), ("load_checkpoint", _load_checked)):
            current = getattr(strategy, name)
            if getattr(current, "func", None) is not wrapper:
                setattr(strategy, name, partial(wrapper, trainer, current))
        for callback in trainer.checkpoint_callbacks:
            if getattr(callback, "save_on_exception", False) and trainer.world_size > 1:
                rank_zero_warn("save_on_exception is turned off: a rank that raises would wait for the others forever.")
                callback.save_on_exception = False  # type: ignore[attr-defined]


def _save_whole(trainer: L.Trainer, save: Callable, checkpoint: dict[str, Any], filepath: Any, **kwargs: Any) -> None:
    strategy = trainer.strategy
    if "://" in str(filepath):  # object stores have no rename
        return save(checkpoint, filepath, **kwargs)
    target = Path(strategy.broadcast(str(filepath)))
    staged, replaced = (target.with_name(f".{target.name}.{suffix}") for suffix in ("partial", "old"))
    if trainer.is_global_zero:
        _remove(staged)
    strategy.barrier()
    try:
        save(checkpoint, staged, **kwargs)
        strategy.barrier()
        if trainer.is_global_zero:
            _flush(staged)
    except BaseException as error:  # torch's distributed checkpoints raise no plain Exception
        if trainer.is_global_zero:  # another rank would pull it from under the first, and cause a second error
            _remove(staged)
        if isinstance(error, OSError) or any(sign in str(error) for sign in _DISK_TROUBLE):
            raise UserError(
                f"Cannot write the checkpoint {target}. Is the disk full? Earlier checkpoints are intact. ({error})"
            ) from error
        raise
    if trainer.is_global_zero:
        if target.is_dir() or (staged.is_dir() and target.exists()):  # a rename replaces only a file, by a file
            _remove(replaced)
            target.rename(replaced)
        staged.replace(target)
        _remove(replaced)


_DISK_TROUBLE = ("No space left", "File too large", "file write failed", "unexpected pos", "quota")


def _flush(path: Path) -> None:
    """Or a power cut could leave a whole name on half a file."""
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _load_checked(trainer: L.Trainer, load: Callable, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Sharded strategies load before any hook runs, and fail on a mismatch in ways that name no cause."""
    module: Any = trainer.lightning_module
    if "://" not in str(path) and hasattr(module, "_facts"):  # a host's checkpoint has no part of ours
        saved = our_part(read_metadata(Path(path)))
        _resume.check_models(saved, module._facts())
        if trainer.state.fn == "fit":
            _resume.check_layout(saved, module._facts(), path)
    return load(path, *args, **kwargs)


def save_latest(trainer: L.Trainer) -> Path:
    """All ranks call this. The previous one goes only when the new one is whole."""
    path = run_folder(trainer) / "checkpoints" / f"latest-step={trainer.global_step}.ckpt"
    trainer.save_checkpoint(path, weights_only=False)
    if trainer.is_global_zero:
        for other in [*path.parent.glob("latest-step=*.ckpt"), *path.parent.glob(".*.ckpt.partial")]:
            if other != path:
                _remove(other)
    return path


class LatestCheckpoint(Checkpoint):
    """Saves after each epoch, at the end, and about every half hour."""

    INTERVAL = 1800

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved = (trainer.global_step, time.monotonic())

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if closes_step(trainer) and trainer.global_step % 10 == 0:  # the ranks' clocks differ, and asking costs
            due = time.monotonic() - self._saved[1] > self.INTERVAL
            if trainer.strategy.reduce_boolean_decision(due, all=False):
                self._save(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        if trainer.global_step != self._saved[0]:
            save_latest(trainer)
            self._saved = (trainer.global_step, time.monotonic())
