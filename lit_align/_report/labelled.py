"""What a report learns from the labelled rows: what liked replies are like, and a rater."""

from collections.abc import Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from lit_align._data.tokens.split import Split
from lit_align._generation.sampling import Reply
from lit_align._rater import impressions
from lit_align._rater.impressions import Impression
from lit_align._rater.rater import Rater
from lit_align._rater.thumbs import Thumbs, thumbs_of

LOOKED_AT = 512  # rows of each split, for what liked replies are like
FEWEST_NEW_TOKENS, MOST_NEW_TOKENS, UNKNOWN_NEW_TOKENS = 64, 1024, 256


class Labelled:
    """The labelled rows, in the tokens of the model before. There may be none."""

    def __init__(self, splits: Sequence[Split], tokenizer: Any, max_rows: int | None) -> None:
        self.thumbs: Thumbs | None = None  # once they are read
        self._splits, self._tokenizer, self._max_rows = splits, tokenizer, max_rows
        self._seen: list[Impression] = []
        samples = [split.sample(LOOKED_AT) for split in splits]
        liked = [split[index].reply for split in samples for index in np.flatnonzero(split.desirable).tolist()]
        self._liked_ids = [reply.ids[reply.scored][:-1].tolist() for reply in liked]  # without the end token

    def room(self, call_tokens: float) -> int:
        """Return how many tokens a sampled reply may have: half as many again as a typical liked one, or tool call."""
        if not self._liked_ids:
            return UNKNOWN_NEW_TOKENS
        typical = max(float(np.median([len(ids) + 1 for ids in self._liked_ids])), call_tokens)
        return int(np.clip(1.5 * typical + 16, FEWEST_NEW_TOKENS, MOST_NEW_TOKENS))

    def as_replies(self, limit: int) -> list[Reply]:
        """Return some liked replies, as if they had been sampled with this limit of tokens."""
        return [Reply(self._tokenizer.decode(ids[:limit]), ids[:limit], len(ids) < limit) for ids in self._liked_ids]

    def liked_impressions(self, model: Any) -> list[Impression]:
        """Return what the model before makes of the liked replies. The first call reads the rows, for the rater too."""
        if self._splits and self.thumbs is None:
            self.thumbs = thumbs_of(self._splits, model, self._max_rows)
            print(f"For the report, the model before: reading {len(self.thumbs.liked):,} labelled replies", flush=True)
            self._seen = impressions.read(model, self.thumbs.requests)
        return list(compress(self._seen, self.thumbs.liked)) if self.thumbs else []

    @cached_property
    def rater(self) -> Rater | None:
        """The rater of the rows that were read, unless too few have one of the labels."""
        if self.thumbs is None or not Rater.can_fit(self.thumbs.liked, self.thumbs.group):
            return None
        return Rater(self._seen, self.thumbs.liked, self.thumbs.group)
