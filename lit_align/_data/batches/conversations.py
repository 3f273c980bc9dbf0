"""Orders and bundles rows so that a conversation is computed once."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from lit_align._core.batch import SHORTEST_SHARED, Continuations, Row


def balanced_places(conversation: np.ndarray, place: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a place for each row's conversation, in an order that keeps two lists of rows level with each other.

    `first` and `second` are the rows of each label, equally many. Sorted by the result and interleaved, the rows of one
    conversation lie close together. `place` is a random order to start from.
    """
    size = conversation.max() + 1
    lean = np.bincount(conversation[first], minlength=size) - np.bincount(conversation[second], minlength=size)
    in_order = conversation[np.argsort(place, kind="stable")]
    waiting: dict[int, deque[int]] = {}  # by lean
    arrivals = deque(dict.fromkeys(in_order.tolist()))
    for number in arrivals:
        waiting.setdefault(int(lean[number]), deque()).append(number)
    places, level = np.full(size, -1), 0
    for at in range(size):
        while places[arrivals[0]] >= 0:
            arrivals.popleft()
        # While the lists are level, the next in the random order. Otherwise, the one that brings them closest.
        chosen = int(lean[arrivals[0]]) if level == 0 else min(waiting, key=lambda each: abs(level + each))
        places[waiting[chosen].popleft()] = at
        level += chosen
        if not waiting[chosen]:
            del waiting[chosen]
    return places[conversation]


def tokens_of(rows: Sequence[Row]) -> int:
    """Return the most tokens that one pass over these rows feeds."""
    continuations = Continuations(row.prompt for row in rows)
    prompts = [np.frombuffer(key, np.int32) for key in continuations.keys]
    total = len(prompts[0])
    for before, prompt in pairwise(prompts):
        shortest = min(len(before), len(prompt))
        differing = np.flatnonzero(before[:shortest] != prompt[:shortest])
        shared = differing[0] if len(differing) else shortest
        total += len(prompt) - max(shared - SHORTEST_SHARED, 0)
    replies = {
        (row.prompt.key, reply.ids.tobytes(), reply.scored.tobytes()): len(reply.ids)
        for row in rows
        for reply in row.replies
        if continuations.holder((row.prompt, reply)) is None
    }
    return int(total + sum(replies.values()))
