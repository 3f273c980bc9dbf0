"""Fits a checkpoint's weights to a model, whatever names its release gave them."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from lit_align._checkpoint.format import KEY
from lit_align._core.errors import UserError
from lit_align._models import sharding, towers


def matched(model: nn.Module, readers: Mapping[str, Callable[[], Tensor]]) -> dict[str, Callable[[], Tensor]]:
    """Return a checkpoint's weights by the model's names. They must cover all that trains."""
    targets = sharding.tensors(model)
    found = {name: readers[stored] for name, stored in current_names(model, list(readers)).items()}
    covered = {id(targets[name]) for name in found.keys() & targets.keys()}
    missing = [name for name, p in model.named_parameters() if p.requires_grad and id(p) not in covered]
    if strays := missing + sorted(found.keys() - targets.keys()):
        raise UserError(f"The checkpoint does not fit this model and its LoRA settings: see {strays[0]}.")
    return found


def load_weights(model: nn.Module, readers: Mapping[str, Callable[[], Tensor]]) -> None:
    """Copy a checkpoint's weights into a plain or ZeRO-3 model, one at a time."""
    targets = sharding.tensors(model)
    for name, read in matched(model, readers).items():
        sharding.copy_into(targets[name], read())


def current_names(model: nn.Module, stored: list[str]) -> dict[str, str]:
    """Return a checkpoint's names by those that the model has for them.

    Earlier releases also put LoRA on towers. No gradient reached it, so it adds nothing and is left out.
    """
    frozen = towers.names(model)
    if not frozen:
        return {name: name for name in stored}
    known, translate = model.state_dict(keep_vars=True), towers.TextOnlyNames(model)
    kept = [name for name in stored if name in known or not towers.inside(name, frozen)]
    return {name if name in known else translate(name): name for name in kept}


def accept_stored_names(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Apply `current_names`, as a hook before `load_state_dict`."""
    stored = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
    state |= {prefix + name: stored[old] for name, old in current_names(model, list(stored)).items()}


def drop_towers_from_optimizers(checkpoint: dict[str, Any], module: nn.Module) -> None:
    """Remove the towers that earlier releases gave to the optimizer. It never got any state for them."""
    if checkpoint[KEY]["towers_frozen"] or not towers.names(module.policy):
        return
    trainable = sum(parameter.requires_grad for parameter in module.parameters())
    for state in checkpoint.get("optimizer_states", []):
        group, *others = state["param_groups"]
        if not others and len(group["params"]) > trainable:
            group["params"] = sorted(state["state"]) or group["params"][:trainable]
