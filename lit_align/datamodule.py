"""PreferenceDataModule: feedback in, balanced batches out."""

from dataclasses import replace
from datetime import date
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import AttributeDict, rank_zero_warn
from torch.utils.data import DataLoader

from lit_align._checkpoint.upgrade import dotted, held_out_share, upgrade_data_state
from lit_align._core.batch import BatchSpec, PreparedData, Row
from lit_align._core.errors import UserError
from lit_align._core.plain_values import plain_settings
from lit_align._core.ranks import gather_ranks
from lit_align._core.secrets import without_secrets
from lit_align._data.batches import batching
from lit_align._data.batches.batching import BATCH_SIZE, MAX_TOKENS
from lit_align._data.batches.loader import FixedBatches, TrainLoader, loader_arguments
from lit_align._data.batches.sampler import Shuffle, StepLayout, StepSampler
from lit_align._data.files.sources import Files
from lit_align._data.prepare import prepare, validation_splits
from lit_align._data.settings import DataSettings, takes_data_settings
from lit_align._data.snapshot import Snapshots, take_snapshots
from lit_align._data.tokens.hold_out import record_of
from lit_align._data.tokens.render import writes_the_date
from lit_align._data.tokens.split import Split
from lit_align._data.unrated import Anchors, Unrated, unrated_turns
from lit_align._lightning.patches import accumulation
from lit_align._lightning.position import Position


