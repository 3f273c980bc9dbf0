"""Every op on a device tensor: it is checked as CUDA checks it, and computed by the CPU's kernel."""

import contextlib
import functools

import torch
from torch import Tensor

from tests.simulated.kernels import KERNELS
from tests.simulated.machine import GPUS, calls, finish_copies, require, state, wait
from tests.simulated.shim import bytes_by_device, load

CPU = torch.device("cpu")
shim, used = load(), bytes_by_device("used")
random = torch.Generator()  # the devices' default generator
_library = torch.library.Library("aten", "IMPL")
_MAY_MIX = {"copy_", "_foreach_copy_", "_to_copy"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "bincount", "unique_dim", "_unique"}
_WAITING |= {"_unique2", "unique_consecutive"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"}
# torch's own kernels for these serve any device.
_GENERIC = {"_to_copy", "_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_pinned", "_pin_memory", "lift"}
_GENERIC |= {"_foreach_copy_", "is_same_size", "_has_same_storage_numel", "_new_zeros_with_same_feature_meta"}


def mapped(function, value):
    """Return `function` of a value, or of each item in nested lists and tuples."""
    if isinstance(value, list | tuple):
        items = [mapped(function, each) for each in value]
        return items if type(value) is list else tuple(items)
    return function(value)


def on_host(tensor):
    """Return a host tensor that shares a device tensor's bytes."""
    require(tensor.untyped_storage().nbytes() or not tensor.numel(), "illegal memory access: the storage was freed")
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    shim.alias(view._cdata, tensor._cdata)
    return view


def _check(name, op, args, kwargs, tensors):
    """Refuse what CUDA refuses, and count where it waits."""
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        require(
            args[0].is_cuda or not any(i.is_cuda for i in indices),
            "indices should be either on cpu or on the same device as the indexed tensor (cpu)",
        )
        for index in indices:
            if index.dtype == torch.bool or not index.is_cuda:
                wait(f"{name} with a {'mask' if index.dtype == torch.bool else 'host index'}")
        tensors = [t for t in tensors if t.is_cuda or not any(t is index for index in indices)]
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        wait(name)
    if name in _PRODUCTS:
        require(args[0].is_floating_point(), f"{name} is not implemented for {args[0].dtype}")
    if name not in _MAY_MIX:
        # A host scalar may be read by pointwise ops, and never written.
        scalars_pass = (
            torch.Tag.pointwise in op.tags
            or name in _INDEXING
            or name.startswith(("_foreach", "fill", "masked_fill", "where", "floor_div", "rsub", "_fused_adam"))
        )
        written = args[0] if name.endswith("_") else kwargs.get("out")
        devices = {t.device for t in tensors if t.is_cuda or t.dim() or not scalars_pass or t is written}
        require(
            len(devices) < 2,
            f"{op}: Expected all tensors to be on the same device, but found {sorted(map(str, devices))}",
        )


@contextlib.contextmanager
def _own_random_numbers():
    """The devices have a default generator of their own, which gives other numbers than the host's."""
    hosts = torch.get_rng_state()
    torch.set_rng_state(random.get_state())
    try:
        yield
    finally:
        random.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _run(op, name, *args, **kwargs):
    """The CUDA kernel of every op that is not a view."""
    with torch._C.DisableTorchFunction():
        calls[name] += 1
        tensors, pairs, generators = [], {}, []

        def lowered(value):
            if isinstance(value, Tensor):
                tensors.append(value)
                if value.is_cuda:
                    value = pairs.setdefault(id(value), (value, on_host(value)))[1]
            elif isinstance(value, torch.Generator):
                require(value.device.type == "cuda", "Expected a 'cuda' device type for generator but found 'cpu'")
                generators.append((value, value := torch.Generator().set_state(value.get_state())))
            return value

        host_args, host_kwargs = mapped(lowered, args), {key: mapped(lowered, value) for key, value in kwargs.items()}
        _check(name, op, args, kwargs, tensors)
        device = kwargs.get("device") or next((t.device for t in tensors if t.is_cuda), torch.device("cuda"))
        if device.type == "cuda":
            require(not kwargs.get("pin_memory"), "Only dense CPU tensors can be pinned")
            index = shim.exchange(-1) if device.index is None else device.index
            require(index < GPUS, "invalid device ordinal")
            host_kwargs |= {"device": CPU} if "device" in kwargs else {}
        with _own_random_numbers() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
            result = KERNELS.get(str(op), op)(*host_args, **host_kwargs)
        for ours, theirs in generators:
            ours.set_state(theirs.get_state())
        given = {id(view): tensor for tensor, view in pairs.values()} | {id(t): t for t in tensors}
        if op._schema.is_mutable:
            for tensor, view in pairs.values():
                if view.shape != tensor.shape:  # an `out` that was resized
                    on_host(tensor.resize_(view.shape)).copy_(view)

        def raised(value):
            if not isinstance(value, Tensor) or (id(value) in given and op._schema.is_mutable):
                return given.get(id(value), value)
            if device.type == "cuda" and not value.is_cuda:
                value = value.clone() if id(value) in given else value
                if used[index] + value.untyped_storage().nbytes() > state.capacity:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. GPU {index} holds {used[index]} bytes.")
                shim.to_device(value._cdata, index, "empty" not in name)
            return value

        return mapped(raised, result)


def _copy(target, source, non_blocking=False):
    """A copy to the host that nobody waits for holds rubbish until the next wait, as a race would make it."""
    if not isinstance(source, Tensor):
        return target.fill_(source)
    require(not source.is_meta, "Cannot copy out of meta tensor; no data!")
    if not source.is_cuda:
        finish_copies()  # a stream keeps its order
    if target.is_cuda != source.is_cuda and target.numel():
        calls["to device" if target.is_cuda else "to host"] += 1
        if not non_blocking:
            wait("copy to the device" if target.is_cuda else "copy to the host")
        elif source.is_cuda and target.is_floating_point():
            state.arriving.append((target, on_host(source).clone()))
            return target.fill_(torch.nan)
    (on_host(target) if target.is_cuda else target).copy_(on_host(source) if source.is_cuda else source)
    return target


def _without_data(op, *args, **kwargs):
    """Views and resizing, which the CPU's kernels do for any device."""
    with torch.cuda.device(args[0].device):
        return op._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def register():
    """Give each op of aten a CUDA kernel."""
    for full in torch._C._dispatch_get_all_op_names():
        space, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        overload = overload or "default"
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full)
        computable = any(map(has, ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")))
        if space != "aten" or name in _GENERIC or not (computable or f"aten.{name}.{overload}" in KERNELS):
            continue
        op = getattr(getattr(torch.ops.aten, name), overload)
        if op.is_view or torch.Tag.inplace_view in op.tags or name in ("set_", "resize_", "is_set_to"):
            if has("CPU"):
                _library.impl(op, functools.partial(_without_data, op), "CUDA")
        else:
            _library.impl(op, _copy if full == "aten::copy_" else functools.partial(_run, op, name), "CUDA")
