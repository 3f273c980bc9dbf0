"""The phrases whose share of replies rose and fell most, so that a person sees what the model has learned to say."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

LONGEST = 6  # words
SHOWN = 5  # in each direction
DEVIATIONS = 3  # a change must pass so many, since thousands of phrases are tried
OVERLAP = 0.8  # a phrase is not shown if this share of its replies holds one that is

# Each Chinese or Japanese character counts as a word, and so does each mark.
_WORD = re.compile(r"\s*(?:[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+(?:['’]\w+)?|\S)")


class Phrase(TypedDict):
    """A phrase, and the share of each model's replies that hold it."""

    text: str
    before: float
    after: float


def changed(before: Sequence[str], after: Sequence[str]) -> dict[str, list[Phrase]]:
    """Return the phrases that `rose` and that `fell`, among pairs of replies to the same prompts."""
    holders: defaultdict[str, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
    for side, replies in enumerate((before, after)):
        for number, reply in enumerate(replies):
            for phrase in _phrases(reply):
                holders[phrase][side].add(number)
    count, found = len(before), {}
    for direction, order in (("rose", 1), ("fell", -1)):
        gaining = _most_gained({phrase: sides[::order] for phrase, sides in holders.items()})
        found[direction] = [
            Phrase(text=phrase, before=len(holders[phrase][0]) / count, after=len(holders[phrase][1]) / count)
            for phrase in gaining
        ]
    return found


def _phrases(reply: str) -> set[str]:
    words = _WORD.findall(reply)
    starts = [at for at, word in enumerate(words) if word[-1].isalnum()]
    spans = [(start, end) for start in starts for end in range(start, min(start + LONGEST, len(words)))]
    return {" ".join("".join(words[start : end + 1]).split()) for start, end in spans if words[end][-1].isalnum()}


def _most_gained(holders: dict[str, Sequence[set[int]]]) -> list[str]:
    """Return the phrases that gained most replies for how common they are. Each is the longest of its near twins."""
    gain = {
        phrase: (len(new) - len(old)) / (len(new) + len(old)) ** 0.5
        for phrase, (old, new) in holders.items()
        if len(new) - len(old) > DEVIATIONS * len(old ^ new) ** 0.5
    }
    shown: list[str] = []
    for phrase in sorted(gain, key=lambda phrase: (-gain[phrase], phrase)):
        own = holders[phrase][1]
        if len(shown) < SHOWN and all(len(own & holders[other][1]) < OVERLAP * len(own) for other in shown):
            twins = [other for other in gain if phrase in other and gain[other] >= OVERLAP * gain[phrase]]
            shown.append(max(twins, key=lambda twin: (len(twin), twin)))
    return list(dict.fromkeys(shown))
