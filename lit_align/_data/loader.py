"""DataLoaders over a sampler's steps, and the place in an epoch to resume from."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from operator import itemgetter
from typing import Any

import lightning as L
from torch.utils.data import DataLoader, Dataset

from lit_align._batch import Batch, Rows, Step
from lit_align._data.sampler import StepSampler
from lit_align._errors import UserError


def make_batch(split: Rows, indices: Sequence[int]) -> Batch:
    """A batch that is a whole optimizer step on one rank."""
    return Batch(split, Step(split.fingerprint, len(split), (tuple(map(int, indices)),), len(indices), 1, 0), 0)


class _Batches(Dataset):
    def __init__(self, split: Rows, rank: int) -> None:
        self.split, self.rank = split, rank

    def __getitem__(self, step: Step) -> Batch:
        return Batch(self.split, step, self.rank)


def _leave_process_group(_: int) -> None:
    """A signal to the job's group must not kill the workers while the last step is being finished."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def loader_arguments(sampler: StepSampler, num_workers: int) -> dict[str, Any]:
    # The sampler yields whole batches, but Lightning's DeepSpeed strategy fails on `batch_size=None`.
    return {
        "dataset": _Batches(sampler.split, sampler.rank),
        "sampler": sampler,
        "batch_size": 1,
        "collate_fn": itemgetter(0),
        "num_workers": num_workers,
        "worker_init_fn": _leave_process_group,
    }


class TrainLoader(DataLoader):
    """Remembers how far it got. The state counts rows, not batches, so it holds on another layout too."""

    sampler: StepSampler
    _reached = (0, 0)  # an epoch, and the micro-steps of it that were handed out
    limit: int | None = None  # the Trainer's cap on micro-steps per epoch

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        epoch = self.sampler.epoch
        for done, batch in enumerate(super().__iter__(), self.sampler.skipped + 1):
            self._reached = (epoch, done)
            yield batch

    def _identity(self) -> dict[str, Any]:
        assert self.sampler.shuffler is not None
        return {"fingerprint": self.sampler.split.fingerprint, **asdict(self.sampler.shuffler)}

    def state_dict(self) -> dict[str, Any]:
        (epoch, done), layout = self._reached, self.sampler.layout
        if done >= (self.limit or len(self)):
            epoch, done = epoch + 1, 0
        # A checkpoint holds no gradients, so a window that was begun is done again.
        rows = done // layout.accumulation * layout.window
        return {**self._identity(), "epoch": epoch, "rows": rows, "window": layout.window}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._identity().items():
            if state[name] != value:
                raise UserError(_changed(name, state[name], value))
        layout = self.sampler.layout
        if state["rows"] % layout.window:
            raise UserError(
                f"Cannot resume: the checkpoint stands {state['rows']} rows into an epoch, which is no whole number of "
                f"steps of {layout.window} rows. Set data.batch_size x devices x trainer.accumulate_grad_batches to "
                f"{state['window']}, as it was."
            )
        self._reached = self.sampler.resume_at = (state["epoch"], state["rows"] // layout.window * layout.accumulation)
        self.sampler.set_epoch(state["epoch"])


def _changed(name: str, before: Any, now: Any) -> str:
    if name == "fingerprint":
        return (
            "Cannot resume: the training data has changed since the checkpoint (its rows, tokenizer, chat template, "
            "max_length or split). Restore it, or start a new run without ckpt_path."
        )
    key = "seed_everything" if name == "seed" else f"data.{name}"
    return f"Cannot resume with {key}={now}: the checkpoint's place in the data holds only for {key}={before}."


def reload_after_restore(trainer: L.Trainer, notify: Callable[[], None]) -> None:
    """Call `notify` once Lightning has restored its counters, and have it ask for the loader again.

    It may have asked already: `estimated_stepping_batches` does, before or after the checkpoint is read.
    """
    loop = trainer.fit_loop

    def restore(*args: Any, **kwargs: Any) -> None:
        del vars(loop)["load_state_dict"]
        loop.load_state_dict(*args, **kwargs)
        loop._combined_loader = None
        notify()

    vars(loop)["load_state_dict"] = restore


def move_trainer(trainer: L.Trainer, epoch: int, done: int) -> None:
    """Make a resumed Trainer's counters say what the loader's do.

    Lightning's own depend on the hook that saved the checkpoint, count an epoch cut short by `max_steps` as complete,
    and count micro-steps of the old layout.
    """
    loop, inner = trainer.fit_loop, trainer.fit_loop.epoch_loop

    def set_counts(tracker: Any, count: int, completed: int) -> None:
        tracker.load_state_dict({"ready": count, "started": count, "processed": count, "completed": completed})

    loop.restarting = False
    loop.on_iteration_done()
    inner.restarting = False
    for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
        set_counts(tracker, epoch, epoch)
    # Inside an epoch, pose as a checkpoint from `on_train_batch_end`, which is one short of counting its batch.
    inside = inner._restarting = done > 0
    total = trainer.global_step * trainer.accumulate_grad_batches
    set_counts(inner.batch_progress.total, total, total - inside)
    set_counts(inner.batch_progress.current, done, done - inside)
    inner.batch_progress.is_last_batch = False
    inner._batches_that_stepped = trainer.global_step - inside
