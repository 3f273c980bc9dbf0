"""The optimizer that the user names: by a short name, a class or a callable."""

import copy
import importlib
import inspect
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lit_align._core.errors import UserError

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
