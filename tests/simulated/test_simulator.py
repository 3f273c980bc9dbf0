"""What the simulator must refuse, as CUDA does, and what it must let through."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from tests.simulated import machine

host = torch.ones


def gpu(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def flash(dtype=torch.bfloat16, size=8, bounds_dtype=torch.int32, bounds_device="cuda", longest=4):
    query = gpu(4, 2, size, dtype=dtype)
    bounds = torch.tensor([0, 4], dtype=bounds_dtype, device=bounds_device)
    return varlen_attn(query, query, query, bounds, bounds, longest, longest, window_size=(-1, 0))


REFUSED = {
    "mixed devices": (lambda: gpu(2) + host(2), "same device"),
    "a host scalar in a stack": (lambda: torch.stack([gpu(), host(())]), "same device"),
    "a host scalar that is written": (lambda: host(()).add_(gpu()), "same device"),
    "ids on the host": (lambda: F.embedding(host(1).long(), gpu(2, 2)), "same device"),
    "a device's index into the host": (lambda: host(2)[gpu(1).long()], "indices should be"),
    "numpy": (lambda: gpu(2).numpy(), "to numpy"),
    "the host's generator": (lambda: torch.rand(2, device="cuda", generator=torch.Generator()), "for generator"),
    "a product of integers": (lambda: gpu(2, 2).long() @ gpu(2, 2).long(), "not implemented"),
    "a device that is not there": (lambda: torch.ones(1, device="cuda:7"), "device ordinal"),
    "flash in fp32": (lambda: flash(torch.float32), "fp16 and bf16"),
    "flash with long bounds": (lambda: flash(bounds_dtype=torch.int64), "int32"),
    "flash with bounds on the host": (lambda: flash(bounds_device="cpu"), "same device"),
    "flash with an odd head": (lambda: flash(size=12), "multiple of 8"),
    "flash with a wrong maximum": (lambda: flash(longest=2), "too small"),
    "CUDA's own autocast": (lambda: torch.autocast("cuda")(F.binary_cross_entropy)(gpu(2), gpu(2)), "unsafe"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(name):
    attempt, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        attempt()


def test_it_allows_what_cuda_allows():
    assert (gpu(2) * host(())).sum() == 2
    assert gpu(2)[host(1).long()].is_cuda
    assert pickle.loads(pickle.dumps(gpu(2))).is_cuda
    assert flash().eq(1).all()


def test_a_copy_to_the_host_arrives_with_the_next_wait_which_is_counted():
    machine.waits.clear()
    copy = gpu(2).to("cpu", non_blocking=True)
    assert copy.isnan().all() and not machine.waits
    gpu().item()
    assert copy.sum() == 2 and machine.waits.total() == 1


def test_memory_runs_out(monkeypatch):
    monkeypatch.setattr(machine.state, "capacity", torch.cuda.memory_allocated() + 6000)
    held = gpu(1000)
    with pytest.raises(torch.OutOfMemoryError):
        held.clone()


def test_the_fused_norm_has_the_hosts_gradient():
    inputs, gradients = (torch.randn(3, 5, 8), torch.randn(8)), []
    for device in ("cpu", "cuda"):
        hidden, weight = (each.to(device, copy=True).requires_grad_() for each in inputs)
        found = torch.autograd.grad(F.rms_norm(hidden, (8,), weight, 1e-5).pow(3).sum(), (hidden, weight))
        gradients.append([each.cpu() for each in found])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert machine.calls["_fused_rms_norm_backward"]


def test_nccl_refuses_host_tensors():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(gpu(2))
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            dist.all_reduce(host(2))
    finally:
        dist.destroy_process_group()
