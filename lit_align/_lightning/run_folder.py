"""Run folders: Lightning's `version_N`, what they hold, and which one to continue."""

import itertools
import json
import re
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._checkpoint import in_bucket
from lit_align._checkpoint.reading import DamagedCheckpoint, read_metadata
from lit_align._core import remote, storage
from lit_align._core.disk import job_lock
from lit_align._core.errors import UserError
from lit_align._export import output_folder
from lit_align._lightning import cluster
from lit_align._lightning.order import Slot

LOGS = "lightning_logs"
_OWNER = ".owner"
_folders: WeakKeyDictionary[L.Trainer, Path] = WeakKeyDictionary()
_continued: WeakKeyDictionary[L.Trainer, Path] = WeakKeyDictionary()


def run_folder(trainer: L.Trainer) -> Path:
    """Return the run's folder, as the first rank chooses it. All ranks must make the first call together."""
    if trainer not in _folders:
        _folders[trainer] = storage.located(on_first_rank(trainer, lambda: storage.name_of(_open(_choose(trainer)))))
    return _folders[trainer]


def on_first_rank(trainer: L.Trainer, work: Callable[[], Any]) -> Any:
    """Return what the first rank's work gives, on all ranks. A mistake that it meets is raised on all of them."""
    result = mistake = None
    try:
        result = work() if trainer.is_global_zero else None
    except UserError as error:
        mistake = error
    result, mistake = trainer.strategy.broadcast((result, mistake))
    if mistake:
        raise mistake
    return result


def _choose(trainer: L.Trainer) -> Path:
    if trainer in _continued:
        return _continued[trainer]
    if isinstance(trainer.logger, CSVLogger | TensorBoardLogger):
        return storage.located(trainer.logger.log_dir)
    return new_folder(storage.located(trainer.default_root_dir) / LOGS)


def _open(folder: Path) -> Path:
    """Take over a run folder in a bucket, and fetch all but its checkpoints."""
    if storage.is_remote(folder):
        with job_lock(folder / ".lock", _busy(folder)):
            storage.fetched(folder, lambda file: not file.is_relative_to(folder / "checkpoints"))
            storage.write_text(folder / _OWNER, uuid.uuid4().hex)
    return folder


def require_still_ours(trainer: L.Trainer) -> None:
    """Refuse to write to a run folder that a later job has taken over. A bucket has no lock to keep that job out."""
    owner = _folders[trainer] / _OWNER if trainer in _folders and trainer.is_global_zero else None
    if owner and storage.is_remote(owner) and owner.is_file() and remote.read_bytes(owner) != owner.read_bytes():
        raise UserError(f"Another job has resumed {owner.parent}, so this one stops.")


def _busy(folder: Path) -> str:
    return f"Another job is running in {folder}. Wait for it, or give this one its own trainer.default_root_dir."


def new_folder(root: Path) -> Path:
    return root / f"version_{claim_version(root)}"


def continue_in(trainer: L.Trainer, folder: Path) -> None:
    """Have the run use a folder that an earlier attempt began."""
    _continued[trainer] = folder


def abandoned_folder(root: Path) -> Path | None:
    """Return the newest run's folder, if a `fit` began there and left neither a checkpoint nor a model."""
    for _, folder in sorted(_versions(root).items(), reverse=True):
        names = _shown_names(folder)
        if not _shown_names(folder / "model"):
            names.discard("model")
        if "checkpoints" in names:
            return None if "model" in names or _checkpoints(folder) else folder
        if not names:
            return folder
    return None


def _shown_names(folder: Path) -> set[str]:
    return {name for name in storage.names_in(folder) if not name.startswith(".")}


def finished_report(folder: Path, step: int | None) -> dict[str, Any] | None:
    """Return the report of a run that ended at this step. It is written last, so such a run has nothing left to do."""
    with suppress(OSError, ValueError, KeyError):
        report = json.loads((folder / "report.json").read_bytes())
        if step in (None, report["settings"]["run"]["steps"]) and output_folder.is_whole(folder / "model"):
            return report
    return None


def remove_report(folder: Path) -> None:
    """Remove the report before its model is replaced, so that a kill never leaves it beside another model."""
    for name in ("report.json", "report.html"):
        if (folder / name).exists():
            storage.remove(folder / name)


def _versions(root: Path) -> dict[int, Path]:
    return {int(name[8:]): root / name for name in storage.names_in(root) if re.fullmatch(r"version_\d+", name)}


def _checkpoints(run: Path) -> list[Path]:
    folder = run / "checkpoints"
    return in_bucket.furthest(folder) if storage.is_remote(folder) else sorted(folder.glob("*.ckpt"))


def claim_version(root: Path) -> int:
    """Create the next `version_N` folder and return N. Creating is atomic, so two jobs never share one."""
    for version in itertools.count(max(_versions(root), default=-1) + 1):
        if storage.is_remote(root):
            if remote.write_bytes(root / f"version_{version}" / in_bucket.CLAIM, b"", only_new=True):
                break
            continue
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
    newest_first = (path for _, path in sorted(_versions(root).items(), reverse=True))
    run = next((path for path in newest_first if "checkpoints" in storage.names_in(path)), None)
    found: dict[Path, dict[str, Any]] = {}
    damaged: dict[Path, DamagedCheckpoint] = {}
    for path in _checkpoints(run) if run else ():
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

    def __init__(self, root: Path) -> None:
        self._root = root
        self._held = ExitStack()

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        cluster.require_shared(trainer, self._root)
        folder = run_folder(trainer)
        on_first_rank(trainer, lambda: self._held.enter_context(job_lock(folder / ".lock", _busy(folder))))

    def release(self) -> None:
        """Give up the claim. This is no hook, because the report is written in the last one."""
        self._held.close()


def drop_copy(trainer: L.Trainer) -> None:
    """Free this machine's disk of a finished run that lies in a bucket."""
    if trainer in _folders and trainer.is_global_zero:
        storage.drop_copy(_folders[trainer])
