"""What the Trainer decides about a model: where it runs, in what precision, and how it is sharded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from lit_align._core.errors import UserError


@dataclass(frozen=True)
class Placement:
    """One rank's device, precision and strategy. The default is a plain process with no Trainer."""

    device: torch.device = torch.device("cpu")
    precision: str = "32-true"
    rank: int = 0
    world_size: int = 1
    deepspeed: dict[str, Any] | None = None  # its config
    fsdp: bool = False
    fitting: bool = field(default=False, compare=False)

    @staticmethod
    def of(trainer: L.Trainer | None) -> "Placement":
        if trainer is None:
            return Placement()
        strategy = trainer.strategy
        if isinstance(strategy, FSDPStrategy):
            raise UserError("FSDP1 is not supported. Use FSDP2: `fsdp2`, or Lightning's ModelParallelStrategy.")
        return Placement(
            strategy.root_device,
            str(trainer.precision),
            trainer.global_rank,
            trainer.world_size,
            strategy.config if isinstance(strategy, DeepSpeedStrategy) else None,
            isinstance(strategy, ModelParallelStrategy),
            trainer.state.fn == "fit",
        )

    @property
    def kind(self) -> str:
        """Stored in checkpoints: runs of one kind keep their optimizer state alike."""
        if self.deepspeed is not None:
            return f"ZeRO-{self.deepspeed.get('zero_optimization', {}).get('stage', 0)}"
        return "FSDP2" if self.fsdp else "DDP or one device"

    @property
    def zero3(self) -> bool:
        return self.kind == "ZeRO-3"

    @property
    def sharded(self) -> bool:
        return self.zero3 or self.fsdp

    @property
    def compute_dtype(self) -> torch.dtype:
        dtypes = {"bf16": torch.bfloat16, "16": torch.float16, "64": torch.float64}
        return dtypes.get(self.precision.partition("-")[0], torch.float32)

    def weight_dtype(self, *, frozen_base: bool) -> torch.dtype:
        """Under autocast, weights that train stay in fp32. DeepSpeed keeps fp32 copies of its own."""
        keep_fp32 = self.precision.endswith("mixed") and self.deepspeed is None and not frozen_base
        return torch.float32 if keep_fp32 else self.compute_dtype


def default_precision(accelerator: Any) -> str:
    """Return the precision that is used where the user names none."""
    gpu = accelerator in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    return "bf16-mixed" if gpu and torch.cuda.is_bf16_supported(including_emulation=False) else "32-true"


@contextmanager
def back_on(placement: Placement, model: torch.nn.Module) -> Iterator[None]:
    """Have a model that Lightning moved to the host after a run on that run's device again."""
    moves = placement.device.type != "cpu" and next(model.parameters()).is_cpu
    try:
        if moves:
            model.to(placement.device)
        yield
    finally:
        if moves:
            model.cpu()


@contextmanager
def keeping_buffers(model: torch.nn.Module) -> Iterator[None]:
    """Around a cast. True half precision casts buffers too, and rotary frequencies in bf16 shift every position."""
    before = [(module, *buffer) for module in model.modules() for buffer in module.named_buffers(recurse=False)]
    yield
    for module, name, old in before:
        new = module.get_buffer(name)
        if old.dtype == torch.float32 and new.dtype in (torch.float16, torch.bfloat16):
            setattr(module, name, old.to(new.device))
