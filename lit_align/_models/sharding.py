"""Models spread over ranks by ZeRO-3 or FSDP2: loading one without a full copy per rank, and reading one whole."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lit_align._core.ranks import from_first_rank


@contextmanager
def zero3_loading(config: dict[str, Any] | None) -> Iterator[None]:
    """transformers partitions a model while it loads only if it holds this config, which is global to the process."""
    if config is None:
        yield
        return
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    held = HfDeepSpeedConfig(config)  # transformers keeps only a weak reference
    try:
        yield
    finally:
        del held
        unset_hf_deepspeed_config()


@contextmanager
def zero3_paused(active: bool) -> Iterator[None]:
    """Adapters made under `zero.Init` are partitioned before peft fills them, and stay random."""
    if not active:
        yield
        return
    from deepspeed.runtime.zero.partition_parameters import restore_init_context, shutdown_init_context

    shutdown_init_context()
    try:
        yield
    finally:
        restore_init_context()


def zero3_declare_reads(model: nn.Module) -> None:
    """ZeRO-3 gathers a weight when its own module is called. Tell it of the layers that read a part's weights directly.

    Those are recurrent layers, with their convolution, and the adapters of embeddings, token rows and experts.
    """
    from deepspeed.runtime.zero import register_external_parameter

    for module in model.modules():
        parts = list(module.children())
        adapts = any(isinstance(part, nn.ParameterDict) and len(part) for part in parts)
        for part in parts:
            if adapts or isinstance(part, nn.Conv1d) or type(module).__name__ == "ParamWrapper":
                for parameter in part.parameters():
                    register_external_parameter(module, parameter)


def gathered(parameter: Tensor, modifier_rank: int | None = None) -> AbstractContextManager:
    if not hasattr(parameter, "ds_id"):
        return nullcontext()
    from deepspeed.runtime.zero.partition_parameters import GatheredParameters

    return GatheredParameters([parameter], modifier_rank=modifier_rank)


def whole(tensor: Any) -> Tensor:
    """A parameter in one piece. If it is sharded, all ranks must ask together."""
    if hasattr(tensor, "full_tensor"):
        return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()
    if not hasattr(tensor, "ds_id"):
        return tensor.detach()
    with gathered(tensor):
        return tensor.detach().clone()


def local(weight: Any) -> Tensor:
    """Return what this rank stores of a weight."""
    if hasattr(weight, "ds_tensor"):
        return weight.ds_tensor
    return weight.to_local() if hasattr(weight, "to_local") else weight


def fsdp_piece(weight: Any) -> tuple[Tensor, int]:
    """Return what this rank stores of a weight, and where that starts in the whole. A plain weight is one piece."""
    if not hasattr(weight, "to_local"):
        return weight.detach(), 0
    rows = math.ceil(len(weight) / weight.device_mesh.size())
    with torch.inference_mode(False):
        return weight.detach().to_local(), weight.device_mesh.get_local_rank() * rows * math.prod(weight.shape[1:])


def size(parameter: Tensor) -> int:
    """Elements, however the parameter is sharded or packed."""
    if getattr(parameter, "quant_state", None) is not None:
        return parameter.quant_state.shape.numel()  # type: ignore[attr-defined]
    return getattr(parameter, "ds_numel", parameter.numel())


def shape(parameter: Tensor) -> tuple[int, ...]:
    """Of the whole parameter. ZeRO-3 leaves an empty one in its place."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """Like `state_dict`, but with the parameters themselves, which know how they are sharded."""
    return dict(model.state_dict(keep_vars=True))


def fsdp_shard(model: Any, device: torch.device, compute_dtype: torch.dtype) -> None:
    """Shard block by block, with rank 0's weights. The other ranks may hold an empty model."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(device.type, (torch.distributed.get_world_size(),))
    precision = MixedPrecisionPolicy(compute_dtype, torch.float32, cast_forward_inputs=False)
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    blocks = [module for module in model.modules() if type(module).__name__ in names]
    done: set[int] = set()
    for unit in [*reversed(blocks), model]:
        for tensor in [*unit.parameters(), *unit.buffers()]:
            if id(tensor) not in done and not hasattr(tensor, "full_tensor"):
                done.add(id(tensor))
                _fill_from_rank_zero(tensor, device)
        fully_shard(unit, mesh=mesh, mp_policy=precision, reshard_after_forward=True)


def _fill_from_rank_zero(tensor: Tensor, device: torch.device) -> None:
    # Loading keeps some layers in fp32, which an empty model does not know.
    dtype = from_first_rank(tensor.dtype, torch.distributed.get_world_size())
    if tensor.is_meta:  # swapped, not replaced, so that tied weights stay tied
        room = torch.empty(tensor.shape, device=device, dtype=dtype)
        room = nn.Parameter(room, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else room
        torch.utils.swap_tensors(tensor, room)
    tensor.data = tensor.data.to(device).contiguous()
    torch.distributed.broadcast(tensor.data, 0)


def release(model: nn.Module) -> None:
    """Free a model's weights, though DDP or DeepSpeed may still list its parameters."""
    for parameter in model.parameters():
        if hasattr(parameter, "ds_id"):
            if not parameter.ds_persist:  # type: ignore[attr-defined]  # those few are gathered after every step
                parameter.ds_tensor.data = parameter.new_empty(0)  # type: ignore[attr-defined]
        elif not hasattr(parameter, "full_tensor"):
            parameter.data = parameter.new_empty(0)


@torch.no_grad()
def copy_into(target: Tensor, value: Tensor) -> None:
    if not target.is_meta:
        with gathered(target, modifier_rank=0):
            target.copy_(value)
