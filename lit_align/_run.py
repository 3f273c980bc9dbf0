"""Run folders: Lightning's `version_N`, what they hold, and which one to continue."""

import csv
import itertools
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.loggers.csv_logs import ExperimentWriter
from lightning.pytorch.utilities import rank_zero_only, rank_zero_warn

from lit_align._errors import UserError
from lit_align._models.checkpoint import read_metadata
from lit_align._util import is_first_rank

LOGS = "lightning_logs"
_folders: WeakKeyDictionary[L.Trainer, Path] = WeakKeyDictionary()


def run_folder(trainer: L.Trainer) -> Path:
    """All ranks must make the first call together."""
    if trainer not in _folders:
        if isinstance(trainer.logger, CSVLogger | TensorBoardLogger):
            folder = trainer.log_dir
        else:
            root = Path(trainer.default_root_dir) / LOGS
            folder = trainer.strategy.broadcast(str(new_folder(root)) if trainer.is_global_zero else "")
        _folders[trainer] = Path(str(folder))
    return _folders[trainer]


def new_folder(root: Path) -> Path:
    return root / f"version_{_claim(root)}"


def continue_in(trainer: L.Trainer, folder: Path) -> None:
    _folders[trainer] = folder


def _versions(root: Path) -> dict[int, Path]:
    return {int(path.name[8:]): path for path in root.glob("version_*") if path.name[8:].isdigit()}


def _claim(root: Path) -> int:
    """By making the folder, so that two jobs which start together get different ones."""
    for version in itertools.count(max(_versions(root), default=-1) + 1):
        try:
            (root / f"version_{version}").mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot make a run folder under {root}: {error.strerror}.") from error
        break
    return version


def last_checkpoint(root: Path) -> Path | None:
    """The furthest checkpoint of the newest run that began to train. An older run is someone else's business."""
    runs = [path for _, path in sorted(_versions(root).items()) if (path / "checkpoints").is_dir()]
    steps, damage = {}, None
    for path in sorted((runs[-1] / "checkpoints").glob("*.ckpt")) if runs else ():
        try:
            checkpoint = read_metadata(path)
        except UserError as error:
            damage = error
            continue
        if "lr_schedulers" in checkpoint:  # not weights alone
            steps[path] = checkpoint["global_step"]
    if damage and not steps:
        raise damage
    if damage:
        rank_zero_warn(f"{damage} Using another one.")
    return max(steps, key=steps.__getitem__, default=None)


class _Writer(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Our parent deletes metrics.csv here."""


class RunLogger(CSVLogger):
    """A CSV logger whose file keeps the steps before a checkpoint, and loses those that will be done again."""

    earlier: tuple[Path, int] | None = None  # a metrics file, and the checkpoint's step

    def _get_next_version(self) -> int:
        return _claim(Path(self.root_dir)) if is_first_rank() else 0

    @property
    def experiment(self) -> Any:
        if self._experiment is None and is_first_rank():
            self._experiment = _Writer(self.log_dir)
        return super().experiment

    @rank_zero_only
    def log_metrics(self, metrics: Any, step: int | None = None) -> None:
        # Not before the first new row: a resume that is refused must leave the file as it was.
        if self.earlier is not None and self.earlier[0].is_file():
            self._carry_over(*self.earlier)
        self.earlier = None
        super().log_metrics(metrics, step)

    def _carry_over(self, source: Path, step: int) -> None:
        with source.open(newline="") as file:
            reader = csv.DictReader(file)
            # A row that a kill cut short has no value for its last columns.
            rows = [row for row in reader if None not in row.values() and row["step"] and int(row["step"]) < step]
            keys = list(reader.fieldnames or ["step"])
        partial = Path(self.log_dir) / ".metrics.csv.partial"
        with partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, keys)
            writer.writeheader()
            writer.writerows(rows)
        partial.replace(self.experiment.metrics_file_path)
        self.experiment.metrics_keys = keys
