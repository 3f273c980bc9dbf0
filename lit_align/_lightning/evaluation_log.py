"""Logs the metrics of each validation or test set, and of all together."""

from collections.abc import Mapping
from typing import Any

import lightning as L
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._lightning.order import Slot, callbacks_of
from lit_align._objective.evaluation import summarize
from lit_align._objective.objective import Objective
from lit_align._objective.scores import BatchScores, joined
from lit_align.losses import Loss


class EvaluationLog(L.Callback):
    """Ends the evaluations that the module's steps have filled, once all ranks are through their batches."""

    slot = Slot.LOG

    def __init__(self, module: Any, objective: Objective) -> None:
        self.module, self._objective = module, objective
        self._loss: Loss = module.loss

    def on_validation_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._objective.evaluations.begin()

    on_test_start = on_predict_start = on_validation_start

    def on_validation_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._finish(trainer, pl_module, "val", trainer.val_dataloaders)

    def on_test_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._finish(trainer, pl_module, "test", trainer.test_dataloaders)

    def _finish(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str, loaders: Any) -> None:
        logs = [callback for callback in callbacks_of(trainer) if isinstance(callback, EvaluationLog)]
        if len(logs) > 1 and self.module is not pl_module:  # a host holds several modules
            stage += "/" + next(name for name, held in pl_module.named_modules() if held is self.module)
        device = trainer.strategy.root_device
        sets = []
        for number, (name, loader) in enumerate(_by_name(loaders).items()):
            scores = self._objective.evaluations.finish(number, loader, self._loss, device, trainer.world_size)
            if scores is not None:
                sets.append(scores)
                if name is not None:
                    self._log(pl_module, f"{stage}/{name}", scores, on_bar=False)
        if sets:
            self._log(pl_module, stage, joined(sets), on_bar=True)

    def _log(self, pl_module: L.LightningModule, prefix: str, scores: BatchScores, *, on_bar: bool) -> None:
        for name, value in summarize(self._loss, scores).items():
            if not value.isfinite():
                rank_zero_warn(f"{prefix}/{name} is not finite, and is left out. `predict` shows the rows.")
                continue
            # Already equal on all ranks. Lightning warns unless it may sync, and a maximum changes nothing.
            bar = on_bar and name == "rewards/margins"
            pl_module.log(f"{prefix}/{name}", value, bar, sync_dist=True, reduce_fx="max", add_dataloader_idx=False)


def _by_name(loaders: Any) -> dict[Any, Any]:
    """In the order of Lightning's `dataloader_idx`. Those of a list go by their number, and a lone one by None."""
    if isinstance(loaders, Mapping):
        return dict(loaders)
    if not isinstance(loaders, list | tuple):
        return {None: loaders}
    return {None: loaders[0]} if len(loaders) == 1 else dict(enumerate(loaders))
