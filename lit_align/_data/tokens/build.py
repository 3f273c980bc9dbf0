"""From a source's records to cached rows, with each one counted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from tqdm.auto import tqdm

from lit_align._chat.templates import REASONING
from lit_align._core.errors import UserError, did_you_mean, visible
from lit_align._data.files.reader import Reader, Record, RecordOrigin, side_columns
from lit_align._data.formats.candidates import make_pairs, prompt_key, vote_of
from lit_align._data.formats.columns import Seen, normalized
from lit_align._data.formats.example import Dropped, Example, Found, Scored, Turn
from lit_align._data.formats.feedback import count_joined
from lit_align._data.formats.parser import NO_TEXT, Parser
from lit_align._data.formats.whole_source import refuse_guesses
from lit_align._data.tokens.as_generated import sampled_tokens, stretches
from lit_align._data.tokens.encoder import Encoder, Fitted, refuse_formatted
from lit_align._data.tokens.long_prompts import LongPrompts, NoShortcut
from lit_align._data.tokens.read_report import by_reason, counts_of
from lit_align._data.tokens.store import RowWriter, Write
from lit_align._data.tokens.workers import in_chunks

COMPARED = ["digest", "text", "group", "desirable", "side", "cut"]  # of the token cache, to find rows to drop


class Placed(NamedTuple):
    """An example on its way to become a row."""

    place: RecordOrigin
    item: Found
    side: str | None = None  # for half a pair


class _Part(NamedTuple):
    """What became of a run of records, in whichever process."""

    rows: pa.RecordBatch
    seen: Seen
    held: list[Placed]  # what waits until the whole source is read


class Builder:
    """Reads one source, tokenizes its examples and writes them to the token cache.

    Most examples are tokenized as they are read. Those that depend on other rows are held, and tokenized afterwards.
    """

    def __init__(self, reader: Reader, parser: Parser, encoder: Encoder) -> None:
        self.reader, self.parser, self.encoder, self.settings = reader, parser, encoder, parser.settings
        self.use, self.voting = parser.use, self.settings.duplicates == "majority"
        self.pairing = self.settings.pairing if self.use == "pairs" else "best_worst"

    def build(self, write: Write) -> dict[str, Any]:
        """Write the source's rows, and return their counts."""
        source, seen = self.reader.source, Seen()
        held: list[Placed] = []
        written: list[pa.RecordBatch] = []

        def run(function: Callable[[list[Any]], _Part], items: Iterable[Any]) -> None:
            title = f"Preparing {visible(source.name)}"
            for part in in_chunks(function, tqdm(items, title, leave=False, unit=" rows", delay=2)):
                write(part.rows)
                seen.update(part.seen)
                held.extend(part.held)
                written.append(part.rows.select(COMPARED))
                self.parser.learned.require_current(seen)

        run(self._read, self.reader)
        refuse_guesses(seen, source.name)
        run(self._tokenize, self._settle(held, seen))
        left_out = _leave_out(pa.Table.from_batches(written), seen) if written and self.use == "labels" else []
        refuse_formatted(seen["formatted", True], seen["formatted", True] + seen["formatted", False], source.name)
        counts = self._counts(seen, left_out)
        if not counts["kept"]:
            raise UserError(self._why_empty(counts, seen))
        return counts

    def _counts(self, seen: Seen, left_out: list[int]) -> dict[str, Any]:
        """Return what the token cache keeps beside the rows."""
        counts = counts_of(seen)
        if feedback := self.parser.feedback:
            joined = count_joined(seen.of("joined"), self.reader.source.name)
            counts["feedback"] = {"joined": joined, "own_labels": seen["own label", None]}
            if not (joined or counts["kept"]) and "unrated" in counts["dropped"]:
                raise feedback.no_match(counts["columns"])
        beside = {normalized(part) for name in side_columns(self.settings) for part in (name, name.partition(".")[0])}
        unused = [name for name in counts["columns"] if not (seen["used", name] or normalized(name) in beside)]
        return counts | {
            "remarks": [*self.reader.source.remarks, *((None, text) for text in seen.of("remark"))],
            "together": max(seen.of("pairs of a prompt"), default=0) > 1,
            "left_out": left_out,
            "joins": list(seen.of("joined")),
            "images": list(seen.of("image")),
            "image_files": list(seen.of("image file")),
            "unused": unused[:100],
        }

    def _read(self, records: list[Record]) -> _Part:
        writer, seen = RowWriter(), Seen({("record", None): len(records)})
        held: list[Placed] = []
        for record in records:
            with self.reader.at(record.place, seen):
                items = list(self._items(record, seen))
                self._add([placed for placed in items if not self._waits(placed.item)], writer, seen)
                held += [placed for placed in items if self._waits(placed.item)]
        return _Part(writer.batch(), seen, held)

    def _waits(self, item: Found) -> bool:
        return isinstance(item, Scored) or (self.voting and isinstance(item, Example))

    def _items(self, record: Record, seen: Seen) -> Iterator[Placed]:
        """Yield a record's examples. Scored replies become pairs, unless other rows may hold more of them."""
        if not record.rows:
            yield Placed(record.place, Dropped("left out by data.transform"))
        for placed in self._found(record, seen):
            items: list[Found] = [placed.item]
            if isinstance(placed.item, Scored) and placed.item.complete:
                items = [pair for _, pair in self._pairs(placed.item, seen)]
            for item in items:
                yield from self._for_the_loss(Placed(placed.place, item))

    def _found(self, record: Record, seen: Seen) -> Iterator[Placed]:
        """Yield what a record's rows hold."""
        for found, values in zip(self.reader.parsed(record, self.parser, seen), record.side_values, strict=True):
            for item in found:
                yield Placed(record.place._replace(side_values=values), item)

    def _pairs(self, scored: Scored, seen: Seen) -> list[tuple[int, Example | Dropped]]:
        """Return a prompt's pairs as `make_pairs` does, and count them."""
        pairs = make_pairs(scored, self.pairing, self.settings.min_gap)
        seen["pairs of a prompt", sum(isinstance(pair, Example) for _, pair in pairs)] += 1
        return pairs

    def _for_the_loss(self, placed: Placed) -> list[Placed]:
        """A pair is split here where its sides go different ways. Otherwise they are cut to fit together."""
        example = placed.item
        if not isinstance(example, Example):
            return [placed]
        if self.use == "pairs" and not example.is_pair:
            raise UserError(
                "This loss needs pairs (chosen and rejected), and this row is one reply with a label. "
                "KTO trains on such data: --model.loss KTO. If several rows rate replies to the same prompt, "
                "data.columns: {score: NAME} makes pairs of them."
            )
        apart = self.use == "replies" or (self.use == "labels" and self.voting)
        if not (apart and example.is_pair) or example.completions[0] == example.completions[1]:
            return [placed]
        return [Placed(placed.place, *half) for half in zip(example.sides(), ("chosen", "rejected"), strict=True)]

    def _settle(self, held: list[Placed], seen: Seen) -> list[Placed]:
        """Return the held examples, with each prompt's scored rows as pairs, each at the place of its better reply."""
        groups: defaultdict[str | int, list[Placed]] = defaultdict(list)
        for at, placed in enumerate(held):
            groups[prompt_key(placed.item.examples[0]) if isinstance(placed.item, Scored) else at].append(placed)
        settled: list[Placed] = []
        for group in groups.values():
            if items := [placed.item for placed in group if isinstance(placed.item, Scored)]:
                scored = Scored([item.examples[0] for item in items], [item.scores[0] for item in items])
                with self.reader.at(group[0].place, seen):
                    group = [Placed(group[at].place, pair) for at, pair in self._pairs(scored, seen)]
            settled += group
        return _by_majority(settled) if self.voting else settled

    def _tokenize(self, settled: list[Placed]) -> _Part:
        writer, seen = RowWriter(), Seen()
        for _, of_record in groupby(settled, key=lambda placed: placed.place.record):
            items = list(of_record)
            with self.reader.at(items[0].place, seen):
                self._add(items, writer, seen)
        return _Part(writer.batch(), seen, [])

    def _add(self, items: list[Placed], writer: RowWriter, seen: Seen) -> None:
        """Write and count a record's rows. A record that turns out to be bad leaves nothing behind."""
        try:
            with writer.all_or_none():
                seen.update(self._write(items, writer, shortcuts=True))
        except NoShortcut:
            with writer.all_or_none():
                seen.update(self._write(items, writer, shortcuts=False))

    def _write(self, items: list[Placed], writer: RowWriter, *, shortcuts: bool) -> Seen:
        ready = [placed._replace(item=each) for placed in items for each in self._to_score(placed.item)]
        last = max((at for at, placed in enumerate(ready) if isinstance(placed.item, Example)), default=0)
        long_prompts, seen = LongPrompts(self.encoder), Seen()
        for at, (place, example, side) in enumerate(ready):
            if not isinstance(example, Example):
                seen["dropped", example] += 1
                continue
            was_plain = not example.is_chat
            outcome: Fitted | Dropped | None = self._why_dropped(example)
            if outcome is None:
                if was_plain:
                    seen["formatted", self.encoder.looks_formatted(example, chat=self.parser.chat)] += 1
                example = example.as_chat() if self.parser.chat else example
                whole = sampled_tokens(example, self.encoder)
                if whole is None and shortcuts:
                    whole = long_prompts.tokens(example, is_last=at == last)
                outcome = self.encoder.fit(example, whole)
            # Each row to make: its text, which of the fitted replies it holds, and which side of a pair it is.
            rows = [(example, slice(2), side)]
            if example.is_pair and self.use != "pairs":
                rows = list(zip(example.sides(), (slice(1), slice(1, 2)), ("chosen", "rejected"), strict=True))
            for row, replies, side in rows:
                if isinstance(outcome, Dropped):
                    seen["dropped", (outcome.reason, row.label)] += 1
                    continue
                writer.add(row, outcome, outcome.tokens.replies[replies], place, side)
                seen["kept", row.label] += 1
                seen["cut", (outcome.cut, row.label)] += bool(outcome.cut)
                seen.update(("flag", flag) for flag in sorted(outcome.tokens.flags))
                seen["flag", "empty reply"] += [{"role": "assistant", "content": ""}] in row.as_chat().completions
                seen["plain", None] += was_plain
        return seen

    def _to_score(self, example: Any) -> Sequence[Example | Dropped]:
        """Return the parts of an example that are scored, each as it was generated."""
        if isinstance(example, Dropped) or not example.is_chat or self._why_dropped(example):
            return [example]
        if example.is_pair and self.use != "pairs" and any(len(reply) > 1 for reply in example.completions):
            sides = [part for side in example.sides() for part in self._to_score(side)]
            if sides != example.sides():
                return sides
        unmasked = example.without_masked_ends()
        return stretches(unmasked, self.encoder) if unmasked else [Dropped("masked", example.label)]

    def _why_dropped(self, example: Example) -> Dropped | None:
        if reason := example.unread:
            return Dropped(reason)
        if example.is_pair and example.completions[0] == example.completions[1]:
            return Dropped("tie")
        if self.use == "replies" and not example.desirable:
            return Dropped("not for SFT")
        chat = example.as_chat()
        if all(not turn["content"] or turn["content"].isspace() for turn in chat.prompt):
            return Dropped("empty prompt")
        if example.desirable and all(map(_is_blank, chat.completions[0])):
            return Dropped("blank reply")
        return None

    def _why_empty(self, counts: dict[str, Any], seen: Seen) -> str:
        source, dropped = self.reader.source, counts["dropped"]
        if not counts["records"]:
            return f"{source.name} has no rows."
        message = f"{source.name} has no row to train on. Dropped: {by_reason(dropped)}."
        for first in counts["malformed"][:1]:
            message += f" The first is {source.files[first['file']]}:{first['line']}: {first['cause']}."
        if lines := [f"data.columns: {{label: {path}}}" for path in seen.of("may rate")][:5]:
            message += f" To take a column as the label, set {' or '.join(lines)}."
        if "unrated" in dropped or NO_TEXT in dropped:
            columns = ", ".join(map(repr, counts["columns"][:40]))
            for name in filter(None, self.parser.columns.mapping.values()):
                if name not in counts["mapped"]:
                    message += f" data.columns names {name!r}, which no row has.{did_you_mean(name, counts['columns'])}"
            message += (
                f" The columns are {columns}; data.columns names the one that rates: {{label: NAME}}, "
                "or score, scores or winner. Replies with no labels suit --model.loss SFT."
            )
        if any(reason.startswith("unread") for reason in dropped):
            message += " data.transform can put what is unread into the turn's text, or remove it if it is metadata."
        if "no other reply" in dropped:
            message += " Scored rows make pairs only where they share a prompt. KTO takes them one by one."
        if "too long for the model" in dropped:
            message += f" The model takes {self.encoder.limit:,} tokens. Set data.max_length to cut longer rows."
        if dropped.keys() & {"prompt too long", "replies equal once cut", "image cut off"}:
            message += f" Raise data.max_length, if the model allows: the limit is {self.encoder.limit:,} tokens."
        return message


