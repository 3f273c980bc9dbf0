"""Notices when the user's code writes to the reference's weights."""

import torch
from torch import Tensor, nn

from lit_align._core.ranks import gather_ranks
from lit_align._models import sharding
from lit_align._models.placement import Placement

_SAMPLED = 64  # elements of each weight


class WeightWatch:
    """Compares a sample of each weight with its last look. A write through `.data` leaves no other trace."""

    def __init__(self, model: nn.Module | None, placement: Placement | None = None) -> None:
        self._model = model
        self._placement = placement or Placement()
        self._seen = self._sample()

    def changed(self) -> bool:
        """Return whether any rank's weights differ from the last look."""
        if self._seen is None:
            return False
        before, self._seen = self._seen, self._sample()
        if self._seen is None or before.shape != self._seen.shape:
            same = False
        else:
            same = torch.equal(before.to(self._seen), self._seen)
        return not all(gather_ranks(same, self._placement.world_size if self._placement.sharded else 1))

    @torch.no_grad()
    def _sample(self) -> Tensor | None:
        if self._model is None:
            return None
        parts = [sharding.local(weight).reshape(-1) for weight in self._model.parameters()]
        parts = [part[:: max(len(part) // _SAMPLED, 1)] for part in parts if part.is_floating_point()]
        return torch.cat([part.to(parts[0].device, torch.float32) for part in parts]).nan_to_num() if parts else None
