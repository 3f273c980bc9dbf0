"""FlashAttention's two variable-length ops on a CPU, so that torch's own `varlen_attn` runs there, in fp32 too."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.library import _scoped_library

from tests.simulated import kernels


@contextmanager
def on_the_cpu():
    with _scoped_library("aten", "IMPL") as library, patch.object(kernels, "HALF", (*kernels.HALF, torch.float32)):
        for name in ("_flash_attention_forward", "_flash_attention_backward"):
            library.impl(name, kernels.KERNELS[f"aten.{name}.default"], "CPU")
        yield
