"""Who starts the ranks, and the values that travel between them or to a rank's device."""

import os
import threading
import time
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment, LSFEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

T = TypeVar("T")
_TASK_COUNTS = ("SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_SIZE")


def to_device(values: Any, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Host values as a tensor. From pinned memory on CUDA, so the host does not wait for the GPU."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def is_first_rank() -> bool:
    """By the launcher's environment, so it holds before there is a Trainer."""
    return vars(rank_zero_only)["rank"] == 0


def sum_ranks(tensor: Tensor, world_size: int) -> Tensor:
    """Sum in place. The job's own size decides, since a process group may be left over from another job."""
    if world_size > 1:
        torch.distributed.all_reduce(tensor)
    return tensor


def on_all_ranks(holds: bool, device: torch.device, world_size: int) -> bool:
    return not sum_ranks(torch.tensor(int(not holds), device=device), world_size).item()


def gather_ranks(value: T, world_size: int) -> list[T]:
    """Return each rank's value, on all ranks, however long one of them takes to come."""
    values = [value] * world_size
    if world_size > 1:
        torch.distributed.all_gather_object(values, value, _hosts_of(torch.distributed.group.WORLD))
    return values


@lru_cache(maxsize=1)
def _hosts_of(world: object) -> torch.distributed.ProcessGroup:
    """Return a group that never waits for a device, and whose waits may pass NCCL's limit of half an hour."""
    return torch.distributed.new_group(backend="gloo", timeout=timedelta(days=7))


def from_first_rank(value: T, world_size: int) -> T:
    box = [value]
    if world_size > 1:
        torch.distributed.broadcast_object_list(box, 0, _hosts_of(torch.distributed.group.WORLD))
    return box[0]


def end_with_process(parent: int) -> None:
    """End this process within a second of its parent, however that one ends."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def launcher_plugins() -> list[LightningEnvironment]:
    """Return the plugin with which Lightning starts the ranks itself, unless a launcher has started several.

    Left to itself, Lightning takes a SLURM job of one task for one rank, and dies of an mpi4py without its library.
    """
    several = any(int(os.environ.get(name, 1)) > 1 for name in _TASK_COUNTS)
    return [] if several or TorchElasticEnvironment.detect() or LSFEnvironment.detect() else [LightningEnvironment()]
