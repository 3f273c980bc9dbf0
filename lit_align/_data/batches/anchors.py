"""Gives some training rows an unrated turn each, on which the anchor holds the policy to its reference."""

from collections.abc import Iterable

import numpy as np

from lit_align._core.batch import Row
from lit_align._data.tokens.split import Split

EVERY = 4  # training rows for each unrated turn, so that the cost follows the rated rows


class Anchors:
    """The unrated turns that a run trains on. Each goes with its row, so no layout or resume changes a step."""

    def __init__(self, train: Split, unrated: Split) -> None:
        self.fingerprint = unrated.fingerprint
        self._unrated = unrated
        self._chosen = np.random.default_rng(0).permutation(len(unrated))[: -(-len(train) // EVERY)]
        self.tokens = np.zeros(len(train), np.int64)  # that each training row brings with it
        self.tokens[: EVERY * len(self._chosen) : EVERY] = unrated.tokens[self._chosen]

    def __len__(self) -> int:
        return len(self._chosen)

    def __getitem__(self, index: int) -> Row:
        return self._unrated[int(self._chosen[index])]

    def of(self, rows: Iterable[int]) -> list[Row]:
        """Return the turns that go with some training rows."""
        return [self[row // EVERY] for row in rows if self.tokens[row]]
