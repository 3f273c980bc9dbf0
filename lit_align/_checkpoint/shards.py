"""Loads a sharded checkpoint whose weights have other names or another grouping than this run's.

ZeRO stores flat buffers, and FSDP2 stores by name. A checkpoint may hold a tower that is now frozen, use the names of a
model's text-only class, or come from another `sub_group_size`.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from lit_align._checkpoint.reading import current_names, kind
from lit_align._core.patching import patched
from lit_align._models import towers

_POLICY = "policy."
_PADDINGS = "param_alignment_paddings"

Groups = list[dict[str, int]]  # for each flat buffer, its weights' names and lengths, in order


def rearranged(trainer: L.Trainer, path: Path, metadata: dict[str, Any]) -> AbstractContextManager[None]:
    """Return a context in which the strategy loads this checkpoint into the run's own names and groups."""
    policy = trainer.lightning_module.get_submodule("policy")
    if kind(path) == "fsdp":
        return patched(dcp, "load", partial(_load_by_stored_names, dcp.load, policy))
    engine: Any = getattr(trainer.strategy, "deepspeed_engine", None)
    if not (engine and engine.zero_optimization() and metadata.get("param_shapes")):
        return nullcontext()
    stored, current = _lengths(metadata["param_shapes"]), _lengths(engine._get_zero_param_shapes())  # noqa: SLF001
    names = _stored_names(policy, [name for group in stored for name in group])
    frozen = [_POLICY + tower for tower in towers.names(policy)]
    if {name for name in names if not towers.inside(name, frozen)} != {name for group in current for name in group}:
        return nullcontext()  # other weights train now, which no rearranging mends
    wanted = [[names[name] for name in group] for group in current]
    if wanted == [list(group) for group in stored]:
        return nullcontext()
    load = partial(_load_regrouped, engine.optimizer.load_state_dict, engine, path, stored, wanted)
    return patched(engine.optimizer, "load_state_dict", load)


def _lengths(shapes: list[dict[str, torch.Size]]) -> Groups:
    return [{name: math.prod(shape) for name, shape in group.items()} for group in shapes]


def _stored_names(policy: nn.Module, stored: list[str]) -> dict[str, str]:
    """Return a checkpoint's names by those that the module has for them."""
    of_policy = [name.removeprefix(_POLICY) for name in stored if name.startswith(_POLICY)]
    names = {_POLICY + now: _POLICY + before for now, before in current_names(policy, of_policy).items()}
    return names | {name: name for name in stored if not name.startswith(_POLICY)}


