"""The reference's scores on disk. Each file holds some keys and their scores, and is named by a hash of its bytes."""

import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import cast

import numpy as np
import torch
import xxhash
from safetensors import torch as safetensors

from lit_align._checkpoint.format import StoredScores
from lit_align._core import disk
from lit_align._core.batch import PreparedData, Request, Rows, Side
from lit_align._core.cache import mark_used
from lit_align._core.packing import pack
from lit_align._core.ranks import from_first_rank, gather_ranks
from lit_align._models.placement import Placement
from lit_align._reference.memory import ScoreMemory, ScoreRequests, key_of

FORMAT_VERSION = 5
STORE_EVERY = 300  # seconds of scoring that a kill can cost

# One reply of a run's data: where to find it, and what decides the pass that it goes into.
_FIELDS = ("key", "split", "row", "side", "prompt", "prompt_length", "reply_length", "scored")
_REPLY = np.dtype([(name, np.int64) for name in _FIELDS])


class ScoreCache:
    """The scores that some splits need. The first rank's disk decides what is known, so that all ranks agree."""

    def __init__(
        self, memory: ScoreMemory, splits: Sequence[Rows], sides: Sequence[Side], placement: Placement
    ) -> None:
        """Read the rows, and put their stored scores into `memory`. All ranks call this together."""
        self.splits = splits
        self._memory, self._sides, self._placement = memory, sides, placement
        self._folder = disk.cache_folder("reference")
        self._prefix = f"v{FORMAT_VERSION}-{memory.name}-"
        self._replies = self._distinct_replies()
        found = self._read() if placement.rank == 0 else []
        self._stored: set[int] = set()
        for stored in from_first_rank(found, placement.world_size):
            memory.restore(stored)
            self._stored.update(stored["keys"].tolist())

    def missing(self, *, by_token: bool) -> np.ndarray:
        """Return the replies that have no score yet, with a prompt's together, so that it is computed once."""
        needs = self._replies[["key", "scored"]].tolist()
        unknown = np.array([not self._memory.knows(key, scored if by_token else 1) for key, scored in needs], bool)
        return np.sort(self._replies[unknown], order="prompt")

    def fill(
        self, score: ScoreRequests, data: PreparedData, between: Callable[[], None], *, by_token: bool, quiet: bool
    ) -> None:
        """Score all that is missing, and store it, however it ends. `between` may raise to stop."""
        from tqdm.auto import tqdm

        rank, ranks = self._placement.rank, self._placement.world_size
        passes = self._passes(self.missing(by_token=by_token), data)
        if not passes:
            return
        disk.prepare_to_write("reference")
        passes += [self._replies[:0]] * (-len(passes) % ranks)
        stored_at = time.monotonic()
        starts = range(0, len(passes), ranks)
        try:
            for start in tqdm(starts, "Scoring the reference", disable=quiet or rank > 0, leave=False):
                by_rank = [dict(replies[["key", "scored"]].tolist()) for replies in passes[start : start + ranks]]
                requests = {int(reply["key"]): self._request(reply) for reply in passes[start + rank]}
                self._memory.learn(by_rank, rank, requests, score)
                between()
                if time.monotonic() - stored_at > STORE_EVERY:
                    self._store()
                    stored_at = time.monotonic()
        finally:
            self._store()

    def _passes(self, missing: np.ndarray, data: PreparedData) -> list[np.ndarray]:
        """Return the missing replies in passes of the size that training takes."""

        def pieces(at: int) -> dict[Hashable, int]:
            if not data.max_tokens:
                return {at: 1}
            reply = missing[at]
            return {("prompt", int(reply["prompt"])): int(reply["prompt_length"]), at: int(reply["reply_length"])}

        size = data.max_tokens or data.batch_size * len(self._sides)
        return [missing[places] for places in pack(range(len(missing)), size, pieces)]

    def _request(self, reply: np.void) -> Request:
        row = self.splits[reply["split"]][int(reply["row"])]
        return row.prompt, row.side(self._sides[reply["side"]])

    def _distinct_replies(self) -> np.ndarray:
        """Return each distinct reply of the splits. Each rank reads a share of the rows."""
        rank, ranks = self._placement.rank, self._placement.world_size
        mine = []
        for number, split in enumerate(self.splits):
            for index in range(rank, len(split), ranks):
                row = split[index]
                for side, reply in enumerate(map(row.side, self._sides)):
                    sizes = len(row.prompt), len(reply.ids), reply.scored.sum()
                    mine.append((key_of(row.prompt, reply), number, index, side, key_of(row.prompt), *sizes))
        replies = np.concatenate(gather_ranks(np.array(mine, _REPLY), ranks))
        _, firsts = np.unique(replies["key"], return_index=True)
        return replies[firsts]

    def _read(self) -> list[StoredScores]:
        """Return what each whole file holds of our replies."""
        found = []
        for path in sorted(self._folder.glob(f"{self._prefix}*.safetensors")):
            with suppress(OSError):  # `cache` may have just removed it
                content = path.read_bytes()
                if path.name != self._name_of(content):
                    continue
                stored = cast(StoredScores, safetensors.load(content))
                ours = torch.from_numpy(np.isin(stored["keys"].numpy(), self._replies["key"]))
                if ours.any():
                    mark_used(path)
                    values = stored["values"][ours.repeat_interleave(stored["lengths"])]
                    found.append(
                        StoredScores(keys=stored["keys"][ours], lengths=stored["lengths"][ours], values=values)
                    )
        return found

    def _store(self) -> None:
        """Write the scores that no file holds yet. If any is not finite, the next job computes them again."""
        needs = self._replies[["key", "scored"]].tolist()
        new = [key for key, scored in needs if self._memory.knows(key, scored) and key not in self._stored]
        stored = self._memory.stored(new)
        if new and stored["values"].isfinite().all():
            content = safetensors.save(cast(dict, stored))
            path = self._folder / self._name_of(content)
            with disk.lock(self._folder.with_suffix(".lock")), disk.replacing(path) as staged:
                staged.write_bytes(content)
        self._stored.update(new)

    def _name_of(self, content: bytes) -> str:
        return f"{self._prefix}{xxhash.xxh3_128_hexdigest(content)}.safetensors"
