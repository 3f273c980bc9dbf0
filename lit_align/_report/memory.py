"""Load a whole model for the report within bounded memory, or say why it does not fit."""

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
    """Why a model cannot be loaded. A host that runs out of memory kills the process, and raises nothing."""
    torch.cuda.empty_cache()
    needed = HEADROOM * size
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if needed <= free:
        return None
    return f"the whole model needs about {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free"
