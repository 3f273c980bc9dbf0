"""Turns Lightning's ModelParallelStrategy into FSDP2 over all devices."""

import lightning as L
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh


def give_each_rank_its_own_rows(trainer: L.Trainer) -> None:
    """By default ModelParallelStrategy feeds a machine's devices the same rows, for tensor parallelism."""
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        names = ("data_parallel", "tensor_parallel")
        mesh = init_device_mesh(strategy.root_device.type, (trainer.world_size, 1), mesh_dim_names=names)
        strategy._device_mesh = mesh  # noqa: SLF001  Lightning has no setter
