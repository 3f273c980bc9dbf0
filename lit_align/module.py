"""AlignmentModule: a policy, its reference and a loss, as a Lightning module."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import lightning as L
import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_align import _deepspeed, _objective, _optim, _resume, _settings
from lit_align._batch import Batch, BatchSpec
from lit_align._errors import UserError
from lit_align._models import checkpoint as saved
from lit_align._models import export, load
from lit_align._models.build import Recipe
from lit_align._models.pair import Pair
from lit_align._models.placement import Placement
from lit_align._models.spec import make_spec
from lit_align._objective import Baseline, Evaluation, HeldOut, Outcome
from lit_align.callbacks._checkpoints import SafeCheckpoints
from lit_align.callbacks._log import StepLog
from lit_align.callbacks._nonfinite import NonFiniteGuard
from lit_align.callbacks._signals import StopOnSignal
from lit_align.losses import KTO, Loss, PairedLoss, UnpairedLoss


class AlignmentModule(L.LightningModule):
    """Preference alignment of a causal language model.

    Args:
        policy: A Hub name, a model or adapter folder, or a model object.
        reference: A name, folder or object. By default the policy as it was before step 1, frozen.
        tokenizer: A name, folder or object. By default the policy's.
        chat_template: A Jinja template or its file. By default the tokenizer's.
        loss: By default KTO.
        learning_rate: The peak learning rate.
        optimizer: A class or callable, which is given `learning_rate`. By default AdamW without weight decay.
        lr_scheduler: A schedule's name, or a callable that takes the optimizer. Stepped once per optimizer step.
            By default 10 steps of warm-up, then constant.
        lora: peft's LoRA settings. By default on all linear layers.
        quantize: Load the frozen base through bitsandbytes. Needs LoRA.
        cache_reference: Score the reference first, store the scores for later runs, and free it.
        gradient_checkpointing: Recompute activations in backward, to save memory.
        model_kwargs: Passed to `from_pretrained`.
    """

    def __init__(
        self,
        policy: str | os.PathLike | nn.Module,
        *,
        reference: str | os.PathLike | nn.Module | None = None,
        tokenizer: Any = None,
        chat_template: str | None = None,
        loss: Loss | None = None,
        learning_rate: float = 5e-6,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        lr_scheduler: _optim.Schedule | Callable[[Optimizer], LRScheduler] | None = None,
        lora: dict[str, Any] | None = None,
        quantize: Literal["4bit", "8bit"] | None = None,
        cache_reference: bool = False,
        gradient_checkpointing: bool = False,
        model_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        loss = _settings.make_loss(loss) if isinstance(loss, Mapping) else KTO() if loss is None else loss
        if not isinstance(loss, PairedLoss | UnpairedLoss):
            raise UserError(f"model.loss must be a PairedLoss or an UnpairedLoss, such as KTO(), not {loss!r}.")
        if not (load.is_name(policy) or isinstance(policy, nn.Module)):
            raise UserError("Give `policy`: a name, folder or model. A checkpoint cannot recall a model object.")
        if reference is not None and not loss.needs_reference:
            raise UserError(f"{type(loss).__name__} uses no reference, so drop model.reference.")
        if not 0 <= learning_rate < math.inf:
            raise UserError(f"model.learning_rate must be a finite number of 0 or more, not {learning_rate}.")
        _optim.check_schedule(lr_scheduler)
        recipe = Recipe(policy, reference, lora, quantize, gradient_checkpointing, dict(model_kwargs or {}))
        recipe.check()
        sources = {"policy": policy, "reference": reference, "tokenizer": tokenizer}
        self.save_hyperparameters(
            {name: _settings.name_of(source) for name, source in sources.items()}
            | {"chat_template": chat_template, "loss": _settings.describe_loss(loss), "learning_rate": learning_rate}
            | {"lr_scheduler": None if callable(lr_scheduler) else lr_scheduler, "quantize": quantize}
            | {"cache_reference": cache_reference, "gradient_checkpointing": gradient_checkpointing}
            | _settings.plain({"lora": lora, "model_kwargs": model_kwargs})
        )
        self.loss = loss
        self.learning_rate = learning_rate
        self.policy: Any = None  # both are built by `configure_model`, where a strategy can shard them
        self.reference: Any = None
        self._pair = Pair(self, recipe, loss, cache_reference)
        self._given = {"tokenizer": tokenizer, "optimizer": optimizer, "lr_scheduler": lr_scheduler}
        self._metrics = _objective.new_metrics(loss)
        self._baseline = Baseline()
        self._evaluation: Evaluation | None = None
        self._held_out: HeldOut | None = None
        self._window: list[tuple[list[str], Tensor]] = []  # this step's rows, and whether each scored finite
        self._grad_norm: float | None = None  # of the last step, before clipping
        self._optimization: dict[str, str] = {}
        self._weights_from: Path | None = None  # a checkpoint to evaluate, whatever strategy wrote it
        self._untouched = False  # the policy was built by this fit, and nothing was loaded into it
        self._resumed: dict[str, Any] | None = None  # our part of the checkpoint, until training starts
        _resume.save_only_what_trains(self)

    @cached_property
    def batch_spec(self) -> BatchSpec:
        """What the DataModule needs to know. It loads no weights."""
        return make_spec(self._pair.recipe, self.loss, self._given["tokenizer"], self.hparams["chat_template"])

    @property
    def tokenizer(self) -> Any:
        return self.batch_spec.tokenizer

    def prepare_data(self) -> None:
        # Once per machine, while the other ranks wait with no time limit.
        if self.policy is None:
            self._pair.recipe.check(Placement.of(self._trainer))
            self._pair.download()

    def configure_model(self) -> None:
        """Build the policy and the reference. Calling it again changes nothing."""
        trainer = self._trainer
        if strategy := _deepspeed.strategy_of(trainer):
            _deepspeed.before_engine(strategy, self._given)
        splits = getattr(getattr(trainer, "datamodule", None), "splits", {})
        self._untouched = self.policy is None
        source, self._weights_from = self._weights_from, None
        self._pair.build(Placement.of(trainer), list(splits.values()), saved.read_policy(source) if source else None)
        self._metrics.sync_on_compute = self._metrics._to_sync = self._pair.placement.world_size > 1
        if source:
            _resume.check_models(saved.our_part(saved.read_metadata(source)), self._facts())

    def compute_loss(self, batch: Batch) -> Tensor:
        """The batch's loss, weighted so that its mean over ranks and micro-steps is the mean over rows.

        All ranks must call it together. It logs nothing.
        """
        return self._loss_of(batch)[0]

    def save_pretrained(self, folder: str | os.PathLike) -> None:
        """Write the policy (or its adapter) and the tokenizer as a Hugging Face folder.

        Rank 0 writes. Under ZeRO-3 and FSDP2, all ranks must call this together.
        """
        if self.policy is None:
            self.configure_model()
        place = self._pair.placement
        state = export.gather(self.policy, keep=place.rank == 0) if place.rank == 0 or place.sharded else None
        if place.rank == 0:
            export.write(Path(folder), self.policy, state, self.tokenizer, dict(self.hparams) | self._optimization)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.policy(*args, **kwargs)

    # Steps

    def _start(self, *, inside_step: bool, check: bool = False) -> None:
        """Once per run. A host calls none of our hooks, so its first `compute_loss` gets here too."""
        if self.policy is None:
            self.configure_model()
        if self._pair.scorer is not None:
            return
        trainer = self._trainer
        if strategy := _deepspeed.strategy_of(trainer):
            _deepspeed.after_engine(strategy)
        with trainer.precision_plugin.forward_context() if trainer else nullcontext(), torch.no_grad():
            self._pair.choose_paths()
            if check:
                self._pair.check_equal()
            batch_size = getattr(getattr(trainer, "datamodule", None), "batch_size", 1)
            self._pair.fill_cache(
                batch_size, inside_step=inside_step, quiet=not (trainer and trainer.progress_bar_callback)
            )
        torch.clear_autocast_cache()  # weights that were cast without gradient must not be reused with it

    def _score(self, batch: Batch) -> tuple[Outcome, Tensor | None]:
        self._start(inside_step=True)
        if self._trainer and len(batch.step.dealt) != self._trainer.world_size:
            raise UserError(
                "These batches were dealt for another number of devices. Pass `datamodule=` to the Trainer."
            )
        logp, ref_logp, router_loss = self._pair.score(batch)
        return Outcome.of(batch.rows, logp, ref_logp), router_loss

    def _loss_of(self, batch: Batch) -> tuple[Tensor, Outcome, Tensor]:
        outcome, router_loss = self._score(batch)
        step, count = batch.step, self._trainer.global_step if self._trainer else None
        baseline = self._baseline(self.loss, outcome, len(step.dealt), training=self.training, step=count)
        values = _objective.losses(self.loss, outcome, baseline)
        total = values.sum() if router_loss is None else values.sum() + router_loss * len(batch)
        return total * (len(step.dealt) * step.accumulation / step.window_rows), outcome, values

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss, outcome, values = self._loss_of(batch)
        with torch.no_grad():
            _objective.record(self._metrics, self.loss, outcome, values)
            finite = torch.cat([outcome.logp, outcome.ref_logp, values[:, None]], 1).isfinite().all(1)
        self._window.append(([row.source for row in batch.rows], finite))
        # A sigmoid can hide an infinite score. Let it spoil the gradient, which stops the update on every rank.
        return loss * torch.where(finite.all(), 1.0, torch.nan)

    def _evaluate(self, batch: Batch) -> Outcome:
        outcome = self._score(batch)[0]
        self._evaluation = self._evaluation or Evaluation(batch, self._pair.columns, self.device)
        self._evaluation.add(batch, outcome)
        return outcome

    def _log_evaluation(self, stage: str) -> None:
        evaluation, self._evaluation = self._evaluation, None
        if evaluation is not None:
            for name, value in _objective.summarize(self.loss, evaluation.finish()[1]).items():
                if not value.isfinite():
                    rank_zero_warn(f"{stage}/{name} is not finite, and is left out. `predict` shows the rows.")
                    continue
                # Already equal on all ranks. Lightning warns unless it may sync, and a maximum changes nothing.
                self.log(f"{stage}/{name}", value, prog_bar=name == "rewards/margins", sync_dist=True, reduce_fx="max")
            self._held_out = evaluation.held_out(self.loss, self.global_step)

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._evaluate(batch)

    def predict_step(self, batch: Batch, batch_idx: int) -> list[dict[str, Any]]:
        return _objective.predictions(self.loss, batch.index, self._evaluate(batch))

    def on_validation_epoch_end(self) -> None:
        self._log_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._log_evaluation("test")

    def on_fit_start(self) -> None:
        self._start(inside_step=False, check=self._untouched)

    def on_validation_start(self) -> None:
        self._evaluation = None
        self._start(inside_step=False)

    on_test_start = on_predict_start = on_validation_start

    def configure_callbacks(self) -> list[L.Callback]:
        return [SafeCheckpoints(), NonFiniteGuard(), StepLog(), StopOnSignal()]

    def configure_optimizers(self) -> Any:
        parameters = [p for p in self.parameters() if p.requires_grad]
        optimizer = _optim.make_optimizer(self._given["optimizer"], parameters, self.learning_rate)
        strategy = _deepspeed.strategy_of(self._trainer)
        if strategy and "scheduler" in strategy.config:
            return optimizer
        schedule = self._given["lr_scheduler"]
        scheduler = _optim.make_scheduler(schedule, optimizer, lambda: self.trainer.estimated_stepping_batches)
        self._optimization = _optim.describe(optimizer, scheduler, schedule)
        if isinstance(scheduler, ReduceLROnPlateau):
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val/loss"}}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    # Checkpoints

    def _facts(self) -> dict[str, Any]:
        hparams = self.hparams
        return {
            "format_version": saved.FORMAT_VERSION,
            "fingerprints": self._pair.fingerprints,
            "reference_name": hparams["reference"] or hparams["policy"],
            "model": {"lora": hparams["lora"], "quantize": hparams["quantize"]},
            "optimization": self._optimization,
            "layout": {"kind": self._pair.placement.kind, "world_size": self._pair.placement.world_size},
            "learning_rate": self.learning_rate,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        baseline = self._baseline.settle(self.loss, self.global_step).tolist()
        checkpoint[saved.KEY] = self._facts() | {"baseline": baseline, "scores": self._pair.scores_so_far()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = saved.our_part(checkpoint)
        _resume.check_models(ours, self._facts())
        self._untouched = False
        self._pair.remember(ours["scores"])
        self._baseline = Baseline()
        self._baseline.settled = torch.tensor(ours["baseline"], dtype=torch.float32)
        self._resumed = ours if self._trainer and self._trainer.state.fn == "fit" else None

    def on_train_start(self) -> None:
        resumed, self._resumed = self._resumed, None
        if resumed is None:
            return
        _resume.check_optimization(resumed, self._facts())
        if resumed["learning_rate"] != self.learning_rate:
            if resumed["learning_rate"] == 0:
                raise UserError("model.learning_rate cannot change on a run that was started with 0.")
            schedulers = [config.scheduler for config in self.trainer.lr_scheduler_configs]
            _optim.rescale(self.trainer.optimizers[0], schedulers, self.learning_rate / resumed["learning_rate"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """True half precision casts buffers too, and rotary frequencies in bf16 shift every position."""
        before = [(m, name, b) for m in self.modules() for name, b in m.named_buffers(recurse=False)]
        super()._apply(fn, recurse)
        for module, name, old in before:
            new = module.get_buffer(name)
            if old.dtype == torch.float32 and new.dtype in (torch.float16, torch.bfloat16):
                module._buffers[name] = old.to(new.device)
        return self
