"""Notices when the user's code writes to the reference's weights."""

import torch
from torch import Tensor, nn

from lit_align._core.ranks import gather_ranks
from lit_align._models import sharding

_SAMPLED = 64  # elements of each weight


class WeightWatch:
    """Compares a sample of each weight with its last look. A write through `.data` leaves no other trace."""

    def __init__(self, model: nn.Module, shards: int) -> None:
        self._model, self._shards = model, shards
        self._seen = self._sample()

    def changed(self) -> bool:
        """Return whether any shard's weights differ from the last look."""
        before, self._seen = self._seen, self._sample()
        return not all(gather_ranks(torch.equal(before.to(self._seen), self._seen), self._shards))

    @torch.no_grad()
    def _sample(self) -> Tensor:
        parts = [sharding.local(weight).reshape(-1) for weight in self._model.parameters()]
        parts = [part[:: max(len(part) // _SAMPLED, 1)] for part in parts if part.is_floating_point()]
        return torch.cat([part.to(parts[0].device, torch.float32) for part in parts] or [torch.zeros(0)]).nan_to_num()
