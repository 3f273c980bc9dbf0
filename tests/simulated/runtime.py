"""What `torch.cuda` says of the devices, and its streams."""

import contextlib
import functools
import os
import sys
import types

import torch
import torch.distributed as dist
from torch import Tensor

from tests.simulated.machine import GPUS, SM, require, state, wait
from tests.simulated.ops import random, shim, used
from tests.simulated.shim import bytes_by_device

peak = bytes_by_device("peak")


class Stream:
    """Streams and events. All work is done at once, so there is nothing to order."""

    cuda_stream = stream_id = 0

    def __init__(self, *_, **__):
        self.device = torch.device("cuda", shim.exchange(-1))

    wait = wait_stream = wait_event = record = __enter__ = __exit__ = lambda *_, **__: None
    record_event = lambda self, *_: self  # noqa: E731
    query, elapsed_time, synchronize = lambda _: True, lambda *_: 1.0, lambda _: wait("synchronize")


def _lazy_init():
    state.owner = state.owner or os.getpid()
    require(state.owner == os.getpid(), "Cannot re-initialize CUDA in forked subprocess.")


def register():
    """Replace the functions of `torch.cuda` that a CPU build lacks."""
    index = functools.partial(torch.cuda._get_device_index, optional=True)
    facts = {"name": "Simulated GPU", "major": SM // 10, "minor": SM % 10, "total_memory": state.capacity}
    facts |= {"multi_processor_count": 132, "memory_clock_rate": 2619000, "memory_bus_width": 5120}
    stubs = {
        "is_available": lambda: True,
        "device_count": lambda: GPUS,
        "_lazy_init": _lazy_init,
        "is_initialized": lambda: state.owner == os.getpid(),
        "current_device": lambda: _lazy_init() or shim.exchange(-1),
        "set_device": lambda device: shim.exchange(index(device)),
        "_exchange_device": shim.exchange,
        "_maybe_exchange_device": shim.exchange,
        "get_device_properties": lambda device=None: _lazy_init() or types.SimpleNamespace(**facts),
        "mem_get_info": lambda device=None: (state.capacity - used[index(device)], state.capacity),
        "memory_stats": lambda device=None: {},
        "reset_peak_memory_stats": lambda device=None: peak.__setitem__(index(device), used[index(device)]),
        "synchronize": lambda device=None: wait("synchronize"),
        "set_sync_debug_mode": functools.partial(setattr, state, "sync_mode"),
        "is_current_stream_capturing": lambda: False,
        "stream": lambda _: contextlib.nullcontext(),
        "get_rng_state": lambda device=None: random.get_state(),
        "set_rng_state": lambda new, device=None: random.set_state(new),
        "get_rng_state_all": lambda: [random.get_state()] * GPUS,
        "set_rng_state_all": lambda new: random.set_state(new[0]),
    }
    stubs |= dict.fromkeys(("manual_seed", "manual_seed_all"), lambda seed: random.manual_seed(seed ^ 0xC0DA))
    stubs |= dict.fromkeys(("Stream", "Event", "current_stream", "default_stream"), Stream)
    stubs |= dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: used[index(device)])
    stubs |= dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda device=None: peak[index(device)])
    idle = ("empty_cache", "set_stream")
    for name, stub in (stubs | dict.fromkeys(idle, lambda *_, **__: None)).items():  # dynamo wants each to differ
        setattr(torch.cuda, name, stub if name in ("Stream", "Event") else lambda *a, _stub=stub, **k: _stub(*a, **k))
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
    torch.accelerator.empty_cache = Tensor.record_stream = lambda *_: None
    torch.cuda.nccl.version = lambda: (2, 29, 7)
    dist.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's timer needs CUDA's events
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")  # so it takes its plain torch kernels
    _allow_storages()


def _allow_storages():
    """A CPU build can neither make nor resize a CUDA storage."""
    new, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def make(cls, *args, device=None, **kwargs):
        if device is not None and torch.device(device).type == "cuda":
            return torch.empty(*args or [0], dtype=torch.uint8, device=device).untyped_storage()
        return new(cls, *args, **kwargs, **{"device": device} if device is not None else {})

    torch.UntypedStorage.__new__ = staticmethod(make)
    torch.UntypedStorage.resize_ = lambda s, n: (shim.resize(s._cdata, n), s)[1] if s.is_cuda else resize(s, n)
