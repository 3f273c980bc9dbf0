"""Checks of a job that a cluster has started."""

import time
import uuid
from pathlib import Path

import lightning as L
from lightning.pytorch.plugins.environments import (
    SLURMEnvironment,
)

from lit_align._core.errors import UserError
from lit_align._core.ranks import on_all_ranks

SHARED_WITHIN = 10  # seconds, for a network disk to show a new file


def require_all_devices(trainer: L.Trainer) -> None:
    """Refuse a SLURM job whose tasks leave some of the Trainer's devices unused."""
    wanted = trainer.num_devices * trainer.num_nodes
    if isinstance(getattr(trainer.strategy, "cluster_environment", None), SLURMEnvironment) and (
        trainer.world_size != wanted
    ):
        raise UserError(
            f"The Trainer has {wanted} devices, and SLURM has started {trainer.world_size} tasks. Start one task for "
            "each device, or with one task give the Trainer plugins=[LightningEnvironment()]."
        )


def require_shared(trainer: L.Trainer, folder: Path) -> None:
    """Refuse a folder that is not the same on all machines. Each rank gives the path that it knows."""
    if trainer.num_nodes == 1:
        return
    name = trainer.strategy.broadcast(f".{uuid.uuid4().hex}.partial")
    if trainer.is_global_zero:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    trainer.strategy.barrier()
    pattern = f"{name}*"  # listing a folder makes a network disk look again
    deadline = time.monotonic() + SHARED_WITHIN
    while not any(folder.glob(pattern)) and time.monotonic() < deadline:
        time.sleep(0.2)
    shared = on_all_ranks(any(folder.glob(pattern)), trainer.strategy.root_device, trainer.world_size)
    if trainer.is_global_zero:
        (folder / name).unlink()
    if not shared:
        raise UserError(
            f"The machines do not share {folder}, so their checkpoints could not be resumed. Set "
            "trainer.default_root_dir to a shared disk, or to a bucket such as s3://bucket/job."
        )
