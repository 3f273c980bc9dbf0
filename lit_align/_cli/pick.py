"""The end of a `fit` that ranked its checkpoints: export the best one, or say that there is a better one."""

import shlex
from pathlib import Path

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_align._batch import BatchSpec
from lit_align._cli.outputs import export_checkpoint
from lit_align._data.prepare import validation_splits
from lit_align._data.tokens.split import Split
from lit_align._errors import UserError, did_you_mean
from lit_align._lightning.best import KeepBest, exported_step, kept_best
from lit_align._lightning.loop import stopped_early
from lit_align._lightning.run_folder import run_folder
from lit_align._models.checkpoint import read_metadata
from lit_align._objective.evaluation import Evaluated
from lit_align.callbacks import Export
from lit_align.callbacks._common import alignment_module


def keep_best(monitor: str, splits: dict[str, Split], spec: BatchSpec) -> KeepBest:
    """Refuse, before the work, a metric that this run will not log."""
    sets = {name: [split] for name, split in validation_splits(splits).items()}
    if not sets:
        raise UserError("keep_best needs validation data. Give data.val, or a data.val_fraction above 0.")
    sets = {"val": list(validation_splits(splits).values())} | sets
    names = [f"{prefix}/{name}" for prefix, members in sets.items() for name in _rankable(members, spec)]
    if monitor not in names:
        raise UserError(
            f"keep_best cannot be {monitor}.{_nearest_metric(monitor, names)}\nIt takes {', '.join(names)}."
        )
    return KeepBest(monitor, "min" if monitor.endswith("/loss") else "max")


def _rankable(sets: list[Split], spec: BatchSpec) -> list[str]:
    """The metrics that these validation sets give, and that have a better direction."""
    desirable = spec.paired or any(split.desirable.any() for split in sets)
    both = spec.paired or (desirable and not all(split.desirable.all() for split in sets))
    logged = {
        "loss": True,
        "rewards/auroc": both,
        "rewards/margins": both,
        "rewards/accuracies": spec.paired,
        "logps/chosen": desirable,
    }
    return [name for name in logged if logged[name]]


def check_monitors(callbacks: list[L.Callback]) -> None:
    """Refuse a name such as val_loss now, and not after an epoch. A user's own callback may log any name."""
    if any(not type(callback).__module__.startswith(("lightning.", "lit_align.")) for callback in callbacks):
        return
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None) if getattr(callback, "strict", True) else None
        if monitor and "/" not in monitor and not monitor.startswith(("step", "epoch", "lr-")):
            hint = _nearest_metric(monitor, ["val/loss", "val/rewards/auroc", "val/rewards/margins", "train/loss"])
            raise UserError(
                f"{type(callback).__name__} monitors {monitor}, which is never logged.{hint}\n"
                'See "Logged values" in docs/training.md.'
            )


def _nearest_metric(given: str, names: list[str]) -> str:
    return did_you_mean("val/loss" if given == "true" else given.replace("eval_", "val/"), names)


class ExportBest(Export):
    """The export of the best checkpoint. It is read as `export` reads it, so that every strategy is alike."""

    def __init__(self, weights_only: bool | None) -> None:
        super().__init__()
        self._weights_only = weights_only
        self._validated: dict[int, list[Evaluated]] = {}  # by step: the best one's and the latest, for the report

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        best = exported_step(trainer)  # so far: checkpoint callbacks come after this one
        self._validated = {step: sets for step, sets in self._validated.items() if step == best}
        self._validated[trainer.global_step] = alignment_module(pl_module).objective.validated

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if exported_step(trainer) == trainer.global_step:
            super().on_train_end(trainer, pl_module)

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        best, module = kept_best(trainer), alignment_module(pl_module)
        if best is None or not trainer.is_global_zero:
            return
        print(
            f"\nThe best {best.monitor}, {best.best_model_score:.4g}, is at step {best.step} of {trainer.global_step}."
        )
        if best.step != trainer.global_step:
            module.objective.validated = self._validated.get(exported_step(trainer), [])
            checkpoint, folder = Path(best.best_model_path), str(run_folder(trainer) / "model")
            export_checkpoint(module, checkpoint, folder, merge=False, weights_only=self._weights_only, replace=True)


class PointToBest(L.Callback):
    """A callback that says so when `model/`, the last step's weights, is not the best that the run has seen."""

    def __init__(self, weights_only: bool | None) -> None:
        self._weights_only = weights_only

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        rankers = [c for c in trainer.checkpoint_callbacks if isinstance(c, ModelCheckpoint) and c.monitor]
        if rankers:
            self._compare(trainer, rankers[0], trained=alignment_module(pl_module).objective.trained)
        elif stopped_early(trainer):
            print(
                "\nEarlyStopping ended the run, and model/ holds its last weights, which are past the best. "
                "Train with --keep_best val/loss to get the best ones."
            )

    def _compare(self, trainer: L.Trainer, ranker: ModelCheckpoint, *, trained: bool) -> None:
        path, best = Path(ranker.best_model_path), ranker.best_model_score
        if best is None or not path.exists():
            return
        last = trainer.callback_metrics.get(str(ranker.monitor)) if trained else None
        if last is not None and (last.item() <= best.item() if ranker.mode == "min" else last.item() >= best.item()):
            return
        if (step := read_metadata(path, self._weights_only)["global_step"]) != trainer.global_step:
            against, output = "" if last is None else f" against {last:.4g}", run_folder(trainer) / f"model_step_{step}"
            print(
                f"\nThe checkpoint of step {step} has a better {ranker.monitor} than the last weights in model/: "
                f"{best:.4g}{against}. To export it:\n"
                f"  lit-align export --ckpt_path {shlex.quote(str(path))} --output {shlex.quote(str(output))}"
            )
