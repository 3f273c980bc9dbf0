"""Uploads checkpoints while the training goes on. Each rank uploads its own files, so machines share no disk."""

import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning as L

from lit_align._checkpoint import in_bucket
from lit_align._core import disk, remote, storage
from lit_align._core.patching import patched
from lit_align._core.ranks import gather_ranks, on_all_ranks
from lit_align._lightning.order import Slot, callbacks_of
from lit_align._lightning.patches.fit_loop import closes_step
from lit_align._lightning.run_folder import on_first_rank, require_still_ours
from lit_align._lightning.run_logger import RunLogger

Job = Callable[[], None]


@dataclass
class _Upload:
    """A checkpoint that is on its way."""

    own_files: Future
    afterwards: list[Job] = field(default_factory=list)  # for the first rank, once all ranks' files have arrived


class Uploads(L.Callback):
    """The uploader of a run's checkpoints. One is under way at a time, which bounds the use of the disk.

    All ranks call its methods together.
    """

    slot = Slot.UPLOADS

    def __init__(self) -> None:
        self._upload: _Upload | None = None
        self._marking: Future | None = None  # the first rank's jobs for the last upload
        self._busy = False
        self._in_loop = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(Uploads())

    def save(self, trainer: L.Trainer, write: Callable[[Path], None], target: Path, *, sharded: bool) -> None:
        """Have the strategy `write` to this rank's disk, and begin to upload that."""
        self.finish(trainer)
        place = target
        if sharded:
            place = storage.located(on_first_rank(trainer, lambda: storage.name_of(in_bucket.free_place(target))))
        scratch = Path(tempfile.mkdtemp(prefix="upload-", dir=_scratch_folder()))
        try:
            files = _write_here(trainer, write, scratch / target.name, place, sharded=sharded)
            logs = _copies_of_logs(trainer, scratch) if trainer.is_global_zero else {}
        except BaseException:
            disk.remove(scratch)
            raise
        own = [path.relative_to(place).as_posix() for path in files.values()]
        names = sum(gather_ranks(own, trainer.world_size), [])
        self._upload = _Upload(_in_background(lambda: _upload(trainer, logs | files, scratch)))
        self._busy = True
        if sharded:
            self.afterwards(trainer, lambda: in_bucket.mark_whole(target, place, names))
        if not self._in_loop:
            self.finish(trainer)

    def afterwards(self, trainer: L.Trainer, job: Job) -> None:
        """Have the first rank do a job once the last checkpoint is whole, such as removing an earlier one."""
        if self._upload:
            self._upload.afterwards.append(job)
        else:
            self.finish(trainer)
            on_first_rank(trainer, job)

    def finish(self, trainer: L.Trainer) -> None:
        """Wait until the last checkpoint is whole in the bucket. A failure is raised on all ranks."""
        if not self._busy:
            return
        self._mark(trainer)
        marking, self._marking, self._busy = self._marking, None, False
        _raise_together(trainer, marking)

    def _mark(self, trainer: L.Trainer) -> None:
        """Wait for all ranks' files, and begin the first rank's jobs."""
        upload, self._upload = self._upload, None
        if upload is None:
            return
        _raise_together(trainer, upload.own_files)
        if trainer.is_global_zero:
            self._marking = _in_background(lambda: [job() for job in upload.afterwards])

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._in_loop = True

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        upload = self._upload
        if not (upload and closes_step(trainer)):
            return
        if on_all_ranks(upload.own_files.done(), trainer.strategy.root_device, trainer.world_size):
            self._mark(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._in_loop = False
        self.finish(trainer)
        for logger in trainer.loggers:
            if isinstance(logger, RunLogger):
                logger.upload()

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._upload, self._marking, self._busy, self._in_loop = None, None, False, False


def uploads_of(trainer: L.Trainer) -> Uploads:
    """Return the Trainer's uploader. A Trainer that runs a host module has none, and gets one that waits."""
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Uploads)), None) or Uploads()


def _scratch_folder() -> Path:
    folder = disk.cache_folder("copies") / "uploads"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _write_here(
    trainer: L.Trainer, write: Callable[[Path], None], staged: Path, place: Path, *, sharded: bool
) -> dict[Path, Path]:
    """Write this rank's part of a checkpoint, and return where each of its files must go."""
    if sharded:
        (staged / "checkpoint").mkdir(parents=True)  # DeepSpeed leaves this to its first rank
    with patched(trainer.strategy, "broadcast", own_value):
        write(staged)
    return {file: place / file.relative_to(staged) for file in remote.local_files(staged)}


def own_value(value: Any, src: int = 0) -> Any:
    """Stand in for `broadcast`, with which a sharded strategy would give every rank the first rank's path."""
    return value


def _copies_of_logs(trainer: L.Trainer, scratch: Path) -> dict[Path, Path]:
    """Return a copy of metrics.csv as it is now. A resumed run needs its rows up to the checkpoint."""
    logs = [Path(logger.metrics_file_path) for logger in trainer.loggers if isinstance(logger, RunLogger)]
    return {shutil.copyfile(log, scratch / log.name): log for log in logs if log.is_file() and storage.is_remote(log)}


def _upload(trainer: L.Trainer, files: dict[Path, Path], scratch: Path) -> None:
    try:
        if files:
            require_still_ours(trainer)
        for file, target in files.items():
            remote.upload(file, target)
    finally:
        disk.remove(scratch)


def _in_background(job: Callable[[], Any]) -> Future:
    thread = ThreadPoolExecutor(1)
    future = thread.submit(job)
    thread.shutdown(wait=False)
    return future


def _raise_together(trainer: L.Trainer, future: Future | None) -> None:
    error = future.exception() if future else None
    for message in gather_ranks(error and remote.shown(error), trainer.world_size):
        if message:
            raise remote.StoreError(f"{message}\nThe last whole checkpoint stays. Resume with --ckpt_path last.")
