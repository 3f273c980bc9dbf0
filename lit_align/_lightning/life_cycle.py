"""The hooks of a module's life cycle, as callbacks that it installs itself.

Not the module's own hooks, nor `configure_callbacks`: a subclass overrides those without calling ours, and Lightning
calls neither on a module that another one holds.
"""

from typing import Any, Protocol, cast

import lightning as L
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from lit_align._errors import UserError
from lit_align._lightning import deepspeed, memory, rehearsal, run
from lit_align._lightning.checkpoints import make_safe
from lit_align._lightning.evaluation_log import EvaluationLog
from lit_align._lightning.monitor import StepMonitor
from lit_align._lightning.optimizer import Optimization
from lit_align._lightning.saved_state import SavedState
from lit_align._lightning.signals import StopOnSignal
from lit_align._models.models import Models
from lit_align._objective.objective import Objective
from lit_align._util import gather_ranks
from lit_align.losses import Loss

HELD = "lit_align_held"  # in a host's checkpoint: our part for each module that it holds, by name


class Aligning(Protocol):
    """An AlignmentModule, as far as the hooks need to know it."""

    loss: Loss
    models: Models
    objective: Objective
    optimization: Optimization
    saved_state: SavedState

    @property
    def learning_rate(self) -> float: ...

    def start_run(self, *, inside_step: bool) -> None: ...


class _LifeCycle(L.Callback):
    """The hooks that any module needs, whether the Trainer runs it or a host does."""

    def __init__(self, module: Aligning) -> None:
        self.module = module

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """A new run: what the last one loaded or validated says nothing about it."""
        self.module.saved_state.restored = None
        self.module.objective.validated = []
        self.module.models.running = None

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        memory.explain(exception, self.module.models, run.prepared_data(trainer))

    def _start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        memory.move_buffers(cast(nn.Module, self.module), trainer.strategy.root_device)
        self.module.start_run(inside_step=False)

    on_train_start = on_validation_start = on_test_start = on_predict_start = _start


class _Held(_LifeCycle):
    """Puts a held module's state into its host's checkpoints."""

    def _name(self, host: L.LightningModule) -> str | None:
        return next((name for name, module in host.named_modules() if module is self.module), None)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if name := self._name(pl_module):
            state = self.module.saved_state.state_dict(self.module.loss, self.module.learning_rate, trainer.global_step)
            checkpoint.setdefault(HELD, {})[name] = state

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint.get(HELD, {}).get(self._name(pl_module)):
            self.module.saved_state.load_state_dict(state, self.module.loss, {})


class _Trained(_LifeCycle):
    """The checks before step 1, for the module that the Trainer runs."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        _require_equal_batches(trainer, trainer.num_training_batches, "training")
        if deepspeed.strategy_of(trainer) and trainer.num_training_batches % trainer.accumulate_grad_batches > 0:
            _refuse_short_step(trainer)
        self.module.optimization.follow(trainer, self.module.learning_rate, self.module.saved_state.take_rates())
        self._start(trainer, pl_module)
        data = run.prepared_data(trainer)
        if data and trainer.strategy.root_device.type in rehearsal.DEVICES and (rows := data.largest_pass()):
            rehearsal.rehearse(trainer, self.module.models, rows)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" or self.module.models.placement.sharded:
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
            _require_equal_batches(trainer, sum(batches), "validation")
        self._start(trainer, pl_module)


def _refuse_short_step(trainer: L.Trainer) -> None:
    """Refuse a run that reaches the end of an epoch whose last step is short."""
    whole_steps = trainer.num_training_batches // trainer.accumulate_grad_batches
    if getattr(trainer, "fast_dev_run", False) or 0 <= trainer.max_steps <= whole_steps:
        return
    raise UserError(
        f"An epoch has {trainer.num_training_batches} batches, so its last step is short. DeepSpeed would carry that "
        "step into the next epoch, and can lose its gradients. Set trainer.limit_train_batches to a multiple of "
        f"accumulate_grad_batches={trainer.accumulate_grad_batches}."
    )


def _require_equal_batches(trainer: L.Trainer, batches: float, what: str) -> None:
    counts = gather_ranks(batches, trainer.world_size)
    if any(count != batches for count in counts):
        raise UserError(
            f"The ranks have {', '.join(map(str, counts))} {what} batches, and would wait for each other forever. "
            "Give each equally many, as a DistributedSampler does."
        )


def install(trainer: L.Trainer, module: Aligning) -> None:
    """Add a module's hooks to the Trainer, in place of those of a module that it ran before."""
    if strategy := deepspeed.strategy_of(trainer):
        deepspeed.before_engine(strategy, module.optimization.factory, module.optimization.schedule)
    trained = trainer.lightning_module is module
    if any(isinstance(hooks, _LifeCycle) and hooks.module is module for hooks in trainer.callbacks):  # type: ignore[attr-defined]
        return
    present = list(trainer.lightning_module.modules())
    others = [
        callback
        for callback in trainer.callbacks  # type: ignore[attr-defined]
        if not isinstance(callback, StepMonitor | EvaluationLog | StopOnSignal)
        and not (isinstance(callback, _LifeCycle) and callback.module not in present)
    ]
    hooks = _Trained(module) if trained else _Held(module)
    hooks.setup(trainer, trainer.lightning_module, "")  # Lightning's call has gone by
    if not trained:
        trainer.callbacks = [hooks, *others]  # type: ignore[attr-defined]
        return
    # The log comes before the callbacks that read it, and a stop after those that save.
    logs = StepMonitor(module.objective, module.loss), EvaluationLog(module.objective, module.loss)
    trainer.callbacks = [hooks, *logs, *others, StopOnSignal()]  # type: ignore[attr-defined]
    make_safe(trainer, module.saved_state)
    _give_each_rank_its_own_rows(trainer)


def _give_each_rank_its_own_rows(trainer: L.Trainer) -> None:
    """By default ModelParallelStrategy feeds a machine's devices the same rows, for tensor parallelism."""
    strategy = trainer.strategy
    if isinstance(strategy, ModelParallelStrategy) and strategy.device_mesh["tensor_parallel"].size() > 1:
        names = ("data_parallel", "tensor_parallel")
        mesh = init_device_mesh(strategy.root_device.type, (trainer.world_size, 1), mesh_dim_names=names)
        strategy._device_mesh = mesh  # noqa: SLF001  Lightning has no setter
