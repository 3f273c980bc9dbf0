"""NCCL, as gloo that takes only tensors on the rank's own device."""

import datetime
import functools
import types

import torch
import torch.distributed as dist
from torch import Tensor

from tests.simulated.machine import calls, require, state
from tests.simulated.ops import CPU, mapped, on_host, shim

_library = torch.library.Library("c10d", "IMPL")


class _AnyGloo(type):
    def __instancecheck__(cls, backend):
        return isinstance(backend, dist.ProcessGroupGloo)


class ProcessGroupNCCL(metaclass=_AnyGloo):
    """Gives gloo, which torch then registers for CUDA alone."""

    Options = types.SimpleNamespace

    def __new__(cls, store, rank, size, options):
        seconds = state.nccl_seconds or options._timeout.total_seconds()
        return dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(seconds=seconds))


def _collective(op, *args, **kwargs):
    """Run a collective on the host, to its end."""
    calls[str(op)] += 1
    tensors = []

    def lowered(value):
        if isinstance(value, Tensor):
            require(value.is_cuda and value.is_contiguous(), "Tensors must be CUDA, dense and contiguous")
            require(
                "barrier" in str(op) or value.device.index == shim.exchange(-1),
                f"Duplicate GPU detected: {value.device} is another rank's",
            )
            tensors.append(value)
            return on_host(value)
        if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
            backend = dist.ProcessGroup.unbox(value)._get_backend(torch.device("cuda"))
            twin = dist.ProcessGroup(dist.HashStore(), backend.rank(), backend.size())
            twin._register_backend(CPU, dist.ProcessGroup.BackendType.GLOO, backend)
            return twin.boxed()
        return value

    result = op(*mapped(lowered, args), **kwargs)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    future = torch.futures.Future()
    future.set_result(tensors)
    work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


def register():
    """Make `nccl` a backend, and give each collective a CUDA kernel."""
    vars(dist.distributed_c10d).update(ProcessGroupNCCL=ProcessGroupNCCL, _NCCL_AVAILABLE=True)
    dist.distributed_c10d.default_pg_nccl_timeout = datetime.timedelta(minutes=10)
    dist.distributed_c10d._get_split_source = lambda _: None
    dist.device_mesh.split_group = lambda split_ranks, **_: dist.new_subgroups_by_enumeration(split_ranks)[0]
    for full in torch._C._dispatch_get_all_op_names():
        if full.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(full, "CUDA"):
            op = getattr(torch.ops.c10d, full[6:]).default
            _library.impl(op, functools.partial(_collective, op), "CUDA")
