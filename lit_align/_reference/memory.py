"""The reference's log-probs, remembered. Each distinct prompt and reply is scored once, on one rank, for all ranks."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from lit_align._checkpoint.format import StoredScores
from lit_align._core.batch import Completion, Prompt, Request
from lit_align._core.ranks import sum_ranks

ScoreRequests = Callable[[Sequence[Request]], list[Tensor]]


def key_of(prompt: Prompt, reply: Completion | None = None) -> int:
    """Return a hash of a prompt, or of a prompt and its reply. Checkpoints and the cache hold it."""
    arrays = () if reply is None else (reply.ids, reply.scored)
    digest = xxhash.xxh3_64(repr([len(prompt), *map(len, arrays)]).encode())
    digest.update(prompt.key)
    for array in arrays:
        digest.update(array.astype("<i4").tobytes())
    return digest.intdigest() >> 1


class ScoreMemory:
    """One reference's log-probs of each scored token, by key and equal on all ranks.

    They never travel in a batch, where they would be cast. Of a reply in an older checkpoint, only the sum is known.
    """

    def __init__(self, name: str) -> None:
        self.name = name  # a hash of all that decides a reply's score, beside its tokens
        self._spans: dict[int, range] = {}  # on the host, so that deciding what to score waits for nothing
        self._values = torch.zeros(0, dtype=torch.float32, device="cpu")
        self._used = 0

    def knows(self, key: int, tokens: int = 1) -> bool:
        """Return whether a reply has a score, in at least so many parts."""
        return len(self._spans.get(key, ())) >= tokens

    def values(self, keys: Sequence[int]) -> list[Tensor]:
        """Return the scores of known keys."""
        return [self._values[self._spans[key].start : self._spans[key].stop] for key in keys]

    def add(self, lengths: Mapping[int, int], values: Tensor) -> None:
        """Remember some scores. `values` holds them in the order of `lengths`, which gives each key's tokens."""
        end = self._used + len(values)
        with torch.inference_mode(False):
            if end > len(self._values):
                self._values = torch.cat([self._values[: self._used], self._values.new_empty(len(values) + end // 4)])
        self._values[self._used : end] = values
        for key, length in lengths.items():
            if not self.knows(key, length + 1):  # an older checkpoint's sum never replaces its parts
                self._spans[key] = range(self._used, self._used + length)
            self._used += length

    def move_to(self, device: torch.device) -> None:
        """Keep the scores on the device that needs them."""
        with torch.inference_mode(False):
            self._values = self._values.to(device)

    def learn(
        self, by_rank: Sequence[Mapping[int, int]], rank: int, requests: Mapping[int, Request], score: ScoreRequests
    ) -> None:
        """Score what each rank lacks. All ranks call `score` or none does, as a sharded reference needs.

        `by_rank` gives the scored tokens of each key, and `requests` are this rank's. Where several ranks lack a key,
        the first of them scores it.
        """
        lengths: dict[int, int] = {}
        starts, mine = [0], []
        for owner, lacking in enumerate(by_rank):
            new = {key: length for key, length in lacking.items() if key not in lengths}
            lengths |= new
            starts.append(starts[-1] + sum(new.values()))
            if owner == rank:
                mine = [requests[key] for key in new]
        if not lengths:
            return
        fresh = self._values.new_zeros(starts[-1])
        if scored := score(mine):
            fresh[starts[rank] : starts[rank + 1]] = torch.cat(scored)
        self.add(lengths, sum_ranks(fresh, len(by_rank)))

    def stored(self, keys: Sequence[int] | None = None) -> StoredScores:
        """Return the scores of some keys, or of all, on the host."""
        keys = list(self._spans) if keys is None else keys
        values = self._values.cpu().numpy()
        parts = [values[self._spans[key].start : self._spans[key].stop] for key in keys]
        return StoredScores(
            keys=torch.from_numpy(np.array(keys, np.int64)),
            lengths=torch.from_numpy(np.array([len(part) for part in parts], np.int64)),
            values=torch.from_numpy(np.concatenate([values[:0], *parts])),
        )

    def restore(self, stored: StoredScores) -> None:
        """Remember what `stored` gave."""
        self.add(dict(zip(stored["keys"].tolist(), stored["lengths"].tolist(), strict=True)), stored["values"])
