"""AlignmentModule: a policy, its reference and a loss, as a Lightning module."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Self

import lightning as L
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lit_align._checkpoint import reading as saved
from lit_align._checkpoint.trust import overrides_of_trust
from lit_align._core.batch import Batch, BatchSpec, Rows
from lit_align._core.errors import UserError
from lit_align._core.patching import patched
from lit_align._core.secrets import without_secrets
from lit_align._data.batches import collate
from lit_align._export import export
from lit_align._export.export import BestStep
from lit_align._generation import chat
from lit_align._lightning import run
from lit_align._lightning.default_rate import default_rate
from lit_align._lightning.life_cycle import LifeCycle
from lit_align._lightning.models import Models
from lit_align._lightning.optimizer import Optimization, OptimizerName, Schedule, checked_number
from lit_align._lightning.patches import trainer_setup
from lit_align._lightning.saved_state import SavedState
from lit_align._lightning.scoring import Scoring
from lit_align._lightning.served import ServedWeights
from lit_align._models.lora import as_settings
from lit_align._models.placement import Placement, back_on, keeping_buffers
from lit_align._models.settings import ModelSettings
from lit_align._models.spec import make_spec
from lit_align._objective.objective import Objective
from lit_align._objective.scores import BatchScores, predictions, sides_of
from lit_align.losses import Loss
from lit_align.losses._description import describe_loss, make_loss


class AlignmentModule(L.LightningModule):
    """A Lightning module that aligns a causal language model with preferences.

    Args:
        policy: A Hub name, a model or adapter folder, or a model object.
        reference: A name, folder or object. By default the policy as it was before step 1, frozen.
        tokenizer: A name, folder or object. By default the policy's.
        chat_template: A Jinja template, its file, its name, or a model that has it. By default the tokenizer's.
        loss: By default KTO.
        learning_rate: The peak learning rate. By default one that suits the model's size and the steps in an epoch.
        optimizer: A short name, or a class or callable, which is given `learning_rate`. By default AdamW.
        lr_scheduler: A schedule's name, or a callable that takes the optimizer. Stepped once per optimizer step.
            By default the rate warms up, and falls to 0 over the last quarter of each epoch.
        lora: peft's LoRA settings, as a mapping or a `LoraConfig`. By default on all linear layers.
        quantize: Load the frozen base through bitsandbytes. Needs LoRA.
        cache_reference: Score the reference first, store the scores for later runs, and free it.
        gradient_checkpointing: Recompute activations in backward, to save memory. A share such as 0.5 does so for
            that share of the layers. "offload" also moves each layer's input to the host.
        model_kwargs: Passed to `from_pretrained`.
        chat_template_kwargs: Passed to the chat template. A row's column of that name goes over it.
        processor_kwargs: Passed to the processor of a model that takes images.
        compile: Compile the model's repeated parts.
        warmup: Steps of warm-up, or a share of the run when below 1.
        weight_decay: Of the default optimizer, or of one that is given by its short name.
        lr_floor: The share of the peak rate on which the linear and cosine schedules end.
        anchor: The weight of the term that holds the policy to its reference on the log's tokens. 0 gives the paper's
            loss. By default 0.006, less where `beta` is below 0.1, and 0 for a loss with no reference or a subclass's
            `compute_loss`.
    """

    def __init__(
        self,
        policy: str | os.PathLike | nn.Module,
        *,
        reference: str | os.PathLike | nn.Module | None = None,
        tokenizer: Any = None,
        chat_template: str | None = None,
        loss: Loss | None = None,
        learning_rate: float | None = None,
        optimizer: OptimizerName | Callable[[Iterable], Optimizer] | None = None,
        lr_scheduler: Schedule | Callable[[Optimizer], LRScheduler] | None = None,
        lora: dict[str, Any] | None = None,
        quantize: Literal["4bit", "8bit"] | None = None,
        cache_reference: bool = False,
        gradient_checkpointing: bool | float | Literal["offload"] = False,
        model_kwargs: dict[str, Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        compile: bool = False,
        warmup: float = 10,
        weight_decay: float = 0.0,
        lr_floor: float = 0.0,
        processor_kwargs: dict[str, Any] | None = None,
        anchor: float | None = None,
    ) -> None:
        super().__init__()
        self.loss = make_loss(loss)
        if reference is not None and not self.loss.needs_reference:
            raise UserError(f"{type(self.loss).__name__} uses no reference, so drop model.reference.")
        if anchor is not None:
            anchor = checked_number("anchor", anchor)
        elif type(self).compute_loss is not AlignmentModule.compute_loss:
            anchor = 0.0  # a subclass's loss is trained on as it is
        if anchor and not self.loss.needs_reference:
            raise UserError(f"model.anchor needs a reference, and {type(self.loss).__name__} uses none. Set it to 0.")
        settings = ModelSettings(
            policy=policy,
            reference=reference,
            lora=as_settings(lora),
            quantize=quantize,
            gradient_checkpointing=gradient_checkpointing,
            given_kwargs=dict(model_kwargs or {}),
            cache_reference=cache_reference,
            tokenizer=tokenizer,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            compile=compile,
            processor_kwargs=processor_kwargs,
        )
        settings.check(Placement())
        self.policy: Any = None  # both are loaded by `configure_model`, where a strategy can shard them
        self.reference: Any = None
        self._models = Models(settings, sides_of(self.loss), needs_reference=self.loss.needs_reference)
        self._objective = Objective()
        self._optimization = Optimization(optimizer, lr_scheduler, warmup, weight_decay, lr_floor)
        self._saved_state = SavedState(self._models, self._objective, self._optimization, anchor)
        self._configured_for: Placement | None = None  # in this run
        self._scoring: Scoring | None = None  # once this run has started
        self._best: BestStep | None = None  # of the last fit
        self._anchoring = False  # while our own `compute_loss` scores a training batch
        self._has_anchored = False  # in this training step
        self._chosen_rate: float | None = None  # by the first fit or by a checkpoint, where the user names none
        self._arguments = without_secrets(settings.plain()) | {
            "loss": without_secrets(describe_loss(self.loss)),
            "learning_rate": None if learning_rate is None else checked_number("learning_rate", learning_rate),
            "anchor": anchor,
            "lr_scheduler": None if callable(lr_scheduler) else lr_scheduler,
            **self._optimization.plain(),
        }
        self.save_hyperparameters(self._arguments)
        self._saved_state.hook_into(self)

    @property
    def learning_rate(self) -> float:
        """The peak learning rate: the user's, or else the one that was chosen for the job."""
        if (rate := self._known_rate()) is not None:
            return rate
        fitting = self._trainer is not None and self._trainer.state.fn == "fit"
        data = run.prepared_data(self._trainer) if fitting else None
        rate = default_rate(self._models.settings, self.policy, data.epoch_steps() if data else None)
        if fitting:
            self._chosen_rate = rate
        return rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.hparams["learning_rate"] = self._arguments["learning_rate"] = checked_number("learning_rate", value)

    def _known_rate(self) -> float | None:
        given = self.hparams["learning_rate"]
        return self._chosen_rate if given is None else given

    @cached_property
    def batch_spec(self) -> BatchSpec:
        """What the DataModule needs to know. It loads no weights."""
        return replace(make_spec(self._models.settings, self.loss), anchored=self._anchor > 0)

    @property
    def tokenizer(self) -> Any:
        return self.batch_spec.tokenizer

    def _present_settings(self) -> dict[str, Any]:
        """Return the hyperparameters, with the loss as it is now. Its attributes may have been set since."""
        present = {"loss": without_secrets(describe_loss(self.loss)), "learning_rate": self._known_rate()}
        return {**self.hparams, **present, "anchor": self._anchor}

    @property
    def _anchor(self) -> float:
        """The anchor's weight."""
        return self._saved_state.anchor(self.loss)

    @property
    def _step(self) -> int | None:
        return self._trainer.global_step if self._trainer else None

    # A training step, from the top

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        self._has_anchored = False
        loss = self.compute_loss(batch)
        if self._anchor and self.training and not self._has_anchored:
            raise UserError("model.anchor is added by the parent's compute_loss. Call that in yours, or set it to 0.")
        return self._objective.checked(loss)

    def compute_loss(self, batch: Batch) -> Tensor:
        """The batch's loss, weighted so that its mean over ranks and micro-steps is the mean over rows.

        In training it includes the anchor. All ranks must call it together. Override it to train on another loss.
        """
        training, anchor = self.training and torch.is_grad_enabled(), self._anchor
        with patched(self, "_anchoring", training and anchor > 0):
            scores = self.score(batch)
        self._has_anchored = True
        ranks = len(batch.micro_step.rows_by_rank) if batch.micro_step else self._models.placement.world_size
        return self._objective.loss(
            self.loss, scores, batch.micro_step, ranks, training=training, step=self._step, anchor_weight=anchor
        )

    def score(self, batch: Batch) -> BatchScores:
        """The batch's `Scores` by name: `chosen` and `rejected`, or `replies` with the bool tensor `desirable`.

        All ranks must call it together.
        """
        run.check_batch(self._trainer, batch)
        scoring = self._start_scoring(inside_step=True)
        training = self.training and torch.is_grad_enabled()
        evaluating = self._trainer is not None and self._trainer.state.stage not in (None, "train")
        complete = batch if batch.micro_step else collate.complete(batch, self.loss, self.policy)
        rows = complete.rows
        if training:
            rows = self._objective.baseline.thin_partners(self.loss, complete, self._step, anchored=self._anchoring)
        unrated = run.unrated_turns(self._trainer, batch) if self._anchoring else None
        with self._models.as_served(self.policy, trained=self._objective.trained) if evaluating else nullcontext():
            scores = scoring.score(batch, rows, unrated)
        if training:
            self._best = None
            self._objective.note_training(batch, rows, scores)
        return scores

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Callbacks get the batch's scores as `outputs`."""
        scores = self.score(batch)
        last_row = len(collate.as_examples(batch.rows[-1:], self.loss))
        self._objective.evaluations.add(dataloader_idx, batch, scores, last_row)
        return scores

    test_step = validation_step

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> list[dict[str, Any]]:
        """Return one record for each row, with its scores, its place in the source and its texts."""
        records = predictions(self.loss, self.score(batch), batch.index)
        return run.with_sources(self._trainer, batch, records)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.policy is None:
            self.configure_model()
        return self.policy(*args, **kwargs)

    def generate(
        self, prompts: Sequence[str | list[dict[str, Any]]], max_new_tokens: int = 256, temperature: float = 0
    ) -> list[str]:
        """Return the policy's reply to each prompt. Under ZeRO-3 and FSDP2, all ranks must call this together.

        Args:
            prompts: Each is text or a list of turns. It goes through the chat template as in training.
            max_new_tokens: The longest reply.
            temperature: 0 takes the likeliest token each time. Above 0, replies are sampled with torch's seed.
        """
        if self.policy is None:
            self.configure_model()
        data = getattr(run.prepared_data(self._trainer), "settings", None)
        placement = self._models.placement
        precision = self._trainer.precision_plugin.forward_context() if self._trainer else nullcontext()
        with back_on(placement, self.policy), ServedWeights(self.policy, placement.compute_dtype).applied(), precision:
            return chat.reply(self.policy, placement, self.batch_spec, data, prompts, max_new_tokens, temperature)

    # Before the first step

    def prepare_data(self) -> None:
        # Once per machine, while the other ranks wait with no time limit.
        if self.policy is None:
            self._models.download(Placement.of(self._trainer))

    def configure_model(self) -> None:
        """Load the policy and the reference, and place them for the Trainer. Calling it again changes nothing."""
        trainer = self._trainer
        if trainer is not None:
            start = partial(self._start_scoring, inside_step=False)
            parts = self._models, self._objective, self._optimization, self._saved_state
            LifeCycle(self, *parts, begin_run=self._begin_run, start_scoring=start).install(trainer)
        placement = Placement.of(trainer)
        if placement != self._configured_for or self.policy is None:
            self._load_models(placement, run.splits(trainer))
            self._configured_for = placement

    def _load_models(self, placement: Placement, splits: list[Rows]) -> None:
        self._scoring = None
        self._models.prepare(placement)
        policy, self.reference = self._models.load(self.policy, self.reference, splits)
        self.policy = policy

    def _begin_run(self) -> None:
        """Forget what the last run loaded, placed and validated."""
        self._configured_for = None
        self._scoring = None
        self._models.note_possible_changes()
        self._objective.evaluations.forget()

    def _start_scoring(self, *, inside_step: bool) -> Scoring:
        """Return what scores this run's batches. The first call chooses the scoring path and fills the cache."""
        if self.policy is None:
            self.configure_model()
        trainer = self._trainer if self._trainer and self._trainer.state.stage else None  # one that is running
        if self._scoring and not (trainer or self._models.placement.sharded or self._scoring.scorer.suits(self.policy)):
            self._scoring = None
            self._models.reference.forget_scores()
        if self._scoring is None:
            self._scoring = run.start(trainer, self._models, self, inside_step=inside_step, anchored=self._anchor > 0)
        return self._scoring

    def configure_optimizers(self) -> Any:
        parameters = [p for p in self.parameters() if p.requires_grad]
        return self._optimization.configure(parameters, self.learning_rate, self._trainer)

    # Saving and loading

    def save_pretrained(
        self, folder: str | os.PathLike, dtype: torch.dtype | str | None = None, merge: bool = False
    ) -> None:
        """Write the policy (or its adapter) and the tokenizer as a Hugging Face folder.

        After a fit with `KeepBest` that is the best step, until the weights change again.
        Rank 0 writes. Under ZeRO-3 and FSDP2, all ranks must call this together.

        Args:
            folder: Where to write. An earlier export there is replaced.
            dtype: bfloat16, float16 or float32. By default the starting model's.
            merge: Merge a LoRA adapter into its model.
        """
        if self.policy is None:
            self.configure_model()
        if self._best and self._best.stands_for(self.policy):
            if self._models.placement.rank == 0:
                self._best.export(folder, dtype, merge=merge)
            return
        state = self._saved_state
        origin = export.Origin(self._models.settings, state.for_card(self._present_settings()), state.for_export())
        export.save(folder, self.policy, self._models.placement, origin, dtype=dtype, merge=merge)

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
        checkpoint[saved.KEY] = self._saved_state.state_dict(self.loss, self.learning_rate, self.global_step)
        checkpoint[self.CHECKPOINT_HYPER_PARAMS_KEY] = self._saved_state.settings(self._present_settings())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        hparams = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        self._saved_state.load_state_dict(saved.our_part(checkpoint), self.loss, hparams)
        self._chosen_rate = hparams.get("learning_rate")

    # For lit_align's own callbacks and commands. These are no part of the public interface.

    def run_state(self) -> run.RunState:
        """Return what the module is and has done so far."""
        return run.RunState(
            settings=self._models.settings,
            placement=self._models.placement,
            trained=self._objective.trained,
            trained_with=self._saved_state.settings(self._present_settings()),
            anchor=self._anchor,
            hold_out=self._saved_state.hold_out,
            validation=self._objective.evaluations.latest,
            reference_changed=self._models.reference.changed,
            scoring_path=str(self._scoring.scorer) if self._scoring else None,
            load_start=partial(self._models.whole_start, self.policy),
        )

    def note_best_step(self, best: BestStep) -> None:
        """Have `save_pretrained` write this step."""
        self._best = best

    def expect_checkpoint(self, path: Path, weights_only: bool | None, *, take_weights: bool) -> None:
        """Use the Hub commits that a checkpoint's run started from, and with `take_weights` its weights too."""
        self._models.expect_checkpoint(path, weights_only, take_weights=take_weights)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if self.policy is None:  # as after `ddp_spawn`, which would otherwise drop the trained weights in silence
            self._load_models(Placement(), [])
        self._saved_state.note_load(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "trainer" and isinstance(value, L.Trainer):  # no hook runs on all ranks before callbacks are set up
            trainer_setup.adapt(value)

    def _set_hparams(self, hp: Any) -> None:
        """A subclass's `save_hyperparameters` adds its own arguments. Ours stay plain values, as a checkpoint needs."""
        super()._set_hparams(hp)
        self.hparams.pop("optimizer", None)
        self.hparams.update(self._arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with keeping_buffers(self):
            return super()._apply(fn, recurse)
