"""From a source's records to cached rows, with each one counted."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from lit_align._chat.templates import REASONING
from lit_align._core.errors import UserError, did_you_mean, visible
from lit_align._core.images import keys_in
from lit_align._data.files.reader import Reader, Record
from lit_align._data.formats.candidates import make_pairs
from lit_align._data.formats.example import BadRow, Dropped, Example, Scored, Turn
from lit_align._data.formats.parser import Parser
from lit_align._data.formats.whole_source import Learned, ReadAgain, refuse_guesses
from lit_align._data.settings import DataSettings
from lit_align._data.tokens import one_label
from lit_align._data.tokens.across_rows import Placed, by_majority, label_of, paired_by_prompt
from lit_align._data.tokens.as_generated import sampled_tokens, stretches
from lit_align._data.tokens.encoder import Encoder, Fitted, refuse_formatted
from lit_align._data.tokens.long_prompts import LongPrompts, NoShortcut
from lit_align._data.tokens.read_report import Tally, by_reason
from lit_align._data.tokens.row_writer import RowWriter
from lit_align._data.tokens.store import SCHEMA, Write
from lit_align._data.tokens.workers import in_chunks


@dataclass
class _Part:
    """What became of a run of records, in whichever process."""

    tally: Tally = field(default_factory=Tally)
    rows: Any = field(default_factory=list)  # dicts, and in the end one Arrow batch
    held: list[Placed] = field(default_factory=list)  # what waits until the whole source is read
    writer: RowWriter | None = None

    def lend_writer(self) -> RowWriter:
        """Return the writer of the next rows. If they fail, it is not taken back, and no later row refers to them."""
        writer, self.writer = self.writer or RowWriter(), None
        return writer

    def take_back(self, writer: RowWriter | None) -> None:
        self.writer = writer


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
        formatted = tally.seen["formatted", True]
        refuse_formatted(formatted, formatted + tally.seen["formatted", False], source.name)
        if not tally.kept:
            raise UserError(self._why_empty(tally))
        return tally.to_dict() | {
            "remarks": [*source.remarks, *((None, text) for kind, text in tally.seen if kind == "remark")],
            "together": tally.together,
            "left_out": left_out,
            "images": [key for kind, key in tally.seen if kind == "image"],
            "image_files": [file for kind, file in tally.seen if kind == "image file"],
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
                parsed = [
                    self.parser.parse(row, origin.file, self.reader.source.folder_of(origin.file)) for row in rows
                ]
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
        for _, of_record in groupby(settled, key=lambda placed: placed.place.record):
            items = list(of_record)
            with self.reader.at(items[0].place, part.tally.malformed):
                self._add(items, part)
        return _finished(part)

    def _add(self, items: list[Placed], part: _Part) -> None:
        """Add a record's rows to the part. A record that turns out to be bad leaves nothing behind."""
        try:
            added = self._encoded(items, part, shortcuts=True)
        except NoShortcut:
            added = self._encoded(items, part, shortcuts=False)
        part.rows.extend(added.rows)
        part.tally.add(added.tally)

    def _encoded(self, items: list[Placed], part: _Part, *, shortcuts: bool) -> _Part:
        added = _Part(writer=part.lend_writer())
        ready = [placed._replace(item=each) for placed in items for each in self._to_score(placed.item)]
        last = max((at for at, placed in enumerate(ready) if isinstance(placed.item, Example)), default=0)
        long_prompts = LongPrompts(self.encoder)
        for at, (place, example, side) in enumerate(ready):
            if not isinstance(example, Example):
                assert isinstance(example, Dropped)
                added.tally.dropped[example.reason][example.label] += 1
                continue
            # Each row to make: its label, the completions that it holds, and which side of a pair it is.
            rows: list[tuple[str, slice, str | None]] = [(label_of(example), slice(2), side)]
            if example.is_pair and self.use != "pairs":
                rows = [("desirable", slice(1), "chosen"), ("undesirable", slice(1, 2), "rejected")]
            was_plain = not example.is_chat
            outcome: Fitted | Dropped | None = self._why_dropped(example)
            if outcome is None:
                if was_plain:
                    added.tally.seen["formatted", self.encoder.looks_formatted(example, chat=self.parser.chat)] += 1
                example = example.as_chat() if self.parser.chat else example
                whole = sampled_tokens(example, self.encoder)
                if whole is None and shortcuts and not (self.encoder.vision and keys_in(example.prompt)):
                    whole = long_prompts.tokens(example, is_last=at == last)
                outcome = self.encoder.fit(example, whole)
            if isinstance(outcome, Dropped):
                added.tally.dropped[outcome.reason].update(label for label, _, _ in rows)
                continue
            added.tally.count_plain(len(rows) if was_plain else 0)
            for label, held, side in rows:
                added.rows.append(_row(example, outcome, label, held, added) | place._asdict() | {"side": side})
        part.take_back(added.writer)
        return added

    def _to_score(self, example: Any) -> Sequence[Example | Dropped]:
        """Return the parts of an example that are scored, each as it was generated."""
        if isinstance(example, Dropped) or not example.is_chat or self._why_dropped(example):
            return [example]
        if example.is_pair and self.use != "pairs" and any(len(reply) > 1 for reply in example.completions):
            sides = [part for side in example.sides() for part in self._to_score(side)]
            if sides != example.sides():
                return sides
        unmasked = example.without_masked_ends()
        return stretches(unmasked, self.encoder) if unmasked else [Dropped("masked", label_of(example))]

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
        if any(reason.startswith("unread") for reason in tally.dropped):
            message += " data.transform can put what is unread into the turn's text, or remove it if it is metadata."
        if "no other reply" in tally.dropped:
            message += " Scored rows make pairs only where they share a prompt. KTO takes them one by one."
        if "too long for the model" in tally.dropped:
            message += f" The model takes {self.encoder.limit:,} tokens. Set data.max_length to cut longer rows."
        if tally.dropped.keys() & {"prompt too long", "replies equal once cut", "image cut off"}:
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


def _finished(part: _Part) -> _Part:
    if part.tally.malformed:
        part.tally.dropped["malformed"]["unknown"] += len(part.tally.malformed)
    return replace(part, rows=pa.RecordBatch.from_pylist(part.rows, schema=SCHEMA), writer=None)


def _row(example: Example, fitted: Fitted, label: str, held: slice, part: _Part) -> dict[str, Any]:
    example = example._replace(completions=example.completions[held], desirable=label != "undesirable")
    tally = part.tally
    tally.kept[label] += 1
    if fitted.cut:
        tally.cut[fitted.cut][label] += 1
    tally.flags.update(sorted(fitted.tokens.flags))
    if any(reply in ("", [{"role": "assistant", "content": ""}]) for reply in example.completions):
        tally.flags["empty reply"] += 1
    assert part.writer is not None
    return part.writer.row(example, fitted, fitted.tokens.replies[held])
