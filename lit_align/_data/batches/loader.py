"""DataLoaders over a sampler's steps, and the place in an epoch to resume from."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from operator import itemgetter
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch.utils.data import DataLoader, Dataset

from lit_align._checkpoint.format import DataOrigin
from lit_align._checkpoint.upgrade import upgrade_data_state, users_change
from lit_align._core.batch import Batch, MicroStep, Rows
from lit_align._core.errors import UserError
from lit_align._data.batches.sampler import StepSampler
from lit_align._data.settings import declared
from lit_align._data.tokens import store


class _Batches(Dataset):
    """A split, indexed by micro-step."""

    def __init__(self, split: Rows, rank: int) -> None:
        self.split, self.rank = split, rank

    def __getitem__(self, place: MicroStep) -> Batch:
        return Batch.at(self.split, place, self.rank)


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


class FixedBatches:
    """The first epoch's batches, every epoch. `overfit_batches` would put a sampler of its own into a DataLoader."""

    def __init__(self, sampler: StepSampler) -> None:
        self._sampler = sampler

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Batch]:
        return (Batch.at(self._sampler.split, place, self._sampler.rank) for place in self._sampler)


class TrainLoader(DataLoader):
    """A loader that remembers how far it got. Its state counts rows, not batches, so it holds on another layout too."""

    sampler: StepSampler
    _reached = (0, 0)  # an epoch, and the micro-steps of it that were handed out
    limit: int | None = None  # the Trainer's cap on micro-steps per epoch
    settings: Mapping[str, Any] = {}  # the DataModule's and the module's, by dotted name

    def serve(self, limit: int, settings: Mapping[str, Any]) -> None:
        """Take the Trainer's cap on micro-steps per epoch, and the settings that a checkpoint compares."""
        self.limit = limit
        self.settings = settings

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        epoch = self.sampler.epoch
        for done, batch in enumerate(super().__iter__(), self.sampler.skipped + 1):
            self._reached = (epoch, done)
            yield batch

    def _order(self) -> dict[str, Any]:
        assert self.sampler.shuffler is not None
        split = self.sampler.split
        mix = split.shares and dict(zip(split.part_names, split.shares, strict=True))
        return asdict(self.sampler.shuffler) | {"mix": mix}

    def state_dict(self) -> dict[str, Any]:
        return self.state_after(*self._reached)

    def state_after(self, epoch: int, done: int) -> dict[str, Any]:
        """The state once `done` micro-steps of an epoch are finished."""
        layout = self.sampler.layout
        if done >= (self.limit or len(self)):
            epoch, done = epoch + 1, 0
        # A checkpoint holds no gradients, so an optimizer step that was begun is done again.
        rows = done // layout.accumulation * layout.step_rows
        place = {"epoch": epoch, "rows": rows, "window": layout.step_rows}
        split = self.sampler.split
        return {"fingerprint": split.fingerprint, "origin": self._origin(), **self._order(), **place}

    def load_state_dict(self, state: dict[str, Any], checkpoint: Any = "CHECKPOINT") -> None:
        state = upgrade_data_state(state)
        corrected = self._check_rows(state, checkpoint)
        layout = self.sampler.layout
        steps, rest = divmod(state["rows"], layout.step_rows)
        if rest:
            key = "data.batch_size x devices x trainer.accumulate_grad_batches"
            key = "data.global_batch_size" if layout.global_batch_size else key
            raise UserError(
                f"Cannot resume: the checkpoint stands {state['rows']} rows into an epoch, which is no whole number of "
                f"steps of {layout.step_rows} rows. Set {key} to {state['window']}, as it was."
            )
        epoch, done = state["epoch"], steps * layout.accumulation
        if corrected and done >= (self.limit or len(self)):  # the corrected epoch is shorter
            epoch, done = epoch + 1, 0
        if corrected:
            rank_zero_warn(
                "Your data is unchanged, but this release of lit_align has corrected how it is read, tokenized, split "
                "or balanced. The run keeps its weights, optimizer and step, and goes on with the corrected rows. "
                "Some rows may come twice or not at all in this epoch, and held-out rows may have been trained on."
            )
        self._reached = (epoch, done)
        self.sampler.resume(epoch, done)

    def _origin(self) -> DataOrigin:
        """Return what the rows were made from."""
        split = self.sampler.split
        inputs = [part.inputs for part in split.sets.values()] or [split.inputs]
        names = [f"data.{setting.name}" for setting in declared("checkpoint")]  # which those hashes leave out
        deciding = {name: self.settings[name] for name in names if name in self.settings}
        deciding["data.val"] = self.settings.get("data.val") is not None  # without it, training rows are held out
        return DataOrigin(reader=store.VERSION, settings=deciding, inputs=inputs, read_at=None)

    def _check_rows(self, state: dict[str, Any], checkpoint: Any) -> bool:
        """Refuse rows or an order that the user changed. Return whether a correction of ours changed them."""
        split = self.sampler.split
        same_rows = split.same_rows(state["fingerprint"])
        reordered = {name: value for name, value in self._order().items() if state[name] != value}
        if same_rows and not reordered:
            return False
        change = users_change(state["origin"], self._origin(), split.files, self.settings)
        if change and not same_rows:
            raise UserError(
                f"Cannot resume: the training data has changed since the checkpoint: {change}. Restore it, or "
                'continue from the checkpoint\'s weights, as in "The weekly job" in docs/training.md:\n'
                f"  lit-align export --ckpt_path {checkpoint} --output exported\n"
                "then repeat this command without --ckpt_path, adding (the reference only if the loss has one):\n"
                "  --model.policy exported --model.reference THE_STARTING_MODEL"
            )
        for name, value in reordered.items():
            if change or name in ("seed", "mix"):
                key = "seed_everything" if name == "seed" else f"data.{name}"
                raise UserError(
                    f"Cannot resume with {key}={value}: the checkpoint's place in the data holds only for "
                    f"{key}={state[name]}."
                )
        return True
