"""Evaluates a run in half precision with the weights that its export will have.

The forward pass of such a run rounds each weight to nearest, which hides most of what it has learned.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

from lit_align._export.rounding import HALF, rounded, trained_weights
from lit_align._lightning.order import Slot
from lit_align._models import sharding


class ServedWeights:
    """Rounded copies of a policy's fp32 weights, which stand in for them during a forward pass."""

    def __init__(self, policy: nn.Module, dtype: torch.dtype) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for name, weight in trained_weights(policy).items():
            if dtype in HALF and weight.dtype == torch.float32:
                shard, start = sharding.fsdp_piece(weight)
                self._pairs.append((shard.data, rounded(name, shard, dtype, start).float()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the copies into the policy, and its own weights back afterwards."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        for shard, other in self._pairs:
            held = shard.clone()
            shard.copy_(other)
            other.copy_(held)
        torch.clear_autocast_cache()


class ServedUnderDeepSpeed(L.Callback):
    """Rounds DeepSpeed's half-precision weights as the export does, whenever it is not training.

    DeepSpeed keeps the fp32 weights in its optimizer, so nothing is lost, and `save_pretrained` needs no other rank.
    """

    slot = Slot.LIFE_CYCLE

    def __init__(self, module: Any) -> None:
        self._module = module
        self._served = False

    def _serve(self, trainer: L.Trainer, *_: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and not self._served:
            self._copy_from_optimizer(rounded)
            self._served = True

    on_load_checkpoint = on_validation_start = on_train_end = _serve  # type: ignore[assignment]

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        if self._served:
            self._copy_from_optimizer(lambda name, exact, dtype: exact.to(dtype))
            self._served = False

    @torch.no_grad()
    def _copy_from_optimizer(self, convert: Callable[[str, Tensor, torch.dtype], Tensor]) -> None:
        from deepspeed.utils import safe_get_full_fp32_param

        for name, weight in trained_weights(self._module.policy).items():
            if weight.dtype in HALF and (exact := safe_get_full_fp32_param(weight)) is not None:
                _write(weight, convert(name, exact, weight.dtype))


def _write(weight: Any, value: Tensor) -> None:
    """Give a weight a value that all ranks have. ZeRO-3 holds a shard of it, and may hold it whole as well."""
    if weight.numel():
        weight.data.copy_(value)
    if hasattr(weight, "ds_tensor"):
        shard = weight.ds_tensor.data
        piece = value.flatten()[torch.distributed.get_rank() * len(shard) :][: len(shard)]
        shard[: len(piece)] = piece
