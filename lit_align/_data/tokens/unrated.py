"""Samples the assistant's turns that nobody rated. Only the records that are drawn are parsed and tokenized."""

import heapq
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import xxhash

from lit_align._data.files.reader import Reader, Record
from lit_align._data.formats.columns import Seen
from lit_align._data.formats.example import Example, is_scored
from lit_align._data.formats.parser import Parser
from lit_align._data.tokens.across_rows import Placed
from lit_align._data.tokens.build import Builder
from lit_align._data.tokens.encoder import Encoder
from lit_align._data.tokens.likeness import TextKeys
from lit_align._data.tokens.store import Write
from lit_align._data.tokens.workers import in_chunks

MOST_OF_A_RECORD = 16  # turns, so that a few long chats do not fill the sample


class Draw(NamedTuple):
    """Which turns to draw."""

    turns: int
    rated: frozenset[int]  # the hashes of the prompts that have a rated reply, and so are left out


class UnratedBuilder(Builder):
    """Writes a sample of one source's unrated turns to the token cache. The parser must read for prompts."""

    def __init__(self, reader: Reader, parser: Parser, encoder: Encoder, draw: Draw) -> None:
        super().__init__(reader, parser, encoder)
        self._draw = draw

    def build(self, write: Write) -> dict[str, Any]:
        """Write the sample, and return its counts. A turn that cannot be used is no error, and there may be none."""
        seen = Seen()
        sample = self._sample(seen)
        self._read_again_if_needed(seen)
        for part in in_chunks(self._tokenize, sample):
            write(part.rows)
            seen.update(part.seen)
        return self._counts(seen, left_out=[])

    def _sample(self, seen: Seen) -> list[Placed]:
        """Return the turns of the records with the highest lots, in the source's order."""
        drawn: list[tuple[int, list[Placed]]] = []  # a heap, by each record's lot
        total = 0
        for record in self.reader:
            lot = xxhash.xxh3_64_intdigest(str(record.place.record).encode())
            if total >= self._draw.turns and lot < drawn[0][0]:
                continue
            with self.reader.at(record.place, seen):
                if turns := self._turns_of(record, seen):
                    heapq.heappush(drawn, (lot, turns))
                    total += len(turns)
            while drawn and total - len(drawn[0][1]) >= self._draw.turns:
                total -= len(heapq.heappop(drawn)[1])
        return sorted((turn for _, turns in drawn for turn in turns), key=lambda turn: turn.place.record)

    def _turns_of(self, record: Record, seen: Seen) -> list[Placed]:
        """Return some of a record's unrated turns, one for each prompt."""
        hashes = TextKeys()
        turns: dict[int, Placed] = {}
        for found, values in zip(self.reader.parsed(record, self.parser, seen), record.side_values, strict=True):
            place = record.place._replace(side_values=values)
            for example in (each for item in found if isinstance(item, Example) for each in _single_turns(item)):
                prompt = hashes.of(example)["group"]
                if prompt not in self._draw.rated and not self._why_dropped(example):
                    turns.setdefault(prompt, Placed(place, example))
        kept = set(random.Random(record.place.record).sample(list(turns), min(len(turns), MOST_OF_A_RECORD)))
        return [turn for prompt, turn in turns.items() if prompt in kept]


def _single_turns(example: Example) -> Iterator[Example]:
    """Yield each of the assistant's turns that follows a question, as the reply to all turns before it."""
    example = example._replace(completions=example.completions[:1], desirable=True)
    if not example.is_chat:
        yield example
        return
    turns = example.prompt + example.completions[0]
    asked = False
    for at, turn in enumerate(turns):
        asked = asked or turn["role"] == "user"
        if asked and is_scored(turn):
            yield example._replace(prompt=turns[:at], completions=([turn],), turn=at)
