"""The optimizer, which the user names by a short name, a class or a callable, and its schedule."""

import copy
import importlib
import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from numbers import Real
from typing import Any, Literal, get_args

import lightning as L
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from lit_align._checkpoint.format import ModuleState
from lit_align._checkpoint.reading import check_same
from lit_align._core.batch import PreparedData
from lit_align._core.errors import UserError
from lit_align._lightning.patches import accumulation, deepspeed

Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine"]

# The default. A fixed number, so that a run which is resumed with more steps is still the same run.
WARMUP_STEPS = 10
_BY_EPOCH = "falling at each epoch's end"  # the default schedule. It too knows nothing of the run's limits
FALLING = 0.25  # the share of an epoch over which it falls to 0

OptimizerName = Literal[
    "adamw",
    "adamw_8bit",
    "paged_adamw_8bit",
    "paged_adamw_32bit",
    "adafactor",
    "adam",
    "rmsprop",
    "sgd",
    "adamw_torch",
    "adamw_torch_fused",
    "adamw_bnb_8bit",
]

_CLASSES = {
    **dict.fromkeys(("adamw", "adamw_torch", "adamw_torch_fused"), "torch.optim.AdamW"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit"), "bitsandbytes.optim.AdamW8bit"),
    "paged_adamw_8bit": "bitsandbytes.optim.PagedAdamW8bit",
    "paged_adamw_32bit": "bitsandbytes.optim.PagedAdamW32bit",
    "adafactor": "transformers.optimization.Adafactor",
    "adam": "torch.optim.Adam",
    "rmsprop": "torch.optim.RMSprop",
    "sgd": "torch.optim.SGD",
}


class Optimization:
    """Makes a module's optimizer and schedule, and keeps restored state at the rates that the user asks for now."""

    def __init__(self, factory: Any, schedule: Any, warmup: float, weight_decay: float, lr_floor: float) -> None:
        if not (schedule is None or callable(schedule) or schedule in get_args(Schedule)):
            raise UserError(f"model.lr_scheduler must be a callable or one of {', '.join(get_args(Schedule))}.")
        if not (0 <= warmup < 1 or (warmup >= 1 and float(warmup).is_integer())):
            raise UserError(
                f"model.warmup must be a whole number of steps, or a share of the run below 1, not {warmup}."
            )
        if not 0 <= lr_floor <= 1:
            raise UserError(f"model.lr_floor is a share of the peak rate, from 0 to 1, and cannot be {lr_floor}.")
        self.factory, self.schedule = checked_choice(factory), schedule
        self.warmup = int(warmup) if warmup >= 1 else float(warmup)
        self.weight_decay, self.lr_floor = checked_number("weight_decay", weight_decay), float(lr_floor)
        self.description: dict[str, Any] = {}  # of the last optimizer and schedule that were made
        self.rates: list[float] = []  # the peak rate of each group, that the optimizer's state stands at
        self._made: tuple[float, list[float]] = (0.0, [])  # the learning rate that they were made with, and the rates

    def plain(self) -> dict[str, Any]:
        """The settings that a checkpoint can recall, beside the rate and the schedule."""
        named = {"optimizer": self.factory} if isinstance(self.factory, str) else {}
        return named | {"warmup": self.warmup, "weight_decay": self.weight_decay, "lr_floor": self.lr_floor}

    def configure(self, parameters: list[nn.Parameter], learning_rate: float, trainer: L.Trainer | None) -> Any:
        """What `configure_optimizers` returns."""
        self._refuse_unused()
        optimizer = make_optimizer(self.factory, parameters, learning_rate, self.weight_decay)
        self.rates = [float(group["lr"]) for group in optimizer.param_groups]
        self._made = learning_rate, self.rates
        if trainer is not None and isinstance(self.factory, str):
            keep_embeddings_precise(optimizer, trainer.lightning_module)
        strategy = deepspeed.strategy_of(trainer)
        if strategy and self.factory == "adafactor":
            raise UserError(
                "model.optimizer adafactor needs whole matrices, which DeepSpeed flattens. Use adamw, or DDP."
            )
        if strategy and "scheduler" in strategy.config:
            return optimizer
        scheduler = self.schedule(optimizer) if callable(self.schedule) else LambdaLR(optimizer, self._factor(trainer))
        self.description = self._describe(optimizer, scheduler)
        if isinstance(scheduler, ReduceLROnPlateau):
            stepping = {"monitor": "val/loss", "strict": not _validates(trainer)}
        else:
            stepping = {"interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **stepping}}

    def begin(self, trainer: L.Trainer, learning_rate: float | None, resumed: ModuleState | None) -> None:
        """Make a resumed run keep the schedule and the rate that it had, unless the user names a `learning_rate`."""
        if resumed:
            self._resume_schedule(trainer, resumed["optimization"].get("lr_scheduler"))
            check_same(resumed["optimization"], self.description)
        if strategy := deepspeed.strategy_of(trainer):
            self._refuse_overruled(strategy.config, trainer)
        if learning_rate is not None:
            self._apply_rate(trainer, learning_rate, resumed)
        elif resumed:
            self.rates = resumed["rates"]

    def _resume_schedule(self, trainer: L.Trainer, stored: str | None) -> None:
        """Renew our schedule. DeepSpeed and FSDP2 make it before the checkpoint has said how long an epoch is."""
        if self.schedule is None and stored == "constant_with_warmup":
            self.schedule = self.description["lr_scheduler"] = stored
        for config in trainer.lr_scheduler_configs:
            factors = getattr(config.scheduler, "lr_lambdas", [])
            if factors and getattr(factors[0], "func", None) in (_factor, _factor_by_epoch):
                factors[:] = [self._factor(trainer)] * len(factors)

    def _apply_rate(self, trainer: L.Trainer, learning_rate: float, resumed: ModuleState | None) -> None:
        """Bring the optimizer to `learning_rate`, from a checkpoint's rates or after a learning-rate finder ran."""
        made_with, made = self._made if self._made[1] else (learning_rate, [learning_rate])  # or DeepSpeed made it
        found = learning_rate != made_with
        wanted = [rate * learning_rate / made_with if made_with else learning_rate for rate in made] if found else made
        before, self.rates = resumed["rates"] if resumed else made, wanted
        if before == wanted:
            return
        optimizer, schedulers = trainer.optimizers[0], [config.scheduler for config in trainer.lr_scheduler_configs]
        before, wanted = (
            rates * len(optimizer.param_groups) if len(rates) == 1 else rates for rates in (before, wanted)
        )
        if any(old == 0 != new for old, new in zip(before, wanted, strict=False)):
            raise UserError("model.learning_rate cannot change on a run that was started with 0.")
        if found and schedulers:  # the finder has set the groups' rates, and left the schedule behind
            for group, rate in zip(optimizer.param_groups, schedulers[0].get_last_lr(), strict=True):
                group["lr"] = rate
        _rescale(optimizer, schedulers, [new / old if old else 1 for old, new in zip(before, wanted, strict=False)])

    def _refuse_unused(self) -> None:
        """Refuse a setting that the schedule ignores. Only a fit does, so that such a run's checkpoint still loads."""
        if self.warmup not in (0, WARMUP_STEPS) and (callable(self.schedule) or self.schedule == "constant"):
            raise UserError(
                "model.warmup has no effect on this schedule. Set it to 0, or set model.lr_scheduler to "
                "constant_with_warmup, linear or cosine."
            )
        if self.lr_floor and self.schedule not in ("linear", "cosine"):
            raise UserError(
                "model.lr_floor has no effect on this schedule. Set it to 0, or set model.lr_scheduler to linear or "
                "cosine."
            )

    def _refuse_overruled(self, config: Mapping[str, Any], trainer: L.Trainer) -> None:
        """Refuse a setting that is ignored because the DeepSpeed config makes the optimizer or the schedule."""
        optimizer, scheduler = (config.get(name, {}).get("params", {}) for name in ("optimizer", "scheduler"))
        remedy = 'has no effect, since the DeepSpeed config has its own {}. Set {} there to "auto".'
        if "optimizer" in config and self.weight_decay not in (0, optimizer.get("weight_decay")):
            raise UserError("model.weight_decay " + remedy.format("optimizer", "its weight_decay"))
        own = config.keys() & {"optimizer", "scheduler"}
        if own and warmup_steps(self.warmup, trainer) not in (WARMUP_STEPS, scheduler.get("warmup_num_steps", 0)):
            raise UserError("model.warmup " + remedy.format(max(own), "a scheduler's warmup_num_steps"))

    def _factor(self, trainer: L.Trainer | None) -> Callable[[int], float]:
        """Return the function that gives each step its share of the peak rate."""
        if self.schedule is None:
            return partial(_factor_by_epoch, trainer, warmup_steps(self.warmup, trainer))
        name = self.schedule
        total = _run_length(trainer, f"The {name} schedule") if name in ("linear", "cosine") else 0
        warmup = 0 if name == "constant" else warmup_steps(self.warmup, trainer)
        return partial(_factor, name, warmup, total, self.lr_floor)

    def _describe(self, optimizer: Optimizer, scheduler: Any) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint, by the name of its setting."""
        speed_only = ("lr", "fused", "foreach", "capturable")
        settings = {key: value for key, value in sorted(optimizer.defaults.items()) if key not in speed_only}
        described = {"weight_decay": self.weight_decay, "optimizer": f"{type(optimizer).__name__} {settings}"}
        if callable(self.schedule):
            simple = {k: v for k, v in vars(scheduler).items() if isinstance(v, int | float | str) and k[0] != "_"}
            return described | {"lr_scheduler": f"{type(scheduler).__name__} {simple}"}
        described["lr_scheduler"] = self.schedule or _BY_EPOCH
        if self.schedule != "constant":
            described["warmup"] = self.warmup
        return described | {"lr_floor": self.lr_floor} if self.schedule in ("linear", "cosine") else described


def warmup_steps(warmup: float, trainer: L.Trainer | None) -> int:
    """Return the steps of a warm-up that is given in steps, or as a share of the run."""
    if not 0 < warmup < 1:
        return int(warmup)
    return math.ceil(round(warmup * _run_length(trainer, "A model.warmup below 1"), 6))


def checked_number(setting: str, value: float) -> float:
    """Return a rate, a decay or a weight as a plain number, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= value < math.inf:
        raise UserError(f"model.{setting} must be a finite number of 0 or more, not {value!r}.")
    return float(value)


def _validates(trainer: L.Trainer | None) -> bool:
    """Return whether a validation loss will come, though perhaps not in the first epoch."""
    data = getattr(trainer, "datamodule", None)
    has_rows = isinstance(data, PreparedData) and any(name.startswith("val") for name in data.splits)
    return trainer is not None and has_rows and trainer.enable_validation


def _run_length(trainer: L.Trainer | None, what: str) -> float:
    total = accumulation.optimizer_steps(trainer) if trainer else math.inf
    if math.isinf(total) or total < 0:
        raise UserError(f"{what} needs an end: set trainer.max_steps or trainer.max_epochs.")
    return total


def _factor_by_epoch(trainer: L.Trainer | None, warmup: int, step: int) -> float:
    """Return 1, or less during the warm-up and the end of each epoch."""
    left = 1.0
    if trainer and step and not trainer.is_last_batch:
        left -= (trainer.fit_loop.batch_idx + 1) % trainer.num_training_batches / trainer.num_training_batches
    return min(1.0, left / FALLING, (step + 1) / max(warmup, 1))


def _factor(name: str, warmup: int, total: float, floor: float, step: int) -> float:
    if step < warmup:
        return (step + 1) / warmup
    if name.startswith("constant"):
        return 1.0
    progress = min(1.0, (step - warmup) / max(1, total - warmup))
    return floor + (1 - floor) * (1 - progress if name == "linear" else (1 + math.cos(math.pi * progress)) / 2)


def _rescale(optimizer: Optimizer, schedulers: list[Any], factors: list[float]) -> None:
    for group, factor in zip(optimizer.param_groups, factors, strict=False):
        for key in group.keys() & {"lr", "initial_lr"}:
            group[key] *= factor
    for scheduler in schedulers:
        for name in vars(scheduler).keys() & {"base_lrs", "_last_lr", "max_lrs"}:
            rates = getattr(scheduler, name)
            setattr(scheduler, name, [rate * factor for rate, factor in zip(rates, factors, strict=False)])
        schedulers.extend(getattr(scheduler, "_schedulers", []))  # those that it chains


def checked_choice(given: Any) -> str | Callable | None:
    """`model.optimizer`, with a name in lower case."""
    if given is None or callable(given):
        return given
    name = str(given).lower()
    if name not in _CLASSES:
        raise UserError(f"model.optimizer must be a class, a callable or one of {', '.join(_CLASSES)}, not {given!r}.")
    if _CLASSES[name].startswith("bitsandbytes") and find_spec("bitsandbytes") is None:
        raise UserError(f"model.optimizer {name} needs bitsandbytes: pip install bitsandbytes")
    return name


def make_optimizer(
    choice: str | Callable | None, parameters: list[nn.Parameter], learning_rate: float, weight_decay: float
) -> Optimizer:
    if not parameters:
        raise UserError("Nothing is trainable: every parameter of the policy is frozen. Unfreeze some, or add LoRA.")
    factory = choice if callable(choice) else _named(choice or "adamw", parameters, weight_decay)
    takes_lr = "lr" in inspect.signature(factory).parameters
    optimizer = factory(parameters, lr=learning_rate) if takes_lr else factory(parameters)
    if len({float(group["lr"]) for group in optimizer.param_groups}) == 1:  # groups with rates of their own keep them
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
    if callable(choice):
        _settle_decay(optimizer, weight_decay, stated="weight_decay" in getattr(choice, "keywords", ()))
    # Let the loss scaler unscale as usual: Lightning refuses to clip for a fused optimizer, which does it itself.
    optimizer._step_supports_amp_scaling = False  # noqa: SLF001  torch has no public switch
    return optimizer


def keep_embeddings_precise(optimizer: Optimizer, model: nn.Module) -> None:
    """Keep the state of embeddings in 32 bits, as transformers does: their sparse gradients are unstable in 8."""
    if shared := getattr(optimizer, "mng", None):  # bitsandbytes' exceptions, which a whole process shares
        own = vars(optimizer)["mng"] = copy.copy(shared)
        own.initialize()
        own.override_config([m.weight for m in model.modules() if isinstance(m, nn.Embedding)], "optim_bits", 32)


def _named(name: str, parameters: list[nn.Parameter], weight_decay: float) -> Callable:
    home, _, kind = _CLASSES[name].rpartition(".")
    if home != "torch.optim" and any(isinstance(p, DTensor) for p in parameters):
        raise UserError(f"model.optimizer {name} cannot update weights that FSDP2 has sharded. Use adamw, or DDP.")
    options = {
        "AdamW": {"fused": all(p.device.type in ("cpu", "cuda") for p in parameters)},
        "Adafactor": {"scale_parameter": False, "relative_step": False},  # or it would choose its own rate
    }
    return partial(getattr(importlib.import_module(home), kind), weight_decay=weight_decay, **options.get(kind, {}))


def _settle_decay(optimizer: Optimizer, wanted: float, *, stated: bool) -> None:
    """A class has a weight decay of its own: AdamW's is 0.01, where the default optimizer has none."""
    kind, groups = type(optimizer), optimizer.param_groups
    decays = {group.get("weight_decay") for group in groups}
    argument = inspect.signature(kind).parameters.get("weight_decay")
    left_alone = argument is not None and decays == {argument.default} and not stated
    if wanted and left_alone:
        for settings in (optimizer.defaults, *groups):
            settings["weight_decay"] = wanted
    elif wanted and wanted not in decays:
        raise UserError(f"model.weight_decay is {wanted}, but model.optimizer has its own. Set it in one place.")
    elif not wanted and left_alone and (decay := decays.pop()):
        rank_zero_warn(
            f"model.optimizer is {kind.__name__} with that class's weight decay of {decay}, where the default "
            f"optimizer has none. Set model.weight_decay: {decay} to keep it, or give the optimizer weight_decay: 0."
        )
