"""Run folders: Lightning's `version_N`, what they hold, and which one to continue."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._checkpoint import in_bucket
from lit_align._checkpoint.reading import DamagedCheckpoint, read_metadata
from lit_align._core import disk, remote
from lit_align._core.errors import StoreError, UserError
from lit_align._core.output import Publisher
from lit_align._core.ranks import gather_ranks, on_all_ranks
from lit_align._export import output_folder
from lit_align._lightning.order import Slot, callbacks_of, set_callbacks

LOGS = "lightning_logs"
_folders: WeakKeyDictionary[L.Trainer, Path] = WeakKeyDictionary()

SHARED_WITHIN = 10  # seconds, for a network disk to show a new file


def run_folder(trainer: L.Trainer, begun: Path | None = None) -> Path:
    """Return the run's folder: the `begun` one, or the first rank's choice. All ranks make the first call together."""
    if trainer not in _folders:
        _folders[trainer] = remote.located(on_first_rank(trainer, lambda: _open(trainer, begun)))
    return _folders[trainer]


def ran_here(trainer: L.Trainer) -> bool:
    """Return whether this process opened the run's folder, and did not leave the run to one that it spawned."""
    return trainer in _folders


def on_first_rank(trainer: L.Trainer, work: Callable[[], Any]) -> Any:
    """Return what the first rank's work gives, on all ranks. A mistake that it meets is raised on all of them."""
    result = mistake = None
    try:
        result = work() if trainer.is_global_zero else None
    except UserError as error:
        mistake = error
    result, mistake = gather_ranks((result, mistake), trainer.world_size)[0]
    if mistake:
        raise mistake
    return result


def _open(trainer: L.Trainer, begun: Path | None) -> str:
    """Choose the run's folder, and return its name."""
    if begun:
        folder = begun
    elif isinstance(trainer.logger, CSVLogger | TensorBoardLogger):
        folder = remote.located(trainer.logger.log_dir)
    else:
        folder = remote.located(new_folder(logs_under(trainer.default_root_dir)))
    if remote.is_copy(folder):
        set_callbacks(trainer, [*callbacks_of(trainer), _RunInBucket(folder)])
    return remote.name_of(folder)


def _lock(folder: Path) -> AbstractContextManager:
    busy = f"Another job is running in {folder}. Wait for it, or give this one its own trainer.default_root_dir."
    return disk.job_lock(folder / ".lock", busy)


class _RunInBucket(L.Callback):
    """The first rank's link between a run folder in a bucket and its copy, in which the run works.

    It takes the folder over, and fetches all but the checkpoints. An empty folder stands for each of those.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._job, self._begun = folder, uuid.uuid4().hex.encode(), False
        checkpoints = folder / "checkpoints"
        with _lock(folder):
            remote.upload(self._job, folder / in_bucket.OWNER)
            remote.fetched(folder, lambda file: not file.is_relative_to(checkpoints))
            stored = {checkpoints / name for name in remote.names_in(checkpoints) if name.endswith(".ckpt")}
            for path in set(checkpoints.glob("*.ckpt")) ^ stored:
                if path in stored:
                    path.mkdir(parents=True)
                else:
                    disk.remove(path)
        self.publisher = Publisher(folder, self.require_still_ours)

    def require_still_ours(self) -> None:
        """Refuse to write to a folder that a later job has taken over. A bucket has no lock to keep that job out."""
        if remote.read_bytes(self.folder / in_bucket.OWNER) != self._job:
            raise StoreError(f"Another job has resumed {self.folder}, so this one stops.")

    def on_train_batch_start(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if not self._begun and (self.folder / "checkpoints").is_dir():
            remote.upload(b"", self.folder / "checkpoints" / ".keep")  # so that `--ckpt_path last` finds this run
            publish_run(trainer, logs_only=True)
        self._begun = True

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.publisher.publish()


def _in_bucket(trainer: L.Trainer) -> list[_RunInBucket]:
    return [callback for callback in callbacks_of(trainer) if isinstance(callback, _RunInBucket)]


def require_still_ours(trainer: L.Trainer) -> None:
    """Refuse to go on in a run folder that a later job has taken over."""
    for run in _in_bucket(trainer):
        run.require_still_ours()


def publish_run(trainer: L.Trainer, *, logs_only: bool = False) -> None:
    """Upload what a run in a bucket has written. Its model goes together with the report, and never with the logs."""
    for run in _in_bucket(trainer):
        run.publisher.publish(lambda file: not logs_only or file.parent == run.folder)  # noqa: B023


def logs_under(root: str | os.PathLike | None, name: str = LOGS) -> Path:
    """Return the folder that holds the `version_N` folders of a `default_root_dir`."""
    return remote.located(root or Path.cwd()) / name


def new_folder(root: Path) -> str:
    """Claim a new run folder, and return its name as a user would give it."""
    return remote.name_of(root / f"version_{claim_version(root)}")


def find_checkpoint(name: str | os.PathLike, beside: str | os.PathLike | None = None) -> Path | None:
    """Return a checkpoint's path, if it exists. It is first looked for `beside` another, since a run may be moved."""
    places = [remote.located(beside).with_name(Path(name).name)] if name and beside else []
    for path in [*places, remote.located(name)] if name else []:
        if remote.listing(path) if remote.is_copy(path) else path.exists():
            return path
    return None


def log_of(checkpoint: Path) -> Path:
    """Return the metrics.csv of a checkpoint's run."""
    return remote.fetched(checkpoint.parent.parent / "metrics.csv")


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
    return {name for name in remote.names_in(folder) if not name.startswith(".")}


