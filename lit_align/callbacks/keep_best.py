"""Keep the best step of a run, and make it the run's result."""

import re
from pathlib import Path
from typing import Any

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError, did_you_mean
from lit_align._core.identity import hash_of
from lit_align._data.prepare import validation_splits
from lit_align._data.tokens.split import Split
from lit_align._export.export import BestStep
from lit_align._lightning.patches.saving import remove_checkpoints
from lit_align._lightning.run_folder import find_checkpoint, run_folder
from lit_align._models.load import is_name
from lit_align._models.placement import Placement
from lit_align.callbacks._common import alignment_module, our_data, splits_of
from lit_align.losses._description import describe_loss


class KeepBest(ModelCheckpoint):
    """A callback that keeps the checkpoint with the best validation. `Export`, `Report` and `save_pretrained` take it.

    Args:
        monitor: A logged name, such as `val/loss` or `val/rewards/auroc`. A loss is best when lowest, and any other
            value when highest.
    """

    def __init__(self, monitor: str) -> None:
        super().__init__(
            filename="best-{step}",
            monitor=monitor,
            mode="min" if monitor.endswith("/loss") else "max",
            save_on_train_epoch_end=False,
            enable_version_counter=False,
        )

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._trainer = trainer
        self._module = alignment_module(pl_module)
        self._saved_here = False
        if Placement.of(trainer).sharded and not is_name(self._module.run_state().settings.policy):
            raise UserError("KeepBest rebuilds a sharded policy from its files. Give the policy by name or folder.")
        if stage == "fit" and our_data(trainer):
            require_rankable(str(self.monitor), splits_of(trainer), self._module.batch_spec)
        self.dirpath = str((run_folder(trainer) / "checkpoints").absolute())
        super().setup(trainer, pl_module, stage)

    @property
    def step(self) -> int | None:
        """The best step so far."""
        return int(Path(self.best_model_path).stem.rpartition("=")[2]) if self.best_model_path else None

    @property
    def weights_only(self) -> bool | None:
        """How to read the best checkpoint. One that this process wrote may hold any object of the user's callbacks."""
        return False if self._saved_here else None

    def best_step(self) -> BestStep:
        """Return what exports the best step."""
        module = self._module
        return BestStep(Path(self.best_model_path), self.weights_only, module.run_state().settings, module.policy)

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if pl_module is self._module and exported_step(trainer) != trainer.global_step:
            self._module.note_best_step(self.best_step())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"rests_on": self._rests_on()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on with the stored ranking, also in a folder that has moved, unless new values cannot compete with it."""
        if state_dict.get("rests_on", self._rests_on()) != self._rests_on():
            return
        found = find_checkpoint(state_dict["best_model_path"], beside=self._trainer.ckpt_path)
        if path := self._trainer.strategy.broadcast(found and str(found.absolute())):
            self.best_model_path = self.kth_best_model_path = path
            self.best_model_score = self.kth_value = state_dict["best_model_score"]
            self.best_k_models = {path: self.kth_value}
            self._remove_others()

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if self.step == trainer.global_step:
            self._saved_here = True
            self._remove_others()

    def _rests_on(self) -> str:
        """Return a hash of what decides the monitored value, beside the weights."""
        sets = {name: split.fingerprint for name, split in validation_splits(splits_of(self._trainer)).items()}
        return hash_of([describe_loss(self._module.loss), sets])

    def _remove_others(self) -> None:
        """Remove the best of an earlier ranking, or one that a kill has left behind."""
        files = Path(str(self.dirpath)).glob("*")
        names = {file.name: file for file in files if re.fullmatch(r"best-step=\d+\.ckpt", file.name)}
        names.pop(Path(self.best_model_path).name, None)
        remove_checkpoints(self._trainer, names.values())


def kept_best(trainer: L.Trainer) -> KeepBest | None:
    """Return the Trainer's `KeepBest`, once that has a checkpoint."""
    return next((c for c in trainer.checkpoint_callbacks if isinstance(c, KeepBest) and c.best_model_path), None)


def exported_step(trainer: L.Trainer) -> int:
    """Return the step whose weights are the run's `model/`."""
    best = kept_best(trainer)
    return (best and best.step) or trainer.global_step


def require_rankable(monitor: str, splits: dict[str, Split], spec: BatchSpec) -> None:
    """Refuse, before the work, a metric that this run will not log."""
    validation = validation_splits(splits)
    if not validation:
        raise UserError("keep_best needs validation data. Give data.val, or a data.val_fraction above 0.")
    sets = {"val": list(validation.values())} | {name: [split] for name, split in validation.items()}
    names = [f"{prefix}/{name}" for prefix, members in sets.items() for name in _rankable(members, spec)]
    if monitor not in names:
        raise UserError(f"keep_best cannot be {monitor}.{did_you_mean(monitor, names)}\nIt takes {', '.join(names)}.")


def _rankable(sets: list[Split], spec: BatchSpec) -> list[str]:
    """Return the metrics that these validation sets give, and that have a better direction."""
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
