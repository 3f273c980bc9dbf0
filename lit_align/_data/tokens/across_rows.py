"""What can be settled only once a whole source is read.

That is the pairs among a prompt's rows, the votes on one reply, and the rows that would teach both labels for one
reply, though no two people disagreed about it.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lit_align._data.files.reader import Reader, RecordOrigin
from lit_align._data.formats.candidates import make_pairs, prompt_key
from lit_align._data.formats.columns import Seen
from lit_align._data.formats.example import Dropped, Example, Found, Scored

COMPARED = ["digest", "text", "group", "desirable", "side", "cut"]  # of the token cache, which this needs


class Placed(NamedTuple):
    """An example on its way to become a row."""

    place: RecordOrigin
    item: Found
    side: str | None = None  # for half a pair


def paired_by_prompt(held: list[Placed], reader: Reader, pairing: str, min_gap: float) -> Iterator[list[Placed]]:
    """The pairs of each prompt's scored rows, each at the place of its better reply. Any other item comes alone."""
    groups: defaultdict[str | int, list[Placed]] = defaultdict(list)
    for at, placed in enumerate(held):
        groups[prompt_key(placed.item.examples[0]) if isinstance(placed.item, Scored) else at].append(placed)
    for group in groups.values():
        items = [placed.item for placed in group if isinstance(placed.item, Scored)]
        if items:
            scored = Scored([item.examples[0] for item in items], [item.scores[0] for item in items])
            with reader.at(group[0].place, Seen()):
                group = [Placed(group[at].place, pair) for at, pair in make_pairs(scored, pairing, min_gap)]
        yield group


def by_majority(held: list[Placed]) -> list[Placed]:
    """Of the votes on one reply or pair, the first on the winning side stays. The others are dropped."""
    votes: defaultdict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for at, (_, example, _) in enumerate(held):
        if isinstance(example, Example):
            replies = [json.dumps(reply, sort_keys=True) for reply in example.completions]
            in_favour = example.desirable and replies == sorted(replies)
            votes[prompt_key(example) + "".join(sorted(replies))][in_favour].append(at)
    reasons: dict[int, str] = {}
    for sides in votes.values():
        fewer, more = sorted(sides, key=len)
        if len(fewer) == len(more):
            reasons |= dict.fromkeys(fewer + more, "tie")
        else:
            reasons |= dict.fromkeys(fewer, "outvoted") | dict.fromkeys(more[1:], "duplicate")
    return [
        placed._replace(item=Dropped(reasons[at], placed.item.label))
        if at in reasons and isinstance(placed.item, Example)
        else placed
        for at, placed in enumerate(held)
    ]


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
