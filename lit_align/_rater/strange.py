"""Finds replies that are unlike anything that a rater has seen, such as garbled ones. A rater is blind to them."""

from collections.abc import Iterator, Sequence

import numpy as np

from lit_align._rater.impressions import Impression

USUAL = 0.95  # the share of the starting model's own replies, and of the liked ones, that set the limit of surprise
RUN = 3  # tokens


def are_strange(seen: Sequence[Impression], own: Sequence[Impression], liked: Sequence[Impression]) -> np.ndarray:
    """Return which replies hold a token that surprises the starting model more than its `own` and `liked` ones do.

    A token is excused where a liked reply has it behind the same two tokens: users may like what the model finds rare.
    """
    limit = max(np.quantile([each.surprise.max() for each in known], USUAL) for known in (own, liked) if known)
    suspects = [set(_runs(each, each.surprise > limit)) for each in seen]
    unexcused = set().union(*suspects)
    for each in liked:
        unexcused.difference_update(_runs(each, np.ones(len(each.ids), bool)))
    return np.array([not unexcused.isdisjoint(runs) for runs in suspects])


def _runs(impression: Impression, wanted: np.ndarray) -> Iterator[tuple[int, ...]]:
    """Yield the run of tokens that ends on each wanted one."""
    ids = [-1] * (RUN - 1) + impression.ids.tolist()
    return (tuple(ids[at : at + RUN]) for at in np.flatnonzero(wanted))