def _load_by_stored_names(load: Callable, policy: nn.Module, state: dict[str, Any], checkpoint_id: Path) -> None:
    """Fill a model's or an optimizer's state from FSDP2's files. Tensors are filled in place, under any name."""
    keys = dcp.FileSystemReader(checkpoint_id).read_metadata().state_dict_metadata
    names = _stored_names(policy, [key.removeprefix("state_dict.") for key in keys if key.startswith("state_dict.")])

    def fill(part: dict[str, Any], wrap: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        renamed = {names.get(name, name): value for name, value in part.items()}
        load(wrap(renamed), checkpoint_id=checkpoint_id)
        part.update(zip(list(part), renamed.values(), strict=True))

    ((key, part),) = state.items()
    if key == "state_dict":
        fill(part, lambda renamed: {key: renamed})
        return
    members = [group["params"] for group in part["param_groups"]]
    fill(part["state"], lambda renamed: {key: part | {"state": renamed}})
    for group, own in zip(part["param_groups"], members, strict=True):
        group["params"] = own


def _load_regrouped(
    load: Callable,
    engine: Any,
    path: Path,
    stored: Groups,
    wanted: list[list[str]],
    state_dict_list: list,
    **kwargs: Any,
) -> None:
    """Hand ZeRO's optimizer this rank's state, with the weights of `wanted` in each buffer."""
    rank = torch.distributed.get_rank()
    if engine.zero_optimization_partition_weights():
        state_dict_list[rank] = _for_stage_3(state_dict_list[rank], engine.optimizer, stored, wanted)
    else:
        files = [next(path.glob(f"checkpoint/*pp_rank_{other}_*optim_states.pt")) for other in range(engine.world_size)]
        shards = [torch.load(file, "cpu", mmap=True, weights_only=False)["optimizer_state_dict"] for file in files]
        state_dict_list[rank] = _for_stages_1_and_2(shards, rank, engine.optimizer, stored, wanted)
    load(state_dict_list=state_dict_list, **kwargs)


def _for_stage_3(shard: dict[str, Any], optimizer: Any, stored: Groups, wanted: list[list[str]]) -> dict[str, Any]:
    """Return a rank's regrouped state. Its buffers hold an equal share of each weight."""
    shares = [{name: math.ceil(size / shard["partition_count"]) for name, size in group.items()} for group in stored]
    ranges = [range(len(buffer)) for buffer in optimizer.fp32_partitioned_groups_flat]
    inner = shard["optimizer_state_dict"]
    weights, state = _regroup([shard["fp32_flat_groups"]], [inner["state"]], shares, wanted, ranges)
    groups = [
        group | {"params": [buffer for buffer, owner in optimizer.sub_group_to_group_id.items() if owner == number]}
        for number, group in enumerate(inner["param_groups"])
    ]
    return shard | {"fp32_flat_groups": weights, "optimizer_state_dict": {"state": state, "param_groups": groups}}


def _for_stages_1_and_2(
    shards: list[dict[str, Any]], rank: int, optimizer: Any, stored: Groups, wanted: list[list[str]]
) -> dict[str, Any]:
    """Return a rank's regrouped state. Each buffer is cut into one stretch for each rank, so all shards are read."""
    own = shards[rank]
    padding = {
        name: length
        for group, lengths in zip(stored, own.get(_PADDINGS, ()), strict=False)
        for name, length in zip(group, lengths, strict=True)
    }
    padded = [{name: size + padding.get(name, 0) for name, size in group.items()} for group in stored]
    ranges = [range(rank * len(part), (rank + 1) * len(part)) for part in optimizer.single_partition_of_fp32_groups]
    weights, state = _regroup(
        [shard["single_partition_of_fp32_groups"] for shard in shards],
        [shard["base_optimizer_state"]["state"] for shard in shards],
        padded,
        wanted,
        ranges,
    )
    return own | {
        "single_partition_of_fp32_groups": weights,
        "base_optimizer_state": own["base_optimizer_state"] | {"state": state},
        _PADDINGS: [[padding.get(name, 0) for name in group] for group in wanted],
    }


def _regroup(
    weights: list[list[Tensor]], states: list[dict], stored: Groups, wanted: list[list[str]], ranges: list[range]
) -> tuple[list[Tensor], dict[int, dict[str, Any]]]:
    """Return the `ranges` of the wanted buffers: their weights, and the optimizer's state of each.

    `weights` and `states` have an entry for each shard. Joined in that order, the shards give the stored buffers.
    """
    places = {}
    for buffer, group in enumerate(stored):
        start = 0
        for name, length in group.items():
            places[name] = buffer, range(start, start + length)
            start += length

    def gather(shards: Sequence[Any], names: list[str], part: range) -> Tensor:
        views = []
        for buffer, place in (places[name] for name in names):
            views += _cut([shard[buffer] for shard in shards], place)
        joined = torch.cat(_cut(views, part))
        return nn.functional.pad(joined, (0, len(part) - len(joined)))

    new_weights, new_state = [], {}
    for number, (names, part) in enumerate(zip(wanted, ranges, strict=True)):
        new_weights.append(gather(weights, names, part))
        new_state[number] = dict(states[0].get(places[names[0]][0], {}))
        for key, value in new_state[number].items():
            if isinstance(value, Tensor) and value.dim():
                moments = [{buffer: entry[key] for buffer, entry in state.items()} for state in states]
                new_state[number][key] = gather(moments, names, part)
            elif isinstance(value, Tensor):  # each buffer counts its steps in place
                new_state[number][key] = value.clone()
    return new_weights, new_state


def _cut(tensors: list[Tensor], part: range) -> list[Tensor]:
    """Return views that cover a part of the joined tensors. Nothing is copied."""
    views, start = [], 0
    for tensor in tensors:
        views.append(tensor.detach()[max(part.start - start, 0) : max(part.stop - start, 0)])
        start += len(tensor)
    return views