def _is_blank(turn: Turn) -> bool:
    return not (turn["content"].strip() or "tool_calls" in turn or any(map(turn.get, REASONING)))


def _leave_out(rows: pa.Table, seen: Seen) -> list[int]:
    """Return the rows that would teach both labels for a reply on which nobody disagreed. Count them as dropped."""
    reasons = dict(_ranked_replies(rows))
    kept = np.ones(len(rows), bool)
    kept[list(reasons)] = False
    reasons.update(_equal_tokens(rows, kept))
    for row, reason in zip(rows.take(pa.array(reasons, pa.int64())).to_pylist(), reasons.values(), strict=True):
        label = "desirable" if row["desirable"] else "undesirable"
        seen["dropped", (reason, label)] += 1
        seen["kept", label] -= 1
        seen["cut", (row["cut"], label)] -= bool(row["cut"])
    return sorted(reasons)


def _by_majority(held: list[Placed]) -> list[Placed]:
    """Of the votes on one reply or pair, the first on the winning side stays. The others are dropped."""
    votes: defaultdict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for at, (_, example, _) in enumerate(held):
        if isinstance(example, Example):
            key, in_favour = vote_of(example)
            votes[key][in_favour].append(at)
    reasons: dict[int, str] = {}
    for sides in votes.values():
        fewer, more = sorted(sides, key=len)
        if len(fewer) == len(more):
            reasons |= dict.fromkeys(fewer + more, "tie")
        else:
            reasons |= dict.fromkeys(fewer, "outvoted") | dict.fromkeys(more[1:], "duplicate")
    for at, reason in reasons.items():
        held[at] = held[at]._replace(item=Dropped(reason, cast(Example, held[at].item).label))
    return held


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
