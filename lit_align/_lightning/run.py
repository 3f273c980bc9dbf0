"""What a module asks of its Trainer, and tells our callbacks. With no Trainer, it is one process without data."""

import gc
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_align._checkpoint.format import Validation
from lit_align._core.batch import Batch, PreparedData, Row, Rows
from lit_align._core.errors import UserError
from lit_align._lightning.models import Models
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.scoring import Scoring
from lit_align._lightning.signals import stoppable
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings

PREDICTED_TURNS = 31  # of a prompt, in a prediction. Each rated turn of a long chat would otherwise repeat all of it


def prepared_data(trainer: L.Trainer | None) -> PreparedData | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, PreparedData) else None


def splits(trainer: L.Trainer | None) -> list[Rows]:
    """Return all prepared rows that the run scores."""
    data = prepared_data(trainer)
    if trainer is None or data is None:
        return []
    anchors = data.anchors() if trainer.state.fn == "fit" else None
    return [*data.splits.values(), anchors] if anchors else list(data.splits.values())


def unrated_turns(trainer: L.Trainer | None, batch: Batch) -> list[Row]:
    """Return the unrated turns that go with a batch of training rows."""
    data = prepared_data(trainer)
    anchors = data.anchors() if data else None
    if data and anchors and batch.micro_step and batch.micro_step.fingerprint == data.splits["train"].fingerprint:
        return anchors.of(batch.index or ())
    return []


def check_batch(trainer: L.Trainer | None, batch: object) -> None:
    if not isinstance(batch, Batch):
        raise UserError(f"Got a {type(batch).__name__} as a batch. Give your DataLoader collate_fn=lit_align.collate.")
    if trainer and batch.micro_step and len(batch.micro_step.rows_by_rank) != trainer.world_size:
        raise UserError("These batches were made for another number of devices. Pass `datamodule=` to the Trainer.")
    worked_out = batch.micro_step.accumulation if batch.micro_step and batch.micro_step.worked_out else None
    if trainer and trainer.training and worked_out not in (None, trainer.accumulate_grad_batches):
        raise UserError(
            f"These batches were made for {worked_out} micro-steps a step, and the Trainer accumulates "
            f"{trainer.accumulate_grad_batches}. Pass `datamodule=` to the Trainer."
        )
    if not (trainer or batch.micro_step) and torch.distributed.is_available() and torch.distributed.is_initialized():
        rank_zero_warn(
            "This AlignmentModule has no Trainer, so it takes each rank for a job of its own. Hold it as a direct "
            "attribute of your LightningModule, or set its `trainer` in your `setup`."
        )


def start(trainer: L.Trainer | None, models: Models, module: Any, *, inside_step: bool, anchored: bool) -> Scoring:
    """Do the work before a run's first batch, and return what scores its batches. All ranks call this together."""
    if strategy := deepspeed.strategy_of(trainer):
        deepspeed.after_engine(strategy)
    data, reference = prepared_data(trainer), models.reference
    if trainer is None or trainer.lightning_module is not module:  # a host may have changed the policy
        models.note_possible_changes()
    # An older checkpoint brings its own hold-out, and no scores by token. The cache may not cover those rows.
    may_lack = anchored and reference.caches and module.reference is None and not models.placement.sharded
    if may_lack and [split.fingerprint for split in splits(trainer)] != models.loaded_for:
        _, module.reference = models.load(module.policy, None, splits(trainer))
        module.to(module.device)
    with trainer.precision_plugin.forward_context() if trainer else nullcontext(), torch.no_grad():
        scoring = models.start(module.policy, module.reference, module.device, data)
        if reference.caches and trainer and data:
            with stoppable(trainer, "while scoring the reference. The scores so far are kept.") as check:
                quiet = not trainer.progress_bar_callback
                reference.fill_cache(data, splits(trainer), check, by_token=anchored, quiet=quiet)
            reference.free(inside_step=inside_step)
        elif reference.caches and trainer:
            rank_zero_warn("model.cache_reference does nothing here: it needs a PreferenceDataModule's rows.")
    torch.clear_autocast_cache()  # weights that were cast without gradient must not be reused with it
    if not reference.inside_policy:
        module.reference = reference.frozen.model  # None, if the cache has replaced it
        if models.placement.fsdp and reference.caches:  # FSDP2's hooks hold it in a cycle
            gc.collect()
    return scoring


def with_sources(trainer: L.Trainer | None, batch: Batch, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each row's record with its file, line, id columns and texts, if the row is of a prepared split."""
    name = batch.micro_step.fingerprint if batch.micro_step else None
    data = prepared_data(trainer)
    known = [data.splits["predict"]] if data and "predict" in data.splits else splits(trainer)
    split: Any = next((split for split in known if split.fingerprint == name), None)
    if split is None:
        return records
    texts = (split.example(record["index"], PREDICTED_TURNS).to_trl() for record in records)
    return [record | split.origin(record["index"]) | own for record, own in zip(records, texts, strict=True)]


@dataclass(frozen=True)
class RunState:
    """A module's state at one moment, to be read and never changed."""

    settings: ModelSettings
    placement: Placement
    trained: bool  # since the module was made, or its checkpoint was loaded
    trained_with: dict[str, Any]  # the settings that made today's weights
    anchor: float  # its weight in this run
    hold_out: Mapping[str, Any] | None  # how the run behind the weights divided its data, if there was a run
    validation: Validation  # of today's weights
    reference_changed: bool  # by the user's code
    scoring_path: str | None  # once the run has started
    load_start: Callable[[torch.device, torch.dtype], nn.Module]  # a whole copy of the untrained policy