def finished_report(folder: Path, step: int | None) -> dict[str, Any] | None:
    """Return the report of a run that ended at this step. It is written last, so such a run has nothing left to do."""
    with suppress(OSError, ValueError, KeyError):
        report = json.loads((folder / "report.json").read_bytes())
        if step in (None, report["settings"]["run"]["steps"]) and output_folder.is_whole(folder / "model"):
            judged = report["models"].get("sha256")  # which the reports of earlier releases lack
            if judged is None or judged == output_folder.weight_hashes(folder / "model"):
                return report
    return None


def remove_report(folder: Path) -> None:
    """Remove the report before its model is replaced, so that a kill never leaves it beside another model."""
    for name in ("report.json", "report.html"):
        disk.remove(folder / name)


def _versions(root: Path) -> dict[int, Path]:
    return {int(name[8:]): root / name for name in remote.names_in(root) if re.fullmatch(r"version_\d+", name)}


def _checkpoints(run: Path) -> list[Path]:
    folder = run / "checkpoints"
    return in_bucket.furthest(folder) if remote.is_copy(folder) else sorted(folder.glob("*.ckpt"))


def claim_version(root: Path) -> int:
    """Create the next `version_N` folder and return N. Two jobs never share one."""
    version = max(_versions(root), default=-1) + 1
    while not _claim(root / f"version_{version}"):
        version += 1
    return version


def _claim(folder: Path) -> bool:
    """Create a folder, and return whether this job was alone in that. Not every bucket has an atomic way to create."""
    if remote.is_copy(folder):
        claim = f".{uuid.uuid4().hex}.claim"
        remote.upload(b"", folder / claim)
        return remote.names_in(folder) == [claim]
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return False
    except OSError as error:
        raise UserError(f"Cannot make a run folder under {folder.parent}: {error.strerror}.") from error
    return True


def newest_checkpoints(
    root: Path, weights_only: bool | None = None, *, resuming: bool = False
) -> dict[Path, dict[str, Any]]:
    """Return the step and the callbacks' states in each checkpoint of the newest run that began to train.

    A damaged checkpoint is refused unless a later one is whole. A run that is `resuming` takes an earlier one too,
    because it repeats the lost steps.
    """
    newest_first = (path for _, path in sorted(_versions(root).items(), reverse=True))
    run = next((path for path in newest_first if "checkpoints" in remote.names_in(path)), None)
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

    def __init__(self, root: Path, begun: Path | None) -> None:
        self._root = root
        self._begun = begun  # the folder of an earlier attempt, to go on in
        self._held = ExitStack()

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if not remote.is_copy(self._root):
            require_shared(trainer, self._root)
        folder = run_folder(trainer, self._begun)  # the run's first call
        on_first_rank(trainer, lambda: self._held.enter_context(_lock(folder)))

    def release(self) -> None:
        """Give up the claim. This is no hook, because the report is written in the last one."""
        self._held.close()


def drop_copy(trainer: L.Trainer) -> None:
    """Free this machine's disk of a finished run that lies in a bucket."""
    for run in _in_bucket(trainer):
        disk.remove(run.folder)


def require_shared(trainer: L.Trainer, folder: Path) -> None:
    """Refuse a folder that is not the same on all machines. Each rank gives the path that it knows."""
    if trainer.num_nodes == 1:
        return
    name = trainer.strategy.broadcast(f".{uuid.uuid4().hex}.partial")
    if trainer.is_global_zero:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    trainer.strategy.barrier()
    pattern = f"{name}*"  # listing a folder makes a network disk look again
    deadline = time.monotonic() + SHARED_WITHIN
    while not any(folder.glob(pattern)) and time.monotonic() < deadline:
        time.sleep(0.2)
    shared = on_all_ranks(any(folder.glob(pattern)), trainer.strategy.root_device, trainer.world_size)
    if trainer.is_global_zero:
        (folder / name).unlink()
    if not shared:
        raise UserError(
            f"The machines do not share {folder}, so their checkpoints could not be resumed. Set "
            "trainer.default_root_dir to a shared disk, or to a bucket such as s3://bucket/job."
        )


def best_checkpoint(root: Path, weights_only: bool | None = None) -> Path:
    """The one that the newest run's monitoring `ModelCheckpoint` ranks first. Of several, the first one's.

    Each checkpoint holds the ranking as it stood then, and several can be of one step, so all are asked.
    """
    checkpoints = newest_checkpoints(root, weights_only)
    rankings = [
        (key, state, path)
        for path in sorted(checkpoints, key=lambda path: -checkpoints[path]["global_step"])
        for key, state in checkpoints[path].get("callbacks", {}).items()
        if state.get("monitor") and state.get("best_model_score") is not None
    ]
    if not rankings:
        raise UserError(
            f"The newest run under {root} ranked no checkpoints, so there is no best one. Train with --keep_best "
            "val/loss, or give --ckpt_path last."
        )
    first = rankings[0][0]
    pick = max if "'mode': 'max'" in first else min  # the key of a ModelCheckpoint's state lists its settings
    _, state, naming = pick((r for r in rankings if r[0] == first), key=lambda r: float(r[1]["best_model_score"]))
    if found := find_checkpoint(state["best_model_path"], beside=naming):
        return found
    raise UserError(f"The best checkpoint, {state['best_model_path']}, is gone. Give --ckpt_path last, or a path.")
