"""Uploads checkpoints while the training goes on. Each rank uploads its own files, so machines share no disk."""

import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L

from lit_align._checkpoint import in_bucket
from lit_align._core import disk, remote
from lit_align._core.errors import StoreError
from lit_align._core.patching import patched
from lit_align._core.ranks import gather_ranks
from lit_align._lightning.order import Slot, callbacks_of
from lit_align._lightning.patches.fit_loop import closes_step
from lit_align._lightning.run_folder import on_first_rank, publish_run, require_still_ours


class Uploads(L.Callback):
    """The uploader of a run's checkpoints. One is under way at a time, which bounds the use of the disk.

    All ranks call `save` and `finish` together. In the first rank's copy, an empty folder stands for each checkpoint.
    """

    slot = Slot.UPLOADS

    def __init__(self) -> None:
        self._work: Future | None = None  # in the background: this rank's files, and then the first rank's marker
        self._marking: Callable[[], None] | None = None  # set until all ranks' files have arrived
        self._unwanted: set[Path] = set()  # these go once the last checkpoint is whole
        self._in_loop = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(Uploads())

    def save(self, trainer: L.Trainer, write: Callable[[Path], None], target: Path, *, sharded: bool) -> None:
        """Have the strategy `write` to this rank's disk, and begin to upload that."""
        self._unwanted.discard(target)
        self.finish(trainer)
        place = target / on_first_rank(trainer, lambda: in_bucket.free_place(target)) if sharded else target
        scratch = tempfile.TemporaryDirectory(prefix="upload-", dir=disk.cache_folder("copies"))
        staged = Path(scratch.name, target.name)
        if sharded:
            (staged / "checkpoint").mkdir(parents=True)  # DeepSpeed leaves this to its first rank
        try:
            with patched(trainer.strategy, "broadcast", own_value):
                write(staged)
        except BaseException:
            scratch.cleanup()
            raise
        own = [file.relative_to(staged).as_posix() for file in remote.local_files(staged)]
        names = sum(gather_ranks(own, trainer.world_size), [])
        if trainer.is_global_zero:
            disk.remove(target)
            target.mkdir(parents=True)

        def upload() -> None:
            with scratch:
                require_still_ours(trainer)
                publish_run(trainer, logs_only=True)  # a resumed run needs the logged rows up to the checkpoint
                for name in own:
                    remote.upload(staged / name, place / name)

        self._work = _in_background(upload)
        self._marking = partial(in_bucket.mark_whole, target, place, names) if sharded else lambda: None
        if not self._in_loop:
            self.finish(trainer)

    def remove(self, checkpoint: Path) -> None:
        """Remove a checkpoint, in the bucket only once the one that replaces it is whole. The first rank calls this."""
        disk.remove(checkpoint)
        self._unwanted.add(checkpoint)

    def finish(self, trainer: L.Trainer) -> None:
        """Wait until the last checkpoint is whole in the bucket. A failure is raised on all ranks."""
        if self._marking:
            self._mark(trainer)
        if self._work:
            self._wait(trainer)

    def _mark(self, trainer: L.Trainer) -> None:
        """Wait for all ranks' files, and have the first rank write the marker and remove what it replaces."""
        marking, self._marking = self._marking, None
        self._wait(trainer)
        unwanted, self._unwanted = self._unwanted, set()

        def mark() -> None:
            if marking and trainer.is_global_zero:
                require_still_ours(trainer)
                marking()
                for checkpoint in unwanted:
                    in_bucket.remove(checkpoint)

        self._work = _in_background(mark)

    def _wait(self, trainer: L.Trainer) -> None:
        work, self._work = self._work, None
        error = work and work.exception()
        for message in gather_ranks(error and str(error), trainer.world_size):
            if message:
                raise StoreError(f"{message}\nThe last whole checkpoint stays. Resume with --ckpt_path last.")

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._in_loop = True

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if not (self._work and self._marking and closes_step(trainer)):
            return
        if all(gather_ranks(self._work.done(), trainer.world_size)):
            self._mark(trainer)

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        self._in_loop = False
        self.finish(trainer)

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        while self._unwanted:
            in_bucket.remove(self._unwanted.pop())

    def on_exception(self, *_: Any, **__: Any) -> None:
        self._work, self._marking, self._unwanted, self._in_loop = None, None, set(), False


def uploads_of(trainer: L.Trainer) -> Uploads:
    """Return the Trainer's uploader. A Trainer that runs a host module has none, and gets one that waits."""
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Uploads)), None) or Uploads()


def own_value(value: Any, src: int = 0) -> Any:
    """Stand in for `broadcast`, with which a sharded strategy would give every rank the first rank's path."""
    return value


def _in_background(job: Callable[[], Any]) -> Future:
    thread = ThreadPoolExecutor(1)
    future = thread.submit(job)
    thread.shutdown(wait=False)
    return future
