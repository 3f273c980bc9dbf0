"""Telling a Trainer the accumulation that was worked out, and restating the settings that count its batches."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import lightning as L
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lit_align._core.errors import UserError

# The first epochs are always checked, so that a short run and its longer continuation make the same passes.
FEWEST_EPOCHS, MOST_EPOCHS, MOST_ROWS = 3, 100, 3_000_000

# By Trainer and setting: the user's value, and the one that took its place.
_replaced: WeakKeyDictionary[L.Trainer, dict[str, tuple[Any, Any]]] = WeakKeyDictionary()


def epochs_to_check(trainer: L.Trainer | None, rows: int, steps: int) -> int:
    """How many epochs of that size to hold against the token budget before the run: all, unless there are very many."""
    if trainer is None:
        return FEWEST_EPOCHS
    return max(FEWEST_EPOCHS, epochs_to_train(trainer, rows, steps))


def epochs_to_train(trainer: L.Trainer, rows: int, steps: int) -> int:
    """Return how many epochs of that size the Trainer will begin, up to a number that is quick to plan."""
    limits = [MOST_EPOCHS, MOST_ROWS // rows]
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        limits.append(trainer.max_epochs)
    if trainer.max_steps >= 0 and trainer.limit_train_batches:
        steps = min(steps, _in_steps(trainer.limit_train_batches, steps, trainer))
        limits.append(-(-trainer.max_steps // steps))
    return min(limits)


def optimizer_steps(trainer: L.Trainer) -> float:
    """Return the optimizer steps of the whole run. Lightning's estimate ignores a schedule of the accumulation."""
    estimate = trainer.estimated_stepping_batches
    schedules = _schedules(trainer)
    batches = trainer.num_training_batches
    if not schedules or trainer.max_epochs is None or trainer.max_epochs < 0 or math.isinf(batches):
        return estimate
    total = sum(math.ceil(batches / schedules[0].get_accumulate_grad_batches(i)) for i in range(trainer.max_epochs))
    return min(total, trainer.max_steps) if trainer.max_steps >= 0 else total


def is_open(trainer: L.Trainer) -> bool:
    """Return whether nobody has set the accumulation, and the step is ours, so that more passes change no result."""
    module = trainer.lightning_module
    trains_as_we_do = type(module).training_step.__module__.startswith("lit_align.") and module.automatic_optimization
    is_debugging = trainer.fast_dev_run or trainer.overfit_batches  # type: ignore[attr-defined]
    is_set = trainer.accumulate_grad_batches != 1 or _schedules(trainer)
    return trains_as_we_do and not (is_set or is_debugging)


def _schedules(trainer: L.Trainer) -> list[GradientAccumulationScheduler]:
    return [each for each in trainer.callbacks if isinstance(each, GradientAccumulationScheduler)]  # type: ignore[attr-defined]


def apply_to_trainer(trainer: L.Trainer, count: int, steps: int, *, may_differ: bool) -> None:
    """Have the Trainer accumulate `count` micro-steps, and restate its batch counts for an epoch of `steps`.

    Under a token budget alone the Trainer's own accumulation only sized the step, so the new one `may_differ`.
    """
    given = trainer.accumulate_grad_batches
    key = "data.max_tokens" if may_differ else "data.global_batch_size"
    if given not in (1, count) and not may_differ:
        raise UserError(
            f"{key} works out at {count} micro-steps a step here, and "
            f"trainer.accumulate_grad_batches is {given}. Leave the accumulation out, or set {key} to null."
        )
    if _schedules(trainer):
        raise UserError(f"{key} fixes the accumulation, and a GradientAccumulationScheduler changes it. Drop one.")
    if count > 1 and not trainer.lightning_module.automatic_optimization:
        raise UserError(
            f"{key} needs {count} micro-steps a step here, and Lightning accumulates none under manual optimization. "
            "Use data.batch_size alone."
        )
    values = {"accumulate_grad_batches": count}
    if (limit := trainer.limit_train_batches) and not _is_all(limit):
        steps = min(steps, _in_steps(limit, steps, trainer))
        values["limit_train_batches"] = steps * count
    if isinstance(interval := trainer.val_check_interval, int | float) and interval and not _is_all(interval):
        values["val_check_interval"] = _in_steps(interval, steps, trainer) * count
    _replaced[trainer] = {name: (getattr(trainer, name), value) for name, value in values.items()}
    vars(trainer).update(values)


def restore(trainer: L.Trainer) -> None:
    """Undo what an earlier fit imposed, where the user has not changed it since."""
    for name, (theirs, ours) in _replaced.pop(trainer, {}).items():
        if getattr(trainer, name) == ours:
            setattr(trainer, name, theirs)


def as_given(trainer: L.Trainer, name: str) -> Any:
    """A Trainer's setting as the user gave it."""
    return _replaced.get(trainer, {}).get(name, [getattr(trainer, name)])[0]


def _is_all(batches: float) -> bool:
    return isinstance(batches, float) and batches == 1


def _in_steps(batches: float, steps: int, trainer: L.Trainer) -> int:
    """A share of an epoch of `steps`, or a count of the batches that the user had in mind, as whole steps."""
    return max(1, int(batches * steps) if isinstance(batches, float) else batches // trainer.accumulate_grad_batches)
