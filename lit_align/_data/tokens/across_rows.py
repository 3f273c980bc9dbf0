"""What can be settled only once a whole source is read: pairs among a prompt's rows, and votes on one reply."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lit_align._data.files.reader import Reader, RecordOrigin
from lit_align._data.formats.candidates import make_pairs, prompt_key
from lit_align._data.formats.columns import Seen
from lit_align._data.formats.example import Dropped, Example, Found, Scored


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
