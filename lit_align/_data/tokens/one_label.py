"""Finds the rows that would teach both labels for one reply, though no two people disagreed about it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

COLUMNS = ["digest", "text", "group", "desirable", "side", "cut"]  # of the token cache, which this needs


def rows_to_drop(rows: pa.Table) -> dict[int, str]:
    """Return the numbers of the single-reply rows to leave out, each with the reason."""
    reasons = dict(_ranked_replies(rows))
    kept = np.ones(len(rows), bool)
    kept[list(reasons)] = False
    return reasons | dict(_equal_tokens(rows, kept))


def _ranked_replies(rows: pa.Table) -> Iterator[tuple[int, str]]:
    """Where pairs rank three replies or more, keep one row for each reply, labelled by its wins less its losses."""
    halves = np.flatnonzero(rows["side"].is_valid().to_numpy())
    group, text, desirable = (rows[name].to_numpy() for name in ("group", "text", "desirable"))
    prompts, replies = np.unique(np.unique(np.stack([group, text], 1)[halves], axis=0)[:, 0], return_counts=True)
    appearances = defaultdict(list)
    for row in halves[np.isin(group[halves], prompts[replies > 2])].tolist():
        appearances[text[row]].append(row)
    for same_reply in appearances.values():
        lead = sum(1 if desirable[row] else -1 for row in same_reply)
        if lead == 0:
            yield from ((row, "tie") for row in same_reply)
            continue
        kept = next(row for row in same_reply if desirable[row] == (lead > 0))
        yield from ((row, "reply of several pairs") for row in same_reply if row != kept)


def _equal_tokens(rows: pa.Table, kept: np.ndarray) -> Iterator[tuple[int, str]]:
    """Drop different texts that have the same tokens and opposite labels, as a cut or a template can leave them."""
    digest, text, desirable = (rows[name].to_numpy() for name in ("digest", "text", "desirable"))
    contested = np.intersect1d(digest[kept & desirable], digest[kept & ~desirable])
    equal = defaultdict(list)
    for row in np.flatnonzero(kept & np.isin(digest, contested)).tolist():
        equal[digest[row]].append(row)
    for same_tokens in equal.values():
        if len(set(text[same_tokens])) > 1:
            yield from ((row, "same tokens with the opposite label") for row in same_tokens)
