"""The optimizer and its schedule."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from lit_align._errors import UserError

Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine"]

# A fixed number, so that a run which is resumed with more steps is still the same run.
WARMUP_STEPS = 10


def make_optimizer(factory: Callable | None, parameters: list[nn.Parameter], learning_rate: float) -> Optimizer:
    if not parameters:
        raise UserError("Nothing is trainable: every parameter of the policy is frozen. Unfreeze some, or add LoRA.")
    if factory is None:
        fused = all(p.device.type in ("cpu", "cuda") for p in parameters)
        optimizer = torch.optim.AdamW(parameters, lr=learning_rate, weight_decay=0.0, fused=fused)
        # Let the loss scaler unscale as usual: Lightning refuses to clip for an optimizer that does it itself.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]
        return optimizer
    takes_lr = "lr" in inspect.signature(factory).parameters
    optimizer = factory(parameters, lr=learning_rate) if takes_lr else factory(parameters)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    return optimizer


def make_scheduler(schedule: Any, optimizer: Optimizer, total_steps: Callable[[], float]) -> Any:
    if callable(schedule):
        return schedule(optimizer)
    name = schedule or "constant_with_warmup"
    total = total_steps() if name in ("linear", "cosine") else 0
    if math.isinf(total) or total < 0:
        raise UserError(f"The {name} schedule needs an end: set trainer.max_steps or trainer.max_epochs.")
    return LambdaLR(optimizer, partial(_factor, name, total))


def check_schedule(schedule: Any) -> None:
    if not (schedule is None or callable(schedule) or schedule in get_args(Schedule)):
        raise UserError(f"model.lr_scheduler must be a callable or one of {', '.join(get_args(Schedule))}.")


def _factor(name: str, total: float, step: int) -> float:
    warmup = 0 if name == "constant" else WARMUP_STEPS
    if step < warmup:
        return (step + 1) / warmup
    if name.startswith("constant"):
        return 1.0
    progress = min(1.0, (step - warmup) / max(1, total - warmup))
    return 1 - progress if name == "linear" else (1 + math.cos(math.pi * progress)) / 2


def describe(optimizer: Optimizer, scheduler: Any, schedule: Any) -> dict[str, str]:
    """What a resumed run must share with its checkpoint, since restoring their state would undo any change."""
    speed_only = ("lr", "fused", "foreach", "capturable")
    settings = {key: value for key, value in sorted(optimizer.defaults.items()) if key not in speed_only}
    if callable(schedule):
        simple = {k: v for k, v in vars(scheduler).items() if isinstance(v, int | float | str) and k[0] != "_"}
        schedule = f"{type(scheduler).__name__} {simple}"
    return {"optimizer": f"{type(optimizer).__name__} {settings}", "lr_scheduler": schedule or "constant_with_warmup"}


def rescale(optimizer: Optimizer, schedulers: list[Any], factor: float) -> None:
    """Apply a new learning rate to restored state."""
    for group in optimizer.param_groups:
        for key in group.keys() & {"lr", "initial_lr"}:
            group[key] *= factor
    for scheduler in schedulers:
        for name in vars(scheduler).keys() & {"base_lrs", "_last_lr", "max_lrs"}:
            setattr(scheduler, name, [rate * factor for rate in getattr(scheduler, name)])
        schedulers.extend(getattr(scheduler, "_schedulers", []))  # those that it chains
