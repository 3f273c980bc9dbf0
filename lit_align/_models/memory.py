"""Where a whole model fits: on one device, spread over the GPUs of a machine, or nowhere."""

import psutil
import torch

HEADROOM = 1.2  # a model's memory in use, over that of its weights
DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def whole_size(model: torch.nn.Module | None, dtype: torch.dtype) -> int:
    """The bytes of a whole copy of a model that may be sharded. A host may not have loaded it yet."""
    return sum(
        getattr(weight, "ds_numel", weight.numel()) * (dtype if weight.is_floating_point() else weight.dtype).itemsize
        for weight in (model.parameters() if model is not None else ())
    )


def shortage(size: int, device: torch.device) -> str | None:
    """Return why a model cannot be loaded. A host that runs out of memory kills the process, and raises nothing."""
    shares = spread(size, device)
    room = sum(shares.values()) if shares else _room(device)
    if size <= room:
        return None
    where = "the GPUs have" if shares else f"{device} has"
    return (
        f"the whole model needs about {HEADROOM * size / 1e9:.1f} GB, and {where} {HEADROOM * room / 1e9:.1f} GB free"
    )


def can_spread(device: torch.device) -> bool:
    """Return whether the machine has other devices of this kind."""
    return device.type == "cuda" and torch.cuda.device_count() > 1


def spread(size: int, device: torch.device) -> dict[int, int] | None:
    """Return the bytes of weights that each GPU may take, if a model needs more GPUs than this one and has them."""
    if not can_spread(device) or size <= _room(device):
        return None
    return {index: _room(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}


def _room(device: torch.device) -> int:
    """Return the bytes of weights that a device can take."""
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return int(free / HEADROOM)
