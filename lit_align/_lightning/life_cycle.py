"""The hooks of a module's life cycle, as callbacks that it installs itself.

Not the module's own hooks, nor `configure_callbacks`: a subclass overrides those without calling ours, and Lightning
calls neither on a module that another one holds.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lightning as L

from lit_align._core.errors import UserError
from lit_align._core.ranks import gather_ranks
from lit_align._lightning import cluster, memory, rehearsal, run
from lit_align._lightning.evaluation_log import EvaluationLog
from lit_align._lightning.models import Models
from lit_align._lightning.monitor import StepMonitor
from lit_align._lightning.optimizer import Optimization
from lit_align._lightning.order import Slot, callbacks_of, set_callbacks
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.patches.mesh import give_each_rank_its_own_rows
from lit_align._lightning.patches.saving import make_safe
from lit_align._lightning.saved_state import SavedState
from lit_align._lightning.scoring import Scoring
from lit_align._lightning.served import ServedUnderDeepSpeed
from lit_align._lightning.signals import StopOnSignal
from lit_align._lightning.uploads import Uploads
from lit_align._objective.objective import Objective

HELD = "lit_align_held"  # in a host's checkpoint: our part for each module that it holds, by name


@dataclass(frozen=True)
class Parts:
    """What an AlignmentModule hands to its hooks."""

    module: Any
    models: Models
    objective: Objective
    optimization: Optimization
    saved_state: SavedState
    begin_run: Callable[[], None]
    start_scoring: Callable[[], Scoring]


class _LifeCycle(L.Callback):
    """The hooks that any module needs, whether the Trainer runs it or a host does."""

    slot = Slot.LIFE_CYCLE

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.module = parts.module

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.parts.begin_run()

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        memory.explain(exception, self.parts.models, run.prepared_data(trainer))

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        data = run.prepared_data(trainer)
        rows = {name: len(split) for name, split in data.splits.items()} if data else {}
        self.parts.saved_state.note_extent(trainer.global_step, rows)

    def _start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        memory.move_buffers(self.module, trainer.strategy.root_device)
        self.parts.start_scoring()

    on_train_start = on_validation_start = on_test_start = on_predict_start = _start

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.parts.models.forget_served()

    on_test_end = on_predict_end = on_validation_end


class _Held(_LifeCycle):
    """Puts a held module's state into its host's checkpoints."""

    def _name(self, host: L.LightningModule) -> str | None:
        return next((name for name, module in host.named_modules() if module is self.module), None)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if name := self._name(pl_module):
            state = self.parts.saved_state.state_dict(self.module.loss, self.module.learning_rate, trainer.global_step)
            checkpoint.setdefault(HELD, {})[name] = state

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint.get(HELD, {}).get(self._name(pl_module)):
            self.parts.saved_state.load_state_dict(state, self.module.loss, {})


class _Trained(_LifeCycle):
    """The checks before step 1, for the module that the Trainer runs."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        _require_equal_batches(trainer, trainer.num_training_batches, "training")
        self.parts.optimization.apply_rate(trainer, self.module.learning_rate, self.parts.saved_state.take_rates())
        self._start(trainer, pl_module)
        data = run.prepared_data(trainer)
        if data and trainer.strategy.root_device.type in rehearsal.DEVICES and (rows := data.largest_pass()):
            rehearsal.rehearse(trainer, self.parts.start_scoring(), rows)

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        deepspeed.end_step_with_epoch(trainer)

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" or self.parts.models.placement.sharded:
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
            _require_equal_batches(trainer, sum(batches), "validation")
        self._start(trainer, pl_module)


def _require_equal_batches(trainer: L.Trainer, batches: float, what: str) -> None:
    counts = gather_ranks(batches, trainer.world_size)
    if any(count != batches for count in counts):
        raise UserError(
            f"The ranks have {', '.join(map(str, counts))} {what} batches, and would wait for each other forever. "
            "Give each equally many, as a DistributedSampler does."
        )


def install(trainer: L.Trainer, parts: Parts) -> None:
    """Add a module's hooks to the Trainer, in place of those of a module that it ran before."""
    module = parts.module
    if vars(module)["_compiler_ctx"]:
        raise UserError("torch.compile cannot trace an AlignmentModule's whole step. Pass compile=True to the module.")
    cluster.require_all_devices(trainer)
    if strategy := deepspeed.strategy_of(trainer):
        deepspeed.before_engine(strategy, parts.optimization.factory, parts.optimization.schedule)
    if any(isinstance(hooks, _LifeCycle) and hooks.module is module for hooks in callbacks_of(trainer)):
        return
    present = list(trainer.lightning_module.modules())
    others = [
        callback
        for callback in callbacks_of(trainer)
        if not isinstance(callback, StepMonitor | StopOnSignal | Uploads | ServedUnderDeepSpeed)
        and not (isinstance(callback, _LifeCycle | EvaluationLog) and callback.module not in present)
    ]
    if strategy:
        others.append(ServedUnderDeepSpeed(module))
    parts.begin_run()  # Lightning's call of `setup` has gone by
    if trainer.lightning_module is not module:
        set_callbacks(trainer, [*others, _Held(parts), EvaluationLog(module, parts.objective)])
        return
    logs = [StepMonitor(parts.objective, parts.module.loss), EvaluationLog(module, parts.objective)]
    set_callbacks(trainer, [*others, _Trained(parts), *logs, StopOnSignal(), Uploads()])
    make_safe(trainer, parts.saved_state)
    give_each_rank_its_own_rows(trainer)
