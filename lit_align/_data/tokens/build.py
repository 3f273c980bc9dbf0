"""From a source's records to cached rows, with each one counted."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from lit_align._chat.templates import REASONING
from lit_align._core.errors import UserError, did_you_mean, visible
from lit_align._data.files.reader import Reader, Record
from lit_align._data.formats.candidates import make_pairs, prompt_key
from lit_align._data.formats.example import BadRow, Dropped, Example, Scored, Turn
from lit_align._data.formats.parser import Parser
from lit_align._data.formats.whole_source import Learned, ReadAgain, refuse_guesses
from lit_align._data.settings import DataSettings
from lit_align._data.tokens import one_label
from lit_align._data.tokens.across_rows import Placed, by_majority, label_of, paired_by_prompt
from lit_align._data.tokens.encoder import Encoder, Fitted
from lit_align._data.tokens.likeness import likeness_keys
from lit_align._data.tokens.read_report import Tally, by_reason
from lit_align._data.tokens.store import SCHEMA, Write
from lit_align._data.tokens.workers import in_chunks


@dataclass
class _Part:
    """What became of a run of records, in whichever process."""

    tally: Tally = field(default_factory=Tally)
    rows: Any = field(default_factory=list)  # dicts, and in the end one Arrow batch
    held: list[Placed] = field(default_factory=list)  # what waits until the whole source is read


class Builder:
    """Reads one source, tokenizes its examples and writes them to the token cache.

    Most examples are tokenized as they are read. Those that depend on other rows are held, and tokenized afterwards.
    """

    def __init__(self, reader: Reader, parser: Parser, encoder: Encoder, settings: DataSettings) -> None:
        self.reader, self.parser, self.encoder, self.settings = reader, parser, encoder, settings
        self.use, self.voting = parser.use, settings.duplicates == "majority"
        self.pairing = settings.pairing if self.use == "pairs" else "best_worst"

    def build(self, write: Write) -> dict[str, Any]:
        source, tally = self.reader.source, Tally()
        held: list[Placed] = []
        written: list[pa.RecordBatch] = []

        def run(function: Any, items: Any, total: int | None) -> None:
            title = f"Preparing {visible(source.name)}"
            for part in in_chunks(function, tqdm(items, title, total, leave=False, unit=" rows", delay=2)):
                write(part.rows)
                tally.add(part.tally)
                held.extend(part.held)
                written.append(part.rows.select(one_label.COLUMNS))
                learned = Learned(*map(max, self.parser.learned, Learned.from_rows(tally.seen)))
                if learned != self.parser.learned:
                    raise ReadAgain(learned)

        run(self._read, self.reader, source.estimate_rows())
        refuse_guesses(tally.seen, source.name)
        if held:
            settled = self._settle(held, tally)
            run(self._tokenize, settled, len(settled))
        left_out = _leave_out(pa.Table.from_batches(written), tally) if written and self.use == "labels" else []
        if not tally.kept:
            raise UserError(self._why_empty(tally))
        return tally.to_dict() | {
            "remarks": [*source.remarks, *((None, text) for kind, text in tally.seen if kind == "remark")],
            "together": tally.together,
            "left_out": left_out,
            "mapped": [name for kind, name in tally.seen if kind == "found"],
            "columns": _columns(tally),
            "unused": [name for name in tally.to_dict()["unused"] if not self.reader.side.reads(name)],
        }

    def _read(self, records: list[Record]) -> _Part:
        part = _Part()
        tally = part.tally
        for origin, rows, side_values in records:
            tally.count_record()
            with self.reader.at(origin, tally.malformed):
                if isinstance(rows, BadRow):
                    raise rows
                parsed = [self.parser.parse(row) for row in rows]
                ready = [] if rows else [Placed(origin, Dropped("left out by data.transform"))]
                held: list[Placed] = []
                for (_, items), values in zip(parsed, side_values, strict=True):
                    for item in self._paired(items, tally):
                        for placed in self._for_the_loss(Placed(origin._replace(side_values=values), item)):
                            waits = isinstance(placed.item, Scored) or (
                                self.voting and isinstance(placed.item, Example)
                            )
                            (held if waits else ready).append(placed)
                self._add(ready, part)
                part.held.extend(held)
                tally.formats.update(name for name, _ in parsed)
        tally.seen.update(self.parser.take_seen())
        return _finished(part)

    def _paired(self, found: Sequence[Example | Scored | Dropped], tally: Tally) -> Iterator[Any]:
        for item in found:
            if isinstance(item, Scored) and item.complete:
                pairs = [pair for _, pair in make_pairs(item, self.pairing, self.settings.min_gap)]
                tally.note_pairs(sum(isinstance(pair, Example) for pair in pairs))
                yield from pairs
            else:
                yield item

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

    def _settle(self, held: list[Placed], tally: Tally) -> list[Placed]:
        settled: list[Placed] = []
        for group in paired_by_prompt(held, self.reader, self.pairing, self.settings.min_gap):
            tally.note_pairs(sum(isinstance(placed.item, Example) for placed in group))
            settled += group
        return by_majority(settled) if self.voting else settled

    def _tokenize(self, settled: list[Placed]) -> _Part:
        part = _Part()
        for placed in settled:
            with self.reader.at(placed.place, part.tally.malformed):
                self._add([placed], part)
        return _finished(part)

    def _add(self, items: list[Placed], part: _Part) -> None:
        """All of a record is encoded before any of it counts, so a bad one leaves nothing behind."""
        for (place, example, side), outcome in [(placed, self._fit(placed.item)) for placed in items]:
            if not isinstance(example, Example):
                assert isinstance(outcome, Dropped)
                part.tally.dropped[outcome.reason][outcome.label] += 1
                continue
            # Each row to make: its label, the completions that it holds, and which side of a pair it is.
            rows: list[tuple[str, slice, str | None]] = [(label_of(example), slice(2), side)]
            if example.is_pair and self.use != "pairs":
                rows = [("desirable", slice(1), "chosen"), ("undesirable", slice(1, 2), "rejected")]
            if isinstance(outcome, Dropped):
                part.tally.dropped[outcome.reason].update(label for label, _, _ in rows)
                continue
            part.tally.count_plain(0 if example.is_chat else len(rows))
            example, where = example.as_chat() if self.parser.chat else example, place._asdict()
            for label, held, side in rows:
                part.rows.append(_row(example, outcome, label, held, part.tally) | where | {"side": side})

    def _fit(self, example: Any) -> Fitted | Dropped:
        if isinstance(example, Dropped):
            return example
        if example.is_pair and example.completions[0] == example.completions[1]:
            return Dropped("tie")
        if self.use == "replies" and not example.desirable:
            return Dropped("not for SFT")
        chat = example.as_chat()
        if not any(turn["content"].strip() for turn in chat.prompt):
            return Dropped("empty prompt")
        if example.desirable and all(map(_is_blank, chat.completions[0])):
            return Dropped("blank reply")
        return self.encoder.fit(self.encoder.as_chat(example) if self.parser.chat else example)

    def _why_empty(self, tally: Tally) -> str:
        source = self.reader.source
        if not tally.records:
            return f"{source.name} has no rows."
        message = f"{source.name} has no row to train on. Dropped: {by_reason(tally.to_dict()['dropped'])}."
        if tally.malformed:
            first = tally.malformed[0]
            message += f" The first is {source.files[first['file']]}:{first['line']}: {first['cause']}."
        if "unrated" in tally.dropped:
            columns = ", ".join(map(repr, _columns(tally)[:40]))
            for name in filter(None, self.parser.columns.mapping.values()):
                if not tally.seen["found", name]:
                    message += f" data.columns names {name!r}, which no row has.{did_you_mean(name, _columns(tally))}"
            message += (
                f" The columns are {columns}; data.columns names the one that rates: {{label: NAME}}, "
                "or score, scores or winner. Replies with no labels suit --model.loss SFT."
            )
        if "no other reply" in tally.dropped:
            message += " Scored rows make pairs only where they share a prompt. KTO takes them one by one."
        if "too long for the model" in tally.dropped:
            message += f" The model takes {self.encoder.limit:,} tokens. Set data.max_length to cut longer rows."
        if tally.dropped.keys() & {"prompt too long", "replies equal once cut"}:
            message += f" Raise data.max_length, if the model allows: the limit is {self.encoder.limit:,} tokens."
        return message


def _columns(tally: Tally) -> list[str]:
    return [name for kind, name in tally.seen if kind == "column"][:1000]


def _is_blank(turn: Turn) -> bool:
    return not (turn["content"].strip() or "tool_calls" in turn or any(map(turn.get, REASONING)))


def _leave_out(rows: pa.Table, tally: Tally) -> list[int]:
    """Return the written rows that must not be trained after all, and count them as dropped."""
    reasons = one_label.rows_to_drop(rows)
    for row, reason in zip(rows.take(pa.array(reasons, pa.int64())).to_pylist(), reasons.values(), strict=True):
        tally.drop_kept(reason, "desirable" if row["desirable"] else "undesirable", row["cut"])
    return sorted(reasons)


def _hash(value: Any) -> int:
    return int.from_bytes(blake2b(json.dumps(value).encode(), digest_size=7).digest())


def _finished(part: _Part) -> _Part:
    if part.tally.malformed:
        part.tally.dropped["malformed"]["unknown"] += len(part.tally.malformed)
    return replace(part, rows=pa.RecordBatch.from_pylist(part.rows, schema=SCHEMA))


def _row(example: Example, fitted: Fitted, label: str, held: slice, tally: Tally) -> dict[str, Any]:
    example = example._replace(completions=example.completions[held], desirable=label != "undesirable")
    prompt, replies = fitted.tokens.prompt, fitted.tokens.replies[held]
    tally.kept[label] += 1
    if fitted.cut:
        tally.cut[fitted.cut][label] += 1
    tally.flags.update(sorted(fitted.tokens.flags))
    if any(reply in ("", [{"role": "assistant", "content": ""}]) for reply in example.completions):
        tally.flags["empty reply"] += 1
    ids = sum((reply.ids for reply in replies), prompt)
    *earlier, group = example.prompt_keys()
    return {
        "ids": ids,
        "scored": sum((reply.scored for reply in replies), []),
        "prompt_length": len(prompt),
        "first_length": len(replies[0].ids),
        "tokens": len(ids),
        "uncut": fitted.uncut,
        "desirable": example.desirable,
        "digest": _hash([prompt, replies]),
        "text": _hash([prompt_key(example), example.completions]),
        "cut": fitted.cut,
        **likeness_keys(example),
        "group": group,
        "earlier": earlier,
        "example": json.dumps(example),
    }
