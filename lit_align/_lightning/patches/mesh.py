"""Turns Lightning's ModelParallelStrategy into FSDP2 over all devices."""

import lightning as L
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh

from lit_align._core.errors import UserError


def give_each_rank_its_own_rows(trainer: L.Trainer) -> None:
    """By default ModelParallelStrategy feeds a machine's devices the same rows, for tensor parallelism."""
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        names = ("data_parallel", "tensor_parallel")
        mesh = init_device_mesh(strategy.root_device.type, (trainer.world_size, 1), mesh_dim_names=names)
        strategy._device_mesh = mesh  # noqa: SLF001  Lightning has no setter


def refuse_tensor_parallelism(trainer: L.Trainer) -> None:
    """Refuse a size that the user gave. Once the strategy is set up, that cannot be told from Lightning's default."""
    strategy = trainer.strategy
    if not isinstance(strategy, ModelParallelStrategy) or strategy._device_mesh is not None:  # noqa: SLF001
        return
    if strategy._tensor_parallel_size not in ("auto", 1):  # noqa: SLF001
        raise UserError("Tensor parallelism is not supported. Leave tensor_parallel_size out: FSDP2 uses all devices.")
