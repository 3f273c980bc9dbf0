"""What a module asks of the Trainer that runs it. Without a Trainer, it is one process with no prepared data."""

from contextlib import nullcontext

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_align._batch import Batch, PreparedData, Rows
from lit_align._errors import UserError
from lit_align._lightning import deepspeed
from lit_align._lightning.signals import stoppable
from lit_align._models.models import Models


def prepared_data(trainer: L.Trainer | None) -> PreparedData | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, PreparedData) else None


def splits(trainer: L.Trainer | None) -> list[Rows]:
    data = prepared_data(trainer)
    return list(data.splits.values()) if data else []


def check_batch(trainer: L.Trainer | None, batch: object) -> None:
    if not isinstance(batch, Batch):
        raise UserError(f"Got a {type(batch).__name__} as a batch. Give your DataLoader collate_fn=lit_align.collate.")
    if trainer and batch.place and len(batch.place.rows_by_rank) != trainer.world_size:
        raise UserError("These batches were made for another number of devices. Pass `datamodule=` to the Trainer.")
    worked_out = batch.place.accumulation if batch.place and batch.place.worked_out else None
    if trainer and trainer.training and worked_out not in (None, trainer.accumulate_grad_batches):
        raise UserError(
            f"These batches were made for {worked_out} micro-steps a step, and the Trainer accumulates "
            f"{trainer.accumulate_grad_batches}. Pass `datamodule=` to the Trainer."
        )
    if not (trainer or batch.place) and torch.distributed.is_available() and torch.distributed.is_initialized():
        rank_zero_warn(
            "This AlignmentModule has no Trainer, so it takes each rank for a job of its own. Hold it as a direct "
            "attribute of your LightningModule, or set its `trainer` in your `setup`."
        )


def start(
    trainer: L.Trainer | None,
    models: Models,
    policy: nn.Module,
    reference: nn.Module | None,
    device: torch.device,
    *,
    inside_step: bool,
) -> None:
    """The work before a run's first batch. All ranks call this together."""
    if strategy := deepspeed.strategy_of(trainer):
        deepspeed.after_engine(strategy)
    data = prepared_data(trainer)
    with trainer.precision_plugin.forward_context() if trainer else nullcontext(), torch.no_grad():
        models.start(policy, reference, device, data)
        if trainer and trainer.state.fn == "fit":
            models.check_equal()
        if models.caches and trainer and data:
            with stoppable(trainer, "while scoring the reference. The scores so far are kept.") as check:
                models.fill_cache(data, check, quiet=not trainer.progress_bar_callback)
            models.free_reference(inside_step=inside_step)
        elif models.caches and trainer:
            rank_zero_warn("model.cache_reference does nothing here: it needs a PreferenceDataModule's rows.")
    torch.clear_autocast_cache()  # weights that were cast without gradient must not be reused with it
