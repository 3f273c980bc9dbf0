"""Simulated CUDA devices for a CPU build of torch. They show what CUDA would refuse, and nothing of its speed.

Tensors really have the device `cuda:N` and its dispatch keys, so torch's own CUDA autocast, autograd threads, pickling
and `.numpy()` refusal apply. Their bytes lie in host memory. Each op checks what CUDA would, and runs the CPU's kernel.
A process group that asks for NCCL gets gloo, and refuses host tensors.

    SIMULATED_GPUS=2 PYTHONPATH=.:tests/startup python -m lit_align fit ...

tests/startup/sitecustomize.py then calls `install` in every process. `machine.py` has the other settings.
"""

import warnings


def install():
    """Give this process its devices. torch must not have been imported."""
    from tests.simulated import shim

    shim.load()

    from tests.simulated import nccl, ops, runtime

    with warnings.catch_warnings(action="ignore"):  # of kernels that are replaced
        ops.register()
        nccl.register()
    runtime.register()
