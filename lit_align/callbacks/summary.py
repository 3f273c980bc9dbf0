"""Say what is about to run, from what is really there."""

import math
from collections.abc import Iterator

import lightning as L
import numpy as np

from lit_align._core.errors import visible
from lit_align._data.batches.loader import TrainLoader
from lit_align._data.batches.sampler import MOST_REPEATS, StepSampler
from lit_align._data.prepare import judged_splits, unseen_prompts
from lit_align._lightning.order import Slot
from lit_align._lightning.patches import deepspeed
from lit_align._lightning.patches.accumulation import optimizer_steps
from lit_align._lightning.patches.fit_loop import stopped_early
from lit_align._lightning.run_folder import run_folder
from lit_align._models.placement import Placement
from lit_align._models.sharding import size
from lit_align.callbacks._common import alignment_module, our_data, splits_of
from lit_align.callbacks.keep_best import KeepBest
from lit_align.losses import Loss, PairedLoss
from lit_align.module import AlignmentModule


class Summary(L.Callback):
    """A callback that prints, before step 1, the data, the batch, the models, the strategy and the run folder."""

    slot = Slot.SET_UP

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._began = False

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if not self._began and trainer.ckpt_path and trainer.is_global_zero:
            cause = "EarlyStopping ended it" if stopped_early(trainer) else "it has reached its limit"
            print(f"Nothing to train: the run stands after step {trainer.global_step}, and {cause}.", flush=True)

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        module, folder = alignment_module(pl_module), run_folder(trainer)
        self._began = True
        state = module.run_state()
        parameters = list(module.policy.parameters())
        trainable = sum(size(p) for p in parameters if p.requires_grad)
        lines = [
            ("policy", module.hparams["policy"] or type(module.policy).__name__),
            ("trainable", f"{trainable:,} of {sum(map(size, parameters)):,} parameters"),
            ("reference", _reference(module)),
            ("loss", f"{module.loss!r}, learning rate {module.learning_rate:g}"),
            ("anchor", _anchor(trainer, state.anchor)),
            *_data(trainer, module.loss),
            *_plan(trainer),
            ("strategy", _strategy(trainer, state.placement)),
            ("scoring", state.scoring_path),
            ("precision", trainer.precision),
            ("run folder", visible(folder)),
        ]
        if trainer.ckpt_path:
            lines.append(("resuming", f"after step {trainer.global_step}, from {trainer.ckpt_path}"))
        if trainer.is_global_zero:
            print("\n".join(f"{name:<10} {visible(text)}" for name, text in lines), flush=True)


def _anchor(trainer: L.Trainer, weight: float) -> str:
    if not weight:
        return "none"
    data = our_data(trainer)
    unrated = len(data.anchors() or ()) if data else 0
    return f"{weight:g}, on the rated replies and {unrated:,} unrated turns"


def _reference(module: AlignmentModule) -> str:
    state = module.run_state()
    settings = state.settings
    if not module.loss.needs_reference:
        return "none: this loss needs no reference"
    if settings.reference is None and settings.adapted:
        adapter = "its starting adapter" if settings.starts_from_adapter else "its adapter off"
        return f"the policy with {adapter}" + ("; scores are cached" if settings.cache_reference else "")
    if module.reference is None:
        return "cached scores; no reference model in memory"
    return "a frozen copy, " + ("sharded over all devices" if state.placement.sharded else "whole on each device")


def _data(trainer: L.Trainer, loss: Loss) -> Iterator[tuple[str, str]]:
    unit = "pairs" if isinstance(loss, PairedLoss) else "replies" if loss.is_supervised else None
    for name, split in splits_of(trainer).items():
        good = int(split.desirable.sum())
        yield name, f"{good:,} {unit}" if unit else f"{good:,} desirable, {len(split) - good:,} undesirable"
        yield from (("", note) for note in split.notes)
    if not isinstance(trainer.train_dataloader, TrainLoader):
        return
    sampler = trainer.train_dataloader.sampler
    assert sampler.shuffler is not None
    if sampler.split.shares:
        yield from (("" if at else "mix", text) for at, text in enumerate(_mixture(sampler, labelled=not unit)))
    elif not unit:
        good = int(sampler.split.desirable.sum())
        yield "balance", _balance(sampler.shuffler.balance, good, len(sampler.split) - good, loss)
    yield from (("" if at else "batch", text) for at, text in enumerate(_batch(sampler)))


