"""Adapts Lightning's own callbacks, its ModelParallelStrategy and its SLURM ranks to the module, or refuses them."""

from typing import Any

import lightning as L
from lightning.pytorch.callbacks import BaseFinetuning, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh

from lit_align._core.errors import UserError
from lit_align._lightning.order import Slot, callbacks_of, set_callbacks


class _ForFinetuning(L.Callback):
    """Loads the models before `BaseFinetuning` freezes their layers, and schedules the layers that it thaws."""

    slot = Slot.EARLY_LOAD

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        pl_module.configure_model()

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        for config in trainer.lr_scheduler_configs:
            schedule: Any = config.scheduler
            known = len(getattr(schedule, "base_lrs", schedule.optimizer.param_groups))
            for group in schedule.optimizer.param_groups[known:]:
                schedule.base_lrs.append(group.setdefault("initial_lr", group["lr"]))
                if hasattr(schedule, "lr_lambdas"):
                    schedule.lr_lambdas.append(schedule.lr_lambdas[0])


def adapt(trainer: L.Trainer) -> None:
    """Prepare the Trainer for its callbacks, or refuse what would give a wrong result."""
    strategy = trainer.strategy
    # Once the strategy has its mesh, a size that the user gave cannot be told from Lightning's default.
    unused = isinstance(strategy, ModelParallelStrategy) and vars(strategy)["_device_mesh"] is None
    if unused and vars(strategy)["_tensor_parallel_size"] not in ("auto", 1):
        raise UserError("Tensor parallelism is not supported. Leave tensor_parallel_size out: FSDP2 uses all devices.")
    callbacks = callbacks_of(trainer)
    for callback in callbacks:
        name = type(callback).__name__
        if isinstance(callback, ModelPruning):
            raise UserError(f"{name} would prune the reference too. Prune the exported model instead.")
        if isinstance(callback, StochasticWeightAveraging):
            raise UserError(f"{name} ends on weights that no validation or checkpoint saw. Use WeightAveraging.")
    if any(isinstance(each, BaseFinetuning) for each in callbacks) and _ForFinetuning not in map(type, callbacks):
        set_callbacks(trainer, [*callbacks, _ForFinetuning()])


def give_each_rank_its_own_rows(trainer: L.Trainer) -> None:
    """Make ModelParallelStrategy FSDP2 over all devices. By default it feeds a machine's devices the same rows."""
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        names = ("data_parallel", "tensor_parallel")
        mesh = init_device_mesh(strategy.root_device.type, (trainer.world_size, 1), mesh_dim_names=names)
        strategy._device_mesh = mesh  # noqa: SLF001  Lightning has no setter


def require_all_devices(trainer: L.Trainer) -> None:
    """Refuse a SLURM job whose tasks leave some of the Trainer's devices unused."""
    wanted = trainer.num_devices * trainer.num_nodes
    environment = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(environment, SLURMEnvironment) and trainer.world_size != wanted:
        raise UserError(
            f"The Trainer has {wanted} devices, and SLURM has started {trainer.world_size} tasks. Start one task for "
            "each device, or with one task give the Trainer plugins=[LightningEnvironment()]."
        )
