"""Run folders: Lightning's `version_N`, what they hold, and which one to continue."""

import itertools
import json
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._checkpoint.reading import DamagedCheckpoint, read_metadata
from lit_align._core.errors import UserError
from lit_align._core.storage import job_lock
from lit_align._lightning.order import Slot

LOGS = "lightning_logs"
_folders: WeakKeyDictionary[L.Trainer, Path] = WeakKeyDictionary()
_continued: WeakKeyDictionary[L.Trainer, Path] = WeakKeyDictionary()


def run_folder(trainer: L.Trainer) -> Path:
    """Return the run's folder, as the first rank chooses it. All ranks must make the first call together."""
    if trainer not in _folders:
        _folders[trainer] = Path(trainer.strategy.broadcast(_choose(trainer) if trainer.is_global_zero else ""))
    return _folders[trainer]


def _choose(trainer: L.Trainer) -> str:
    if trainer in _continued:
        return str(_continued[trainer])
    if isinstance(trainer.logger, CSVLogger | TensorBoardLogger):
        return trainer.logger.log_dir
    return str(new_folder(Path(trainer.default_root_dir) / LOGS))


def new_folder(root: Path) -> Path:
    return root / f"version_{claim_version(root)}"


def continue_in(trainer: L.Trainer, folder: Path) -> None:
    """Have the run use a folder that an earlier attempt began."""
    _continued[trainer] = folder


def abandoned_folder(root: Path) -> Path | None:
    """Return the newest run's folder, if a `fit` began there and left neither a checkpoint nor a model."""
    for _, folder in sorted(_versions(root).items(), reverse=True):
        if (folder / "checkpoints").is_dir():
            has_result = (folder / "model").exists() or any((folder / "checkpoints").glob("*.ckpt"))
            return None if has_result else folder
        if not any(folder.glob("[!.]*")):
            return folder
    return None


def finished_report(folder: Path, step: int | None) -> dict[str, Any] | None:
    """Return the report of a run that ended at this step. It is written last, so such a run has nothing left to do."""
    with suppress(OSError, ValueError, KeyError):
        report = json.loads((folder / "report.json").read_bytes())
        if step in (None, report["settings"]["run"]["steps"]) and (folder / "model").is_dir():
            return report
    return None


def remove_report(folder: Path) -> None:
    """Remove the report before its model is replaced, so that a kill never leaves it beside another model."""
    for name in ("report.json", "report.html"):
        (folder / name).unlink(missing_ok=True)


def _versions(root: Path) -> dict[int, Path]:
    return {int(path.name[8:]): path for path in root.glob("version_*") if path.name[8:].isdigit()}


def claim_version(root: Path) -> int:
    """Create the next `version_N` folder and return N. `mkdir` is atomic, so two jobs never share one."""
    for version in itertools.count(max(_versions(root), default=-1) + 1):
        try:
            (root / f"version_{version}").mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot make a run folder under {root}: {error.strerror}.") from error
        break
    return version


def newest_checkpoints(
    root: Path, weights_only: bool | None = None, *, resuming: bool = False
) -> dict[Path, dict[str, Any]]:
    """Return the step and the callbacks' states in each checkpoint of the newest run that began to train.

    A damaged checkpoint is refused unless a later one is whole. A run that is `resuming` takes an earlier one too,
    because it repeats the lost steps.
    """
    runs = [path for _, path in sorted(_versions(root).items()) if (path / "checkpoints").is_dir()]
    found: dict[Path, dict[str, Any]] = {}
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in sorted((runs[-1] / "checkpoints").glob("*.ckpt")) if runs else ():
        try:
            checkpoint = read_metadata(path, weights_only)
        except DamagedCheckpoint as error:
            damaged[path] = error
            continue
        if "lr_schedulers" in checkpoint:  # not weights alone
            found[path] = {key: value for key, value in checkpoint.items() if key in ("global_step", "callbacks")}
    for path, damage in damaged.items():
        if not found:
            raise damage
        whole = _furthest(found)
        step = re.search(r"step=(\d+)", path.name)
        if step and int(step[1]) <= found[whole]["global_step"]:
            continue
        if not resuming:
            raise UserError(f"{damage}\nThe last one that is whole may be older. To use it, give --ckpt_path {whole}")
        rank_zero_warn(f"{damage}\nThe run resumes from {whole.name}, and repeats any steps after it.")
    return found


def last_checkpoint(root: Path, weights_only: bool | None = None, *, resuming: bool = False) -> Path | None:
    """Return the furthest checkpoint of the newest run."""
    found = newest_checkpoints(root, weights_only, resuming=resuming)
    return _furthest(found) if found else None


def _furthest(found: dict[Path, dict[str, Any]]) -> Path:
    """Return the checkpoint of the highest step. Of one step's checkpoints, ours is saved last."""
    return max(found, key=lambda path: (found[path]["global_step"], path.name.startswith("latest-")))


class RunLock(L.Callback):
    """The claim of one job on its run folder, so that a second job cannot resume it at the same time."""

    slot = Slot.RUN_FOLDER

    def __init__(self) -> None:
        self._held = ExitStack()

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        folder = run_folder(trainer)
        if problem := trainer.strategy.broadcast(self._acquire(folder) if trainer.is_global_zero else None):
            raise UserError(problem)

    def _acquire(self, folder: Path) -> str | None:
        busy = f"Another job is running in {folder}. Wait for it, or give this one its own trainer.default_root_dir."
        try:
            self._held.enter_context(job_lock(folder / ".lock", busy))
        except UserError as error:
            return str(error)
        return None

    def release(self) -> None:
        """Give up the claim. This is no hook, because the report is written in the last one."""
        self._held.close()
