"""The simulated machine, and what it has counted. A test may lower `state.capacity`."""

import os
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

GPUS = int(os.environ.get("SIMULATED_GPUS", 0))
SM = int(os.environ.get("SIMULATED_SM", 90))  # the compute capability

calls = Counter()  # of ops, by name
waits = Counter()  # each time that the host waits for a device, by (cause, file:line)
state = SimpleNamespace(
    capacity=int(float(os.environ.get("SIMULATED_GB", 80)) * 1e9),  # bytes on each device
    nccl_seconds=None,  # a shorter time limit for the process groups that are made from now on
    sync_mode=0,  # of `torch.cuda.set_sync_debug_mode`
    owner=None,  # the process that has initialized CUDA
    arriving=[],  # copies to the host that nobody has waited for yet
)


def require(holds, message):
    if not holds:
        raise RuntimeError(f"{message} (simulated CUDA)")


def wait(cause):
    """Have the host wait for the device, and count that against the nearest line outside torch."""
    frame = sys._getframe(1)
    while frame.f_back and any(part in frame.f_code.co_filename for part in ("/simulated/", "/torch/")):
        frame = frame.f_back
    waits[cause, f"{'/'.join(Path(frame.f_code.co_filename).parts[-3:])}:{frame.f_lineno}"] += 1
    finish_copies()
    require(state.sync_mode not in (2, "error"), f"called a synchronizing CUDA operation: {cause}")


def finish_copies():
    while state.arriving:
        target, value = state.arriving.pop()
        target.data.copy_(value)