def _plan(trainer: L.Trainer) -> Iterator[tuple[str, str]]:
    if not (splits := splits_of(trainer)):
        return
    if 0 <= (steps := optimizer_steps(trainer)) < math.inf:
        yield "steps", f"{steps:,.0f} in all"
    picks_best = any(isinstance(callback, KeepBest) for callback in trainer.checkpoint_callbacks)
    yield "plan", f"{unseen_prompts(judged_splits(splits, picks_best=picks_best)):,} held-out prompts"


def _mixture(sampler: StepSampler, *, labelled: bool) -> Iterator[str]:
    assert sampler.shuffler is not None
    split = sampler.split
    order = sampler.shuffler.order(split, 0)
    for part, name in enumerate(split.part_names):
        drawn = order[split.part[order] == part]
        have, take = (np.bincount(split.desirable[rows], minlength=2) for rows in (split.part == part, drawn))
        seen = f"each row {take.sum() / have.sum():.3g} times"
        if labelled and sampler.shuffler.balance != "none":
            labels = ((label, word) for label, word in ((1, "desirable"), (0, "undesirable")) if have[label])
            seen = ", ".join(f"each {word} row {take[label] / have[label]:.3g} times" for label, word in labels)
        yield f"{name}: {len(drawn):,} of an epoch's {len(order):,} rows ({len(drawn) / len(order):.0%}); {seen}"


def _batch(sampler: StepSampler) -> Iterator[str]:
    layout = sampler.layout
    spread = f"{layout.world_size} devices x {layout.accumulation} accumulation"
    epoch = f"{sampler.steps:,} steps an epoch"
    if not layout.global_batch_size:
        yield f"effective batch {layout.step_rows} = {layout.batch_size} per device x {spread}; {epoch}"
        return
    yield f"effective batch {layout.step_rows}, worked out as {spread}; {epoch}"
    if layout.max_tokens:
        alone = int((sampler.split.tokens > layout.max_tokens).sum())
        longer = f"; {alone:,} longer rows go alone, the longest of {sampler.split.tokens.max():,}" if alone else ""
        yield f"at most {layout.max_tokens:,} tokens a pass{longer}"
    else:
        yield f"at most {-(-layout.step_rows // (layout.world_size * layout.accumulation))} rows a pass"


def _balance(mode: str, good: int, bad: int, loss: Loss) -> str:
    if mode == "none":
        desirable_weight, undesirable_weight = (getattr(loss, f"{un}desirable_weight", 0) for un in ("", "un"))
        if not (good and bad and undesirable_weight):
            return "none: each row once an epoch"
        even = undesirable_weight * bad / good
        return (
            f"none: each row once an epoch. The KTO paper advises a desirable_weight of {even:.3g} to "
            f"{even * 4 / 3:.3g} here; it is {desirable_weight:g}"
        )
    (few, smaller), (many, larger) = sorted([(good, "desirable"), (bad, "undesirable")])
    if few == many:
        return f"{mode}: the labels are even, so no row repeats"
    if mode == "oversample":
        return f"oversample: each {smaller} row repeats {many / few:.3g} times an epoch"
    if mode == "auto":
        taken = MOST_REPEATS * few
        return f"auto: an epoch takes each {smaller} row {MOST_REPEATS} times, and {taken:,} of the {many:,} {larger}"
    return f"undersample: an epoch takes the next {few:,} of the {many:,} {larger} rows, and no row repeats"


def _strategy(trainer: L.Trainer, placement: Placement) -> str:
    devices = f"{trainer.world_size} x {placement.device.type}"
    if strategy := deepspeed.strategy_of(trainer):
        engine = strategy.deepspeed_engine
        offload = ", optimizer offloaded" if engine.zero_use_cpu_optimizer() else ""
        return (
            f"DeepSpeed ZeRO stage {int(engine.zero_optimization_stage())}{offload}, as the engine reports; {devices}"
        )
    name = "FSDP2" if placement.fsdp else type(trainer.strategy).__name__.removesuffix("Strategy")
    return f"{'one process' if name == 'SingleDevice' else name}; {devices}"
