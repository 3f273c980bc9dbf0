"""The hooks of a module's life cycle, as callbacks that it installs itself.

Not the module's own hooks, nor `configure_callbacks`: a subclass overrides those without calling ours, and Lightning
calls neither on a module that another one holds.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._core.errors import UserError
from lit_align._core.ranks import gather_ranks
from lit_align._lightning import memory, run
from lit_align._lightning.models import Models
from lit_align._lightning.monitor import StepMonitor
from lit_align._lightning.optimizer import Optimization
from lit_align._lightning.order import Slot, callbacks_of, set_callbacks
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.patches.saving import make_safe
from lit_align._lightning.patches.trainer_setup import give_each_rank_its_own_rows, require_all_devices
from lit_align._lightning.saved_state import SavedState
from lit_align._lightning.scoring import Scoring
from lit_align._lightning.served import ServedUnderDeepSpeed
from lit_align._lightning.signals import StopOnSignal
from lit_align._lightning.uploads import Uploads
from lit_align._objective.evaluation import summarize
from lit_align._objective.objective import Objective
from lit_align._objective.scores import BatchScores, joined

HELD = "lit_align_held"  # in a host's checkpoint: our part for each module that it holds, by name


@dataclass(eq=False)
class LifeCycle(L.Callback):
    """The hooks of one module, whether the Trainer runs it or a host holds it."""

    slot = Slot.LIFE_CYCLE

    module: Any
    models: Models
    objective: Objective
    optimization: Optimization
    saved_state: SavedState
    begin_run: Callable[[], None]
    start_scoring: Callable[[], Scoring]

    def install(self, trainer: L.Trainer) -> None:
        """Add the module's callbacks to the Trainer, in place of those of a module that it ran before."""
        module = self.module
        if vars(module)["_compiler_ctx"]:
            raise UserError("torch.compile cannot trace an AlignmentModule's whole step. Pass compile=True to it.")
        require_all_devices(trainer)
        if strategy := deepspeed.strategy_of(trainer):
            deepspeed.before_engine(strategy, self.optimization.factory, self.optimization.schedule)
        earlier = [callback for callback in callbacks_of(trainer) if isinstance(callback, LifeCycle)]
        if any(hooks.module is module for hooks in earlier):
            return
        self.begin_run()  # Lightning's call of `setup` has gone by
        self.added: list[L.Callback] = [self]
        if strategy:
            self.added.append(ServedUnderDeepSpeed(module))
        if trainer.lightning_module is module:
            self.added += [StepMonitor(self.objective, self.module.loss), StopOnSignal(), Uploads()]
            make_safe(trainer, self.saved_state, self.models.reference)
            give_each_rank_its_own_rows(trainer)
        gone = [hooks for hooks in earlier if hooks.module not in trainer.lightning_module.modules()]
        kept = [each for each in callbacks_of(trainer) if not any(each in hooks.added for hooks in gone)]
        set_callbacks(trainer, kept + self.added)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.begin_run()

    def _start(self, trainer: L.Trainer) -> None:
        memory.move_buffers(self.module, trainer.strategy.root_device)
        self.start_scoring()

    def on_test_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._start(trainer)
        self.objective.evaluations.begin()

    on_predict_start = on_test_start

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if pl_module is not self.module:
            return self._start(trainer)
        _require_equal_batches(trainer, trainer.num_training_batches, "training")
        resumed = self.saved_state.loaded if trainer.ckpt_path else None
        self.optimization.begin(trainer, self.module.hparams["learning_rate"], resumed)
        self._start(trainer)
        data = run.prepared_data(trainer)
        if data and trainer.strategy.root_device.type in memory.DEVICES and (rows := data.largest_pass()):
            memory.rehearse(trainer, self.start_scoring(), rows)

    def on_train_batch_start(self, trainer: L.Trainer, pl_module: L.LightningModule, *_: Any, **__: Any) -> None:
        if pl_module is self.module:
            deepspeed.end_step_with_epoch(trainer)

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        self.saved_state.note_extent(trainer.global_step, run.prepared_data(trainer))

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if pl_module is self.module and (trainer.state.fn == "fit" or self.models.placement.sharded):
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
            _require_equal_batches(trainer, sum(batches), "validation")
        self.on_test_start(trainer, pl_module)

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._log_sets(trainer, pl_module, "val", trainer.val_dataloaders)

    def on_test_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._log_sets(trainer, pl_module, "test", trainer.test_dataloaders)

    def _log_sets(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str, loaders: Any) -> None:
        """Log the metrics of each set, and of all together, once all ranks are through their batches."""
        modules = sum(isinstance(callback, LifeCycle) for callback in callbacks_of(trainer))
        if modules > 1 and self.module is not pl_module:  # a host holds several
            stage += f"/{self._name_in(pl_module)}"
        device = trainer.strategy.root_device
        sets = []
        for number, (name, loader) in enumerate(_by_name(loaders).items()):
            scores = self.objective.evaluations.finish(number, loader, self.module.loss, device, trainer.world_size)
            if scores is not None:
                sets.append(scores)
                if name is not None:
                    self._log(pl_module, f"{stage}/{name}", scores, on_bar=False)
        if sets:
            self._log(pl_module, stage, joined(sets), on_bar=True)

    def _log(self, pl_module: L.LightningModule, prefix: str, scores: BatchScores, *, on_bar: bool) -> None:
        for name, value in summarize(self.module.loss, scores).items():
            if not value.isfinite():
                rank_zero_warn(f"{prefix}/{name} is not finite, and is left out. `predict` shows the rows.")
                continue
            # Already equal on all ranks. Lightning warns unless it may sync, and a maximum changes nothing.
            bar = on_bar and name == "rewards/margins"
            pl_module.log(f"{prefix}/{name}", value, bar, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self.models.note_possible_changes()

    on_test_end = on_predict_end = on_validation_end

    def on_exception(self, trainer: L.Trainer, pl_module: L.LightningModule, exception: BaseException) -> None:
        memory.explain(exception, self.models, run.prepared_data(trainer))

    def _name_in(self, host: L.LightningModule) -> str | None:
        return next((name for name, module in host.named_modules() if module is self.module), None)

    def on_save_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        """Put a held module's state into its host's checkpoint. One that the Trainer runs does that itself."""
        if name := self._name_in(pl_module):
            state = self.saved_state.state_dict(self.module.loss, self.module.learning_rate, trainer.global_step)
            checkpoint.setdefault(HELD, {})[name] = state

    def on_load_checkpoint(self, trainer: L.Trainer, pl_module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if state := checkpoint.get(HELD, {}).get(self._name_in(pl_module)):
            self.saved_state.load_state_dict(state, self.module.loss, {})


def _require_equal_batches(trainer: L.Trainer, batches: float, what: str) -> None:
    counts = gather_ranks(batches, trainer.world_size)
    if any(count != batches for count in counts):
        raise UserError(
            f"The ranks have {', '.join(map(str, counts))} {what} batches, and would wait for each other forever. "
            "Give each equally many, as a DistributedSampler does."
        )


def _by_name(loaders: Any) -> dict[Any, Any]:
    """In the order of Lightning's `dataloader_idx`. Those of a list go by their number, and a lone one by None."""
    if isinstance(loaders, Mapping):
        return dict(loaders)
    if not isinstance(loaders, list | tuple):
        return {None: loaders}
    return {None: loaders[0]} if len(loaders) == 1 else dict(enumerate(loaders))
