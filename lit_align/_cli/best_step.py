"""Checks the names that a user's callbacks monitor, and points to a better checkpoint than `model/`."""

import shlex

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_align._checkpoint.reading import read_metadata
from lit_align._core.errors import UserError, visible
from lit_align._lightning.patches.fit_loop import stopped_early
from lit_align._lightning.run_folder import find_checkpoint, run_folder
from lit_align.callbacks._common import alignment_module
from lit_align.callbacks.keep_best import nearest_metric


def check_monitors(callbacks: list[L.Callback]) -> None:
    """Refuse a name such as val_loss now, and not after an epoch. A user's own callback may log any name."""
    if any(not type(callback).__module__.startswith(("lightning.", "lit_align.")) for callback in callbacks):
        return
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None) if getattr(callback, "strict", True) else None
        if monitor and "/" not in monitor and not monitor.startswith(("step", "epoch", "lr-")):
            hint = nearest_metric(monitor, ["val/loss", "val/rewards/auroc", "val/rewards/margins", "train/loss"])
            raise UserError(
                f"{type(callback).__name__} monitors {monitor}, which is never logged.{hint}\n"
                'See "Logged values" in docs/training.md.'
            )


class PointToBest(L.Callback):
    """A callback that says so when `model/`, the last step's weights, is not the best that the run has seen."""

    def __init__(self, weights_only: bool | None) -> None:
        self._weights_only = weights_only

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        rankers = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor]
        if rankers:
            self._compare(trainer, rankers[0], trained=alignment_module(pl_module).run_state().trained)
        elif stopped_early(trainer):
            print(
                "\nEarlyStopping ended the run, and model/ holds its last weights, which are past the best. "
                "Train with --keep_best val/loss to get the best ones."
            )

    def _compare(self, trainer: L.Trainer, ranker: ModelCheckpoint, *, trained: bool) -> None:
        path, best = find_checkpoint(ranker.best_model_path), ranker.best_model_score
        if best is None or path is None:
            return
        last = trainer.callback_metrics.get(str(ranker.monitor)) if trained else None
        if last is not None and (last.item() <= best.item() if ranker.mode == "min" else last.item() >= best.item()):
            return
        if (step := read_metadata(path, self._weights_only)["global_step"]) != trainer.global_step:
            against, output = "" if last is None else f" against {last:.4g}", run_folder(trainer) / f"model_step_{step}"
            print(
                f"\nThe checkpoint of step {step} has a better {ranker.monitor} than the last weights in model/: "
                f"{best:.4g}{against}. To export it:\n"
                f"  lit-align export --ckpt_path {shlex.quote(visible(path))} --output {shlex.quote(visible(output))}"
            )
