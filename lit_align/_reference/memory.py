"""The reference's log-probs, remembered. Each distinct prompt and reply is scored once, on one rank, for all ranks."""

from collections.abc import Callable, Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from lit_align._checkpoint.format import StoredScores
from lit_align._core.batch import Completion, Prompt, Request
from lit_align._core.ranks import sum_ranks, to_device

ScoreRequests = Callable[[Sequence[Request]], Tensor]


def key_of(prompt: Prompt, reply: Completion | None = None) -> int:
    """Return a hash of a prompt, or of a prompt and its reply. Checkpoints and the cache hold it."""
    arrays = () if reply is None else (reply.ids, reply.scored)
    digest = xxhash.xxh3_64(repr([len(prompt), *map(len, arrays)]).encode())
    digest.update(prompt.key)
    for array in arrays:
        digest.update(array.astype("<i4").tobytes())
    return digest.intdigest() >> 1


class ScoreMemory:
    """One reference's scores by key, equal on all ranks. They never travel in a batch, where they would be cast."""

    def __init__(self, name: str) -> None:
        self.name = name  # a hash of all that decides a reply's score, beside its tokens
        self._places: dict[int, int] = {}  # on the host, so that deciding what to score waits for nothing
        self._values = torch.zeros(0, dtype=torch.float32, device="cpu")

    def __contains__(self, key: int) -> bool:
        return key in self._places

    def values(self, keys: Sequence[int]) -> Tensor:
        """Return the scores of known keys."""
        return self._values[to_device([self._places[key] for key in keys], self._values.device)]

    def add(self, keys: Sequence[int], values: Tensor) -> None:
        """Remember some scores."""
        start = len(self._values)
        self._places.update(zip(keys, range(start, start + len(keys)), strict=True))
        self._values = torch.cat([self._values, values.to(self._values)])

    def move_to(self, device: torch.device) -> None:
        """Keep the scores on the device that needs them."""
        self._values = self._values.to(device)

    def learn(
        self, by_rank: Sequence[Sequence[int]], rank: int, requests: Mapping[int, Request], score: ScoreRequests
    ) -> None:
        """Score the keys that each rank lacks. All ranks call `score` or none does, as a sharded reference needs.

        `requests` are this rank's, by key. Where several ranks lack a key, the first of them scores it.
        """
        owners: dict[int, int] = {}
        for owner, keys in enumerate(by_rank):
            for key in keys:
                owners.setdefault(key, owner)
        if not owners:
            return
        mine = {place: key for place, key in enumerate(owners) if owners[key] == rank}
        fresh = self._values.new_zeros(len(owners))
        fresh[to_device(list(mine), fresh.device)] = score([requests[key] for key in mine.values()])
        self.add(list(owners), sum_ranks(fresh, len(by_rank)))

    def state_dict(self) -> StoredScores:
        keys = list(self._places)
        return StoredScores(keys=torch.tensor(keys, dtype=torch.int64, device="cpu"), values=self.values(keys).cpu())