@takes_data_settings
class PreferenceDataModule(L.LightningDataModule, PreparedData):
    """A DataModule of thumbs-up/down rows or preference pairs, tokenized once and shared out to ranks.

    Args:
        spec: A module's `batch_spec`. By default, that of the module being trained.
    """

    def __init__(self, train: Any = None, *, spec: BatchSpec | None = None, **settings: Any) -> None:
        super().__init__()
        self.settings = DataSettings(train, day=date.today().isoformat(), hold_out_rule="whole", **settings)
        self.batch_size = int(self.settings.batch_size or BATCH_SIZE)  # a Tuner sets it between runs
        self.global_batch_size = self.settings.global_batch_size and int(self.settings.global_batch_size)
        self.max_tokens = self.settings.max_tokens and int(self.settings.max_tokens)
        given = self.settings.values() | {"batch_size": self.batch_size}
        # Not `save_hyperparameters`, which copies and compares the arguments, and they may be a million rows.
        self.hparams.update(without_secrets(plain_settings(given)))
        self._log_hyperparams = True
        self.splits: dict[str, Split] = {}
        self._given_spec = spec
        self._spec: BatchSpec | None = None  # what `splits` were made for
        self._snapshots: Snapshots = {}  # and from
        self._unrated: Unrated | None = None  # beside them, once somebody has asked
        self._anchors: Anchors | None = None
        self._worked_out: StepLayout | None = None  # for the Trainer's fit, if the accumulation is ours to choose
        self._position = Position()

    @property
    def hparams_initial(self) -> AttributeDict:
        """What the loggers get. Lightning refuses a name that the module logs with another value."""
        taken = self.trainer.lightning_module.hparams_initial if self.trainer else {}
        return AttributeDict({name: value for name, value in self.hparams.items() if name not in taken})

    def prepare_data(self) -> None:
        # Lightning calls this once per machine, and lets the other ranks wait without a time limit.
        self.prepare_splits(self.trainer.state.fn if self.trainer else None)

    def setup(self, stage: str | None = None) -> None:
        if self.trainer and self.trainer.world_size > 1:
            self._prepare_as_first_rank(self.trainer, stage)
        else:
            self.prepare_splits(stage)
        if stage == "fit":
            self._position = Position(self.trainer)
            if self.trainer:
                self._settle_accumulation(self.trainer)

    def _prepare_as_first_rank(self, trainer: L.Trainer, stage: str | None) -> None:
        """Take the first rank's snapshots and date. A log may have grown since, and the machines' clocks may differ."""
        of_files = {key: each for key, each in self._snapshots.items() if isinstance(each.source, Files)}
        theirs, day = trainer.strategy.broadcast((of_files, self.settings.day))  # rows in memory are each rank's own
        if writes_the_date(self._find_spec().tokenizer):
            self._go_on_with(day=day)
        if any(key not in self._snapshots or self._snapshots[key].identity != theirs[key].identity for key in theirs):
            self._snapshots |= theirs
            self._spec = None
        self.prepare_splits(stage)
        fingerprints = {name: split.fingerprint for name, split in self.splits.items()}
        if any(other != fingerprints for other in gather_ranks(fingerprints, trainer.world_size)):
            raise UserError("The ranks hold different rows. Give every rank the same data, transform and tokenizer.")

    def _settle_accumulation(self, trainer: L.Trainer) -> None:
        accumulation.restore(trainer)
        self._worked_out = None
        self.max_tokens = self.settings.max_tokens and int(self.settings.max_tokens)
        by_default = self._may_need_default_budget(trainer)
        if by_default:
            self.max_tokens = MAX_TOKENS
        if not (self.global_batch_size or self.max_tokens):
            return
        sampler = self._train_sampler()
        if by_default and sampler.layout.accumulation == 1:  # no step exceeds it
            self.max_tokens = None
            return
        accumulation.apply_to_trainer(
            trainer, sampler.layout.accumulation, sampler.steps, may_differ=not self.global_batch_size
        )
        self._worked_out = sampler.layout

    def _may_need_default_budget(self, trainer: L.Trainer) -> bool:
        if self.settings.batch_size or self.batch_size != BATCH_SIZE or self.global_batch_size or self.max_tokens:
            return False
        return accumulation.is_open(trainer) and self._split("train").tokens.max() * BATCH_SIZE > MAX_TOKENS

    def prepare_splits(self, stage: str | None, spec: BatchSpec | None = None) -> None:
        """Read and tokenize what is not yet there, and refuse data that the stage cannot use. It is not public."""
        spec = spec or self._find_spec()
        if spec is not self._spec:
            self._snapshots = take_snapshots(self.settings, self._snapshots if self._spec is None else None)
            self.splits = prepare(self.settings, spec, self._snapshots)
            self.hold_out = record_of(self.splits, self.settings, spec) if self.settings.val is None else None
            self._spec, self._unrated = spec, None
            self._anchors = None
            for warning in dict.fromkeys(w for split in self.splits.values() for w in split.warnings):
                rank_zero_warn(warning)
        if stage == "predict" and "predict" not in self.splits:
            if "test" in self.splits:
                self.splits["predict"] = self.splits["test"]
            else:  # wrong labels hide in the held-out rows too
                self._split("train")
                all_rows = replace(self.settings, val=None, val_fraction=0)
                self.splits["predict"] = prepare(all_rows, spec, self._snapshots)["train"]
        if stage == "validate" and not validation_splits(self.splits):
            self._split("val")
        if stage == "test":
            self._split("test")
        if stage == "fit":
            self._shuffle()

    def unrated(self) -> Unrated:
        """Return a sample of the turns that nobody rated, on each side of the hold-out. It is not public."""
        if self._spec is None:
            self.prepare_splits(None)
        assert self._spec is not None
        if self._unrated is None:
            self._unrated = unrated_turns(self.settings, self._spec, self.splits, self._snapshots)
        return self._unrated

    def anchors(self) -> Anchors | None:
        if self._anchors is None and self._spec and self._spec.anchored and "train" in self.splits:
            unrated = self.unrated().train
            self._anchors = Anchors(self.splits["train"], unrated) if unrated else None
        return self._anchors

    def forget_rows(self) -> None:
        """Have the sources read again. It is not public."""
        self._snapshots, self._spec = {}, None

    def _go_on_with(self, **chosen: Any) -> None:
        """Take what the first rank or an earlier job chose. If that is news, the splits are made again."""
        if any(value != getattr(self.settings, name) for name, value in chosen.items()):
            self.settings = replace(self.settings, **chosen)
            self._spec = None

    def _find_spec(self) -> BatchSpec:
        host: Any = self.trainer.lightning_module if self.trainer else None
        modules = list(host.modules()) if host else []
        for module in modules:
            if isinstance(module, L.LightningModule):
                module.trainer = self.trainer  # Lightning tells only the host's direct children
        if self._given_spec is not None:
            return self._given_spec
        for module in modules:
            if hasattr(type(module), "batch_spec"):
                return module.batch_spec
        raise UserError("PreferenceDataModule found no AlignmentModule to serve. Pass spec=module.batch_spec.")

    def _split(self, name: str) -> Split:
        if self._spec is None:
            self.prepare_splits(None)
        if name not in self.splits:
            hint = ", or a data.val_fraction that holds out at least one prompt of data.train" if name == "val" else ""
            raise UserError(f"There is no {name} data. Give data.{name}{hint}.")
        return self.splits[name]

    def _shuffle(self) -> Shuffle:
        split = self._split("train")
        assert self._spec is not None
        return batching.shuffle_of(split, self._spec, self.settings)

    def _layout(self) -> StepLayout:
        layout = StepLayout(self.batch_size, max_tokens=self.max_tokens)
        if self.trainer:
            return layout._replace(world_size=self.trainer.world_size, rank=self.trainer.global_rank)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return layout._replace(world_size=torch.distributed.get_world_size(), rank=torch.distributed.get_rank())
        return layout

    def _train_sampler(self) -> StepSampler:
        trainer, split, shuffle = self.trainer, self._split("train"), self._shuffle()
        anchors = self.anchors()
        extra = anchors.tokens if anchors else None
        if trainer and self._worked_out:
            return StepSampler(split, self._worked_out, shuffle, extra=extra)
        layout = self._layout()._replace(accumulation=trainer.accumulate_grad_batches if trainer else 1)
        if not (self.global_batch_size or self.max_tokens):
            return StepSampler(split, layout, shuffle, extra=extra)
        layout = layout._replace(global_batch_size=self.global_batch_size or layout.step_rows)
        batching.warn_of_sizes(layout, shuffle, self.settings)
        sampler = StepSampler(split, layout, shuffle, extra=extra)
        sampler.work_out_accumulation(accumulation.epochs_to_check(trainer, len(split), sampler.steps))
        return sampler

    def train_dataloader(self) -> Any:
        trainer, sampler = self.trainer, self._train_sampler()
        layout = sampler.layout
        loader = TrainLoader(**loader_arguments(sampler, self.settings.num_workers))
        if trainer is None:
            self._position.track(loader, None)
            return loader
        limit = trainer.limit_train_batches
        limit = min(len(loader), limit if isinstance(limit, int) else int(limit * len(loader)))
        loader.serve(limit, dotted(data=self.hparams, model=trainer.lightning_module.hparams))
        if limit % layout.accumulation and not getattr(trainer, "fast_dev_run", False):
            raise UserError(
                f"trainer.limit_train_batches leaves {limit} batches, which cuts a step of "
                f"accumulate_grad_batches={layout.accumulation} short. Give a multiple of {layout.accumulation}."
            )
        if trainer.overfit_batches:  # type: ignore[attr-defined]
            return FixedBatches(sampler)
        sampler.set_epoch(trainer.current_epoch)  # Lightning starts the workers before it tells us
        self._position.track(loader, trainer)
        return loader

    def steps_per_epoch(self, devices: int, accumulation: int) -> int:
        """Return the optimizer steps of an epoch, for a plan that is made without a Trainer. It is not public."""
        rows = self.global_batch_size or self.batch_size * devices * accumulation
        return -(-self._shuffle().length(self._split("train")) // rows)

    def epoch_steps(self) -> int:
        return self._train_sampler().steps

    def largest_pass(self) -> list[Row]:
        if self._position.loader is None or self.trainer is None:
            return []
        trainer, sampler = self.trainer, self._position.loader.sampler
        epochs = accumulation.epochs_to_train(trainer, len(sampler.split), sampler.steps)
        steps_left = trainer.max_steps - trainer.global_step if trainer.max_steps >= 0 else None
        rows, anchors = sampler.largest_pass(epochs, steps_left), self.anchors()
        return [sampler.split[index] for index in rows] + (anchors.of(rows) if anchors else [])

    def _in_order(self, name: str) -> Any:
        split, settings = self._split(name), self.settings
        together = batching.keeps_together(split, self._find_spec(), settings)
        groups = Shuffle(0, "none", together, settings.group_by_conversation).groups(split)
        layout = self._layout()
        if name == "predict" and (split.conversation != split.group).any():  # each conversation is then fed once
            groups = Shuffle(0, "none", True, True).groups(split)
            layout = layout._replace(max_tokens=max(layout.max_tokens or batching.MAX_TOKENS, int(split.tokens.max())))
        sampler = StepSampler(split, layout, groups=groups)
        overfits = self.trainer and self.trainer.overfit_batches  # type: ignore[attr-defined]
        return FixedBatches(sampler) if overfits else DataLoader(**loader_arguments(sampler, settings.num_workers))

    def val_dataloader(self) -> Any:
        """A loader, a mapping of names to loaders, or an empty list."""
        self.prepare_splits(None)
        loaders = {name.removeprefix("val/"): self._in_order(name) for name in validation_splits(self.splits)}
        return loaders["val"] if "val" in self.splits else loaders or []

    def test_dataloader(self) -> Any:
        return self._in_order("test")

    def predict_dataloader(self) -> Any:
        self.prepare_splits("predict")
        return self._in_order("predict")

    def state_dict(self) -> dict[str, Any]:
        state = self._position.saved(self.trainer, self.settings.day)
        if state and self._spec and self._spec.anchored:
            state.setdefault("anchors", self._anchors and self._anchors.fingerprint)
        return state and state | {"hold_out_rule": self.settings.hold_out_rule}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self.trainer:
            return
        state = upgrade_data_state(state_dict)
        self._go_on_with(hold_out_rule=state["hold_out_rule"])  # a run keeps its split, also when it is validated
        if self.settings.val_fraction is None and (fraction := held_out_share(state["origin"])):
            self._go_on_with(val_fraction=fraction)
            self.hparams["val_fraction"] = fraction
        if self.trainer.state.fn != "fit":
            return self.prepare_splits(self.trainer.state.fn)
        if writes_the_date(self._find_spec().tokenizer):  # it goes on with the date that it began with
            self._go_on_with(day=state["day"])
        self.prepare_splits("fit")
        anchors = self.anchors()
        now = anchors and anchors.fingerprint
        is_compared = self._find_spec().anchored and self.splits["train"].same_rows(state["fingerprint"])
        if is_compared and state.get("anchors", now) != now:
            raise UserError(
                "Cannot resume: the anchor's sample of unrated turns has changed since the checkpoint, as it does when "
                "a log grows. Restore the data, or export the checkpoint and start a new run from that model."
            )
        if self.settings.group_by_prompt is None and state["group_by_prompt"] != self._shuffle().group_by_prompt:
            self.settings = replace(self.settings, group_by_prompt=state["group_by_prompt"])  # and in its order
        if self.settings.balance == "auto":
            self.settings = replace(self.settings, balance=state["balance"])
        self._position.resume(state, self.trainer)
