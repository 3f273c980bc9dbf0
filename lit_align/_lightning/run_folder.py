"""Run folders: Lightning's `version_N`, what they hold, and which one to continue."""

import itertools
import re
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import lightning as L
from filelock import FileLock, Timeout
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._errors import UserError
from lit_align._models.checkpoint import DamagedCheckpoint, read_metadata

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
    return root / f"version_{claim_version(root)}"


def continue_in(trainer: L.Trainer, folder: Path) -> None:
    _folders[trainer] = folder


def _versions(root: Path) -> dict[int, Path]:
    return {int(path.name[8:]): path for path in root.glob("version_*") if path.name[8:].isdigit()}


def claim_version(root: Path) -> int:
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

    def __init__(self) -> None:
        self._lock: FileLock | None = None

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        folder = run_folder(trainer)
        if problem := trainer.strategy.broadcast(self._acquire(folder) if trainer.is_global_zero else None):
            raise UserError(problem)

    def _acquire(self, folder: Path) -> str | None:
        try:
            self._lock = FileLock(folder / ".lock", blocking=False)
            self._lock.acquire()
        except Timeout:
            return (
                f"Another job is running in {folder}. Wait for it, or give this one its own trainer.default_root_dir."
            )
        except NotImplementedError:  # a file system without locks
            return None
        except OSError as error:
            return f"Cannot write to the run folder {folder}: {error.strerror}."
        return None

    def release(self) -> None:
        """Not a hook: the report is written in the last one."""
        if self._lock is not None:
            self._lock.release()
