"""Where a fit stands in its data and in its loop, as a checkpoint holds it."""

from typing import Any

import lightning as L

from lit_align._data.batches.loader import TrainLoader
from lit_align._lightning.patches.fit_loop import LoopState


class Position:
    """Joins the training loader's place with the fit loop's, and restores both."""

    def __init__(self, trainer: L.Trainer | None = None) -> None:
        self.loader: TrainLoader | None = None
        self._loop = LoopState()
        self._restored: dict[str, Any] | None = None  # a checkpoint's state, which holds until a batch has ended
        if trainer:
            self._loop.install(trainer)

    def track(self, loader: TrainLoader, trainer: L.Trainer | None) -> None:
        """Follow this loader, which starts where the checkpoint stopped if there is one."""
        if trainer and self._restored and not self._loop.moved:
            loader.load_state_dict(self._restored, trainer.ckpt_path)
        self.loader = loader

    def state_dict(self, trainer: L.Trainer | None, day: str | None) -> dict[str, Any]:
        if self.loader is None or trainer is None:
            return self._restored or (self.loader.state_dict() if self.loader else {})
        in_data = self.loader.state_after(self._loop.epoch, self._loop.batches)
        return in_data | {"day": day, "loop": self._loop.saved(trainer)}

    def load_state_dict(self, state: dict[str, Any], trainer: L.Trainer) -> None:
        self._restored = state
        self._loop.resume(trainer, state["loop"], self._resume_at)

    def _resume_at(self) -> tuple[int, int]:
        return self.loader.sampler.resume_at if self.loader else (0, 0)
