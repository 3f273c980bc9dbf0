"""Checkpoints that are whole or absent, and one to resume from at all times."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._checkpoint.reading import drop_towers_from_optimizers, kind, our_part, read_metadata
from lit_align._checkpoint.shards import rearranged
from lit_align._checkpoint.trust import known_classes_only
from lit_align._checkpoint.upgrade import upgrade
from lit_align._core import disk, remote
from lit_align._core.errors import UserError, shown
from lit_align._core.patching import patched
from lit_align._lightning.order import Slot
from lit_align._lightning.patches.fit_loop import closes_step
from lit_align._lightning.run_folder import require_shared, run_folder
from lit_align._lightning.saved_state import SavedState
from lit_align._lightning.uploads import own_value, uploads_of
from lit_align._models.placement import Placement
from lit_align._reference.reference import Reference

_LATEST = re.compile(r"latest-step=(\d+)\.ckpt")  # not a copy that someone has put beside it


def make_safe(trainer: L.Trainer, state: SavedState, reference: Reference) -> None:
    """Wrap the strategy's save and load, so that it holds for every checkpoint callback."""
    strategy = trainer.strategy
    _wrap(trainer, "save_checkpoint", _save_current, reference)
    _wrap(strategy, "save_checkpoint", _save_anywhere, trainer)
    _wrap(strategy, "remove_checkpoint", _remove_anywhere, trainer)
    _wrap(strategy, "load_checkpoint", _load_checked, trainer, state)
    for callback in trainer.checkpoint_callbacks:
        if getattr(callback, "save_on_exception", False) and trainer.world_size > 1:
            rank_zero_warn("save_on_exception is turned off: a rank that raises would wait for the others forever.")
            callback.save_on_exception = False  # type: ignore[attr-defined]


def _save_current(save: Callable, reference: Reference, *args: Any, **kwargs: Any) -> None:
    reference.notice_changes()  # the checkpoint must hold one since the last batch
    save(*args, **kwargs)


def _wrap(owner: Any, name: str, wrapper: Callable, *arguments: Any) -> None:
    current = getattr(owner, name)
    original = current.args[0] if getattr(current, "func", None) is wrapper else current
    setattr(owner, name, partial(wrapper, original, *arguments))


def _save_anywhere(
    save: Callable, trainer: L.Trainer, checkpoint: dict[str, Any], filepath: Any, **kwargs: Any
) -> None:
    target = remote.located(trainer.strategy.broadcast(remote.name_of(remote.located(filepath))))
    placement = Placement.of(trainer)
    sharded = placement.deepspeed is not None or placement.fsdp

    def write(path: Path) -> None:
        save(checkpoint, path, **kwargs)
        if not sharded and isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
            trainer.strategy.checkpoint_io.teardown()  # waits until the file is whole

    try:
        if remote.is_copy(target):
            uploads_of(trainer).save(trainer, write, target, sharded=sharded)
        else:
            if sharded:
                require_shared(trainer, target.parent)
            _save_whole(trainer, write, target)
    except BaseException as error:  # torch's distributed checkpoints raise no plain Exception
        if isinstance(error, OSError) or disk.is_disk_full(error):
            raise UserError(
                f"Cannot write the checkpoint {target}. Is the disk full? Earlier checkpoints are intact. ({error})"
            ) from error
        raise


def _save_whole(trainer: L.Trainer, write: Callable[[Path], None], target: Path) -> None:
    """Have all ranks write, and the first put the result in place."""
    # The first rank alone: another would pull the files from under it, and cause a second error.
    with disk.replacing(target) if trainer.is_global_zero else nullcontext(disk.staging(target)) as staged:
        trainer.strategy.barrier()
        write(staged)
        trainer.strategy.barrier()


def _remove_anywhere(remove: Callable, trainer: L.Trainer, filepath: Any) -> None:
    path = remote.located(filepath)
    if not remote.is_copy(path):
        remove(filepath)
    elif trainer.is_global_zero:
        uploads_of(trainer).remove(path)


def _load_checked(
    load: Callable, trainer: L.Trainer, state: SavedState, path: Any, weights_only: bool | None = None
) -> dict[str, Any]:
    """Sharded strategies load before any hook runs, and fail on a mismatch in ways that name no cause."""
    uploads_of(trainer).finish(trainer)
    local = remote.located(path)
    metadata = read_metadata(local, weights_only)
    ours = our_part(metadata)
    state.check_before_loading(ours, shown(local), fitting=trainer.state.fn == "fit")
    own_copy = patched(trainer.strategy, "broadcast", own_value) if remote.is_copy(local) else nullcontext()
    trusted = known_classes_only(local, weights_only, deepspeed=kind(local) == "deepspeed")
    with own_copy, trusted, rearranged(trainer, local, metadata):
        checkpoint = load(local, weights_only=weights_only)
    upgrade(checkpoint, local)
    our_part(checkpoint)["export"] = ours["export"]  # only `read_metadata` sees which device saved the weights
    drop_towers_from_optimizers(checkpoint, trainer.lightning_module)
    return checkpoint


def remove_checkpoints(trainer: L.Trainer, paths: Iterable[Path]) -> None:
    """Remove checkpoints once the last one is whole. What the first rank gives counts."""
    for path in paths if trainer.is_global_zero else ():
        _remove_anywhere(disk.remove, trainer, path)


def save_latest(trainer: L.Trainer) -> Path:
    """Save a checkpoint to resume from, and return its path. An earlier one goes only when the new one is whole."""
    path = run_folder(trainer) / "checkpoints" / f"latest-step={trainer.global_step}.ckpt"
    trainer.save_checkpoint(path, weights_only=False)
    keep = next((c.keep for c in trainer.checkpoint_callbacks if isinstance(c, LatestCheckpoint)), 1)
    steps = {file: int(found[1]) for file in path.parent.glob("*") if (found := _LATEST.fullmatch(file.name))}
    kept = sorted((file for file in steps if steps[file] <= trainer.global_step), key=steps.__getitem__)[-keep:]
    remove_checkpoints(trainer, [*steps.keys() - kept, *path.parent.glob(".*.ckpt.partial")])
    return path


class LatestCheckpoint(Checkpoint):
    """Checkpoints to resume from, saved after each epoch, at the end, and in between.

    Args:
        every: Optimizer steps between them. By default, about half an hour's.
        keep: How many stay.
    """

    slot = Slot.LATEST

    INTERVAL = 1800

    def __init__(self, every: int | None = None, keep: int = 1) -> None:
        self.every, self.keep = every, keep

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if not closes_step(trainer) or trainer.global_step % (self.every or 10):  # clocks differ, and asking costs
            return
        if trainer.is_last_batch or trainer.global_step == trainer.max_steps:  # the epoch's end saves this step
            return
        overdue = time.monotonic() - self._saved_at > self.INTERVAL
        if self.every or trainer.strategy.reduce_boolean_decision(overdue, all=False):
            self._save(trainer)

    def on_train_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        save_latest(trainer)
        self._saved_at = time.monotonic()
