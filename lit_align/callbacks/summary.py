"""Say what is about to run, from what is really there."""

from collections.abc import Iterator
from typing import Any

import lightning as L

from lit_align import _deepspeed
from lit_align._models.sharding import size
from lit_align._run import run_folder
from lit_align.callbacks._common import alignment_module


class Summary(L.Callback):
    """Before step 1, prints the data, the batch, the models, the strategy and the run folder."""

    def on_train_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        module, folder = alignment_module(pl_module), run_folder(trainer)
        module._start(inside_step=False)
        parameters = list(module.policy.parameters())
        trainable = sum(size(p) for p in parameters if p.requires_grad)
        lines = [
            ("policy", module.hparams["policy"] or type(module.policy).__name__),
            ("trainable", f"{trainable:,} of {sum(map(size, parameters)):,} parameters"),
            ("reference", module._pair.whereabouts()),
            ("loss", f"{module.loss!r}, learning rate {module.learning_rate:g}"),
            *_data(trainer, module.loss),
            ("strategy", _strategy(trainer, module._pair.placement)),
            ("scoring", str(module._pair.scorer)),
            ("precision", trainer.precision),
            ("run folder", folder),
        ]
        if trainer.ckpt_path:
            lines.append(("resuming", f"after step {trainer.global_step}, from {trainer.ckpt_path}"))
        if trainer.is_global_zero:
            print("\n".join(f"{name:<11}{text}" for name, text in lines), flush=True)


def _data(trainer: L.Trainer, loss: Any) -> Iterator[tuple[str, str]]:
    sampler = getattr(trainer.train_dataloader, "sampler", None)
    if not hasattr(sampler, "shuffler"):
        return
    assert sampler is not None
    splits = getattr(trainer.datamodule, "splits", None) or {"train": sampler.split}  # type: ignore[attr-defined]
    paired = alignment_module(trainer.lightning_module).batch_spec.paired
    for name, split in splits.items():
        good = int(split.desirable.sum())
        yield name, f"{good:,} pairs" if paired else f"{good:,} desirable, {len(split) - good:,} undesirable"
        yield from (("", note) for note in split.notes)
    if not paired:
        good = int(sampler.split.desirable.sum())
        yield "balance", _balance(sampler.shuffler.balance, good, len(sampler.split) - good, loss)
    layout = sampler.layout
    yield (
        "batch",
        f"effective batch {layout.window} = {layout.batch_size} per device x {layout.world_size} devices x "
        f"{layout.accumulation} accumulation; {len(sampler) // layout.accumulation:,} steps an epoch",
    )


def _balance(mode: str, good: int, bad: int, loss: Any) -> str:
    if mode == "none":
        if not (good and bad and getattr(loss, "undesirable_weight", 0)):
            return "none: each row once an epoch"
        even = loss.undesirable_weight * bad / good
        return (
            f"none: each row once an epoch. The KTO paper advises a desirable_weight of {even:.3g} to "
            f"{even * 4 / 3:.3g} here; it is {loss.desirable_weight:g}"
        )
    (few, smaller), (many, larger) = sorted([(good, "desirable"), (bad, "undesirable")])
    if few == many:
        return f"{mode}: the labels are even, so no row repeats"
    if mode == "oversample":
        return f"oversample: each {smaller} row repeats {many / few:.3g} times an epoch"
    return f"undersample: an epoch takes the next {few:,} of the {many:,} {larger} rows, and no row repeats"


def _strategy(trainer: L.Trainer, placement: Any) -> str:
    devices = f"{trainer.world_size} x {placement.device.type}"
    if strategy := _deepspeed.strategy_of(trainer):
        engine = strategy.deepspeed_engine
        offload = ", optimizer offloaded" if engine.zero_use_cpu_optimizer() else ""
        return (
            f"DeepSpeed ZeRO stage {int(engine.zero_optimization_stage())}{offload}, as the engine reports; {devices}"
        )
    name = "FSDP2" if placement.fsdp else type(trainer.strategy).__name__.removesuffix("Strategy")
    return f"{'one process' if name == 'SingleDevice' else name}; {devices}"
