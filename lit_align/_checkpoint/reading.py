"""Reads any strategy's checkpoint in one plain process, and fits its weights to a model, whatever their old names."""

import contextlib
import io
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lit_align._checkpoint import in_bucket
from lit_align._checkpoint.format import KEY, ModuleState
from lit_align._checkpoint.trust import known_classes_only, without_trust
from lit_align._checkpoint.upgrade import upgrade
from lit_align._core.errors import UserError
from lit_align._models import sharding, towers
from lit_align._models.settings import ModelSettings


class DamagedCheckpoint(UserError):
    """A checkpoint whose files are cut short, missing or unreadable."""


def our_part(checkpoint: dict[str, Any]) -> ModuleState:
    """Return the module's state, after bringing the whole checkpoint to today's format."""
    upgrade(checkpoint)
    return checkpoint[KEY]


def check_models(saved: ModuleState, settings: ModelSettings, fingerprints: Mapping[str, str]) -> None:
    """Refuse other starting models than those of the checkpoint's run."""
    for name, fingerprint in fingerprints.items():
        if saved["fingerprints"][name] != fingerprint:
            raise UserError(
                f"The {name} is not the one that the checkpoint's run started with: its weights or config have "
                f"changed. Give the original as model.{name}, or start a new run without ckpt_path."
            )
    check_same(saved["model"], settings.plain())


def check_same(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """Refuse a change of a module's settings, which loading the checkpoint would undo."""
    for name, value in now.items():
        if saved.get(name, value) != value:
            raise UserError(
                f"model.{name} cannot change when a checkpoint is loaded. It was {saved[name]}, and is now {value}. "
                "To change it, export the checkpoint and start a new run from that."
            )


def kind(path: Path) -> str:
    if path.is_file():
        return "file"
    if (path / "meta.pt").is_file():
        return "fsdp"
    if any(path.glob("checkpoint/*model_states.pt")):
        return "deepspeed"
    if path.exists():
        raise DamagedCheckpoint(f"{path} is not a checkpoint.")
    raise UserError(f"There is no checkpoint at {path}.")


def read_metadata(path: Path, weights_only: bool | None = None) -> dict[str, Any]:
    """Return what Lightning saved, in today's format. Weights are mapped, not read.

    `weights_only=False` lets the checkpoint hold any object.
    """
    in_bucket.fetch(path)
    layout = kind(path)
    file = {"file": path, "fsdp": path / "meta.pt"}.get(layout) or min(path.glob("checkpoint/*model_states.pt"))
    devices: set[str] = set()

    def stay_on_cpu(storage: Any, device: str) -> Any:
        devices.add(device.partition(":")[0])
        return storage

    try:
        # DeepSpeed picks its device when it is imported, so it is imported only for a file that needs it.
        named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if layout == "deepspeed" else []
        with known_classes_only(path, weights_only, deepspeed=any(name.startswith("deepspeed.") for name in named)):
            checkpoint = torch.load(file, map_location=stay_on_cpu, mmap=True, weights_only=weights_only is not False)
    except UserError:
        raise
    except (OSError, RuntimeError, EOFError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise DamagedCheckpoint(f"Cannot read the checkpoint {path}: {cause}") from error
    upgrade(checkpoint, path, from_gpu="cuda" in devices)
    if "hyper_parameters" in checkpoint:
        checkpoint["hyper_parameters"] = without_trust(checkpoint["hyper_parameters"])
    return checkpoint


def read_policy(path: Path, weights_only: bool | None = None) -> dict[str, Callable[[], Tensor]]:
    """The policy's trained tensors. Each is put together when it is called, so the host need not hold them all."""
    checkpoint = read_metadata(path, weights_only)
    if kind(path) == "fsdp":
        readers = _from_fsdp(path)  # `read_metadata` has checked its index, and tensors are read as such
    else:
        state = checkpoint["state_dict"] if kind(path) == "file" else _from_deepspeed(path, checkpoint, weights_only)
        readers = {name: value.contiguous for name, value in state.items() if name.startswith("policy.")}
    return {name.removeprefix("policy."): read for name, read in readers.items() if name.startswith("policy.")}


def _from_fsdp(path: Path) -> dict[str, Callable[[], Tensor]]:
    import torch.distributed.checkpoint as dcp

    def read(name: str, entry: Any) -> Tensor:
        state = {name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")}
        with warnings.catch_warnings(action="ignore"):  # that this is one process
            dcp.load(state, checkpoint_id=path, no_dist=True)
        return state[name]

    entries: dict[str, Any] = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    return {name.removeprefix("state_dict."): partial(read, name, entry) for name, entry in entries.items()}


def _from_deepspeed(path: Path, checkpoint: dict[str, Any], weights_only: bool | None) -> dict[str, Any]:
    if not any(path.glob("checkpoint/*optim_states.pt")):  # no ZeRO, so nothing is partitioned
        return checkpoint["module"]
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint as consolidate

    with (
        known_classes_only(path, weights_only, deepspeed=True),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        state = consolidate(str(path), "checkpoint", exclude_frozen_parameters=True, lazy_mode=True)
    return {name: value for name, value in state.items() if name in checkpoint["module"]}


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
    """Copy a checkpoint's `matched` weights into a plain or ZeRO-3 model, one at a time."""
    targets = sharding.tensors(model)
    for name, read in readers.items():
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
