"""What every rank imports. The process that ranks are forked from imports it once, and nothing else."""

import contextlib
import gc

gc.set_threshold(200_000)

import datasets  # noqa: E402, F401
import peft  # noqa: E402, F401
import torch.distributed.fsdp  # noqa: E402, F401
import transformers.models.llama.modeling_llama  # noqa: E402, F401

import lit_align._cli.commands  # noqa: E402, F401

with contextlib.suppress(ImportError):
    import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: F401  each engine imports it, and with it the compiler
    import s3fs  # noqa: F401

gc.freeze()
