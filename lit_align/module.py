"""AlignmentModule: a policy, its reference and a loss, as a Lightning module."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import lightning as L
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lit_align import _collate, _settings
from lit_align._batch import Batch, BatchSpec
from lit_align._checkpoint.trust import overrides_of_trust
from lit_align._errors import UserError
from lit_align._lightning import life_cycle, run
from lit_align._lightning.optimizer import Optimization, Schedule
from lit_align._lightning.optimizer_choice import OptimizerName
from lit_align._lightning.saved_state import SavedState
from lit_align._lightning.trainable_state import TrainableState
from lit_align._models import checkpoint as saved
from lit_align._models import export
from lit_align._models.lora import as_settings
from lit_align._models.models import Models
from lit_align._models.placement import Placement, keeping_buffers
from lit_align._models.settings import ModelSettings
from lit_align._models.spec import make_spec
from lit_align._objective.objective import Objective
from lit_align._objective.scores import BatchScores, named, predictions, sides_of
from lit_align._secrets import without_secrets
from lit_align.losses import Loss


class AlignmentModule(L.LightningModule):
    """A Lightning module that aligns a causal language model with preferences.

    Args:
        policy: A Hub name, a model or adapter folder, or a model object.
        reference: A name, folder or object. By default the policy as it was before step 1, frozen.
        tokenizer: A name, folder or object. By default the policy's.
        chat_template: A Jinja template, its file, its name, or a model that has it. By default the tokenizer's.
        loss: By default KTO.
        learning_rate: The peak learning rate.
        optimizer: A short name, or a class or callable, which is given `learning_rate`. By default AdamW.
        lr_scheduler: A schedule's name, or a callable that takes the optimizer. Stepped once per optimizer step.
            By default the warm-up, then constant.
        lora: peft's LoRA settings, as a mapping or a `LoraConfig`. By default on all linear layers.
        quantize: Load the frozen base through bitsandbytes. Needs LoRA.
        cache_reference: Score the reference first, store the scores for later runs, and free it.
        gradient_checkpointing: Recompute activations in backward, to save memory.
        model_kwargs: Passed to `from_pretrained`.
        chat_template_kwargs: Passed to the chat template. A row's column of that name goes over it.
        compile: Compile the model's repeated parts.
        warmup: Steps of warm-up, or a share of the run when below 1.
        weight_decay: Of the default optimizer, or of one that is given by its short name.
        lr_floor: The share of the peak rate on which the linear and cosine schedules end.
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
        optimizer: OptimizerName | Callable[[Iterable], Optimizer] | None = None,
        lr_scheduler: Schedule | Callable[[Optimizer], LRScheduler] | None = None,
        lora: dict[str, Any] | None = None,
        quantize: Literal["4bit", "8bit"] | None = None,
        cache_reference: bool = False,
        gradient_checkpointing: bool = False,
        model_kwargs: dict[str, Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        compile: bool = False,
        warmup: float = 10,
        weight_decay: float = 0.0,
        lr_floor: float = 0.0,
    ) -> None:
        super().__init__()
        self.loss = _settings.make_loss(loss)
        if reference is not None and not self.loss.needs_reference:
            raise UserError(f"{type(self.loss).__name__} uses no reference, so drop model.reference.")
        how = as_settings(lora), quantize, gradient_checkpointing, dict(model_kwargs or {}), cache_reference
        settings = ModelSettings(policy, reference, *how, tokenizer, chat_template, chat_template_kwargs, compile)
        settings.check()
        self.policy: Any = None  # both are loaded by `configure_model`, where a strategy can shard them
        self.reference: Any = None
        # The parts are not public. Each owns its state, and the callbacks in `_lightning` and `callbacks` read them.
        self.models = Models(settings, sides_of(self.loss), needs_reference=self.loss.needs_reference)
        self.objective = Objective()
        self.optimization = Optimization(optimizer, lr_scheduler, warmup, weight_decay, lr_floor)
        self.saved_state = SavedState(self.models, self.objective, self.optimization)
        self._arguments = without_secrets(settings.plain()) | {
            "loss": without_secrets(_settings.describe_loss(self.loss)),
            "learning_rate": _settings.checked_rate(learning_rate),
            "lr_scheduler": None if callable(lr_scheduler) else lr_scheduler,
            **self.optimization.plain(),
        }
        self.save_hyperparameters(self._arguments)
        TrainableState(self)

    @property
    def learning_rate(self) -> float:
        return self.hparams["learning_rate"]

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.hparams["learning_rate"] = self._arguments["learning_rate"] = _settings.checked_rate(value)

    @cached_property
    def batch_spec(self) -> BatchSpec:
        """What the DataModule needs to know. It loads no weights."""
        return make_spec(self.models.settings, self.loss)

    @property
    def tokenizer(self) -> Any:
        return self.batch_spec.tokenizer

    @property
    def _step(self) -> int | None:
        return self._trainer.global_step if self._trainer else None

    # A training step, from the top

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.objective.guard(self.compute_loss(batch))

    def compute_loss(self, batch: Batch) -> Tensor:
        """The batch's loss, weighted so that its mean over ranks and micro-steps is the mean over rows.

        All ranks must call it together. Override it to train on another loss.
        """
        scores = self.score(batch)
        ranks = len(batch.place.rows_by_rank) if batch.place else self.models.placement.world_size
        return self.objective.loss(self.loss, scores, batch.place, ranks, training=self.training, step=self._step)

    def score(self, batch: Batch) -> BatchScores:
        """The batch's `Scores` by name: `chosen` and `rejected`, or `replies` with the bool tensor `desirable`.

        All ranks must call it together.
        """
        run.check_batch(self._trainer, batch)
        self.start_run(inside_step=True)
        rows = batch if batch.place else _collate.complete(batch, self.loss, self.policy)
        training = self.training and torch.is_grad_enabled()
        if training:
            rows = self.objective.baseline.with_partners(self.loss, rows, self._step)
        scores = named(rows, *self.models.score(rows))
        if training:
            self.objective.note_training(self.loss, batch, rows.rows, scores)
        return scores

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Callbacks get the batch's scores as `outputs`."""
        scores = self.score(batch)
        self.objective.evaluations[dataloader_idx].add(
            batch, scores, len(_collate.as_examples(batch.rows[-1:], self.loss))
        )
        return scores

    test_step = validation_step

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        return predictions(self.loss, self.score(batch), batch.index)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.policy(*args, **kwargs)

    # Before the first step

    def prepare_data(self) -> None:
        # Once per machine, while the other ranks wait with no time limit.
        if self.policy is None:
            self.models.download(Placement.of(self._trainer))

    def configure_model(self) -> None:
        """Load the policy and the reference, and place them for the Trainer. Calling it again changes nothing."""
        trainer, models = self._trainer, self.models
        if trainer is not None:
            life_cycle.install(trainer, self)
        models.prepare(Placement.of(trainer))
        if models.wants_reference(run.splits(trainer)) and self.reference is None:
            self.reference = models.load_reference()
        self.reference = models.place(self.reference)
        self.policy = models.place(models.load_policy() if self.policy is None else self.policy)

    def start_run(self, *, inside_step: bool) -> None:
        """Not public. Once a run, when the models are on their device: choose the scoring path, and fill the cache."""
        if self.policy is None:
            self.configure_model()
        if self.models.running is None:
            itself = self._trainer is not None and self._trainer.lightning_module is self
            self.models.untouched &= itself  # a host may have changed the policy
            run.start(self._trainer, self.models, self.policy, self.reference, self.device, inside_step=inside_step)
            self.reference = self.models.frozen_reference

    def configure_optimizers(self) -> Any:
        parameters = [p for p in self.parameters() if p.requires_grad]
        return self.optimization.configure(parameters, self.learning_rate, self._trainer)

    # Saving and loading

    def save_pretrained(
        self, folder: str | os.PathLike, dtype: torch.dtype | str | None = None, merge: bool = False
    ) -> None:
        """Write the policy (or its adapter) and the tokenizer as a Hugging Face folder.

        Rank 0 writes. Under ZeRO-3 and FSDP2, all ranks must call this together.

        Args:
            folder: Where to write. An earlier export there is replaced.
            dtype: bfloat16, float16 or float32. By default the starting model's.
            merge: Merge a LoRA adapter into its model.
        """
        if self.policy is None:
            self.configure_model()
        state = self.saved_state
        origin = export.Origin(self.models.settings, state.for_card(self._arguments), state.for_export())
        export.save(Path(folder), self.policy, self.models.placement, origin, dtype=dtype, merge=merge)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **kwargs: Any,
    ) -> Self:
        """Return the checkpoint's module. A model's own code runs only with `trust_remote_code` in `model_kwargs`."""
        kwargs = overrides_of_trust(checkpoint_path, kwargs, weights_only)
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, strict, weights_only, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[saved.KEY] = self.saved_state.state_dict(self.loss, self.learning_rate, self.global_step)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self.saved_state.settings(self.hparams)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        hparams = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        self.saved_state.load_state_dict(saved.our_part(checkpoint), self.loss, hparams)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if self.policy is None:  # as after `ddp_spawn`, which would otherwise drop the trained weights in silence
            self.models.prepare(Placement())
            self.reference = self.models.load_reference() if self.models.wants_reference([]) else None
            self.policy = self.models.load_policy()
        self.models.untouched, self.objective.validated = False, []
        super()._load_from_state_dict(*args, **kwargs)

    def _set_hparams(self, hp: Any) -> None:
        """A subclass's `save_hyperparameters` adds its own arguments. Ours stay plain values, as a checkpoint needs."""
        theirs = dict(self._to_hparams_dict(hp))  # type: ignore[arg-type]
        super()._set_hparams({name: value for name, value in theirs.items() if name != "optimizer"} | self._arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with keeping_buffers(self):
            return super()._apply(fn, recurse)
