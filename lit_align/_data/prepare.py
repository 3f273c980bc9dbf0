"""From the user's sources to prepared splits."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from typing import Any, cast

import numpy as np
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._batch import BatchSpec
from lit_align._data.read.candidates import prompt_key
from lit_align._data.read.columns import Columns
from lit_align._data.read.example import BadRow, Example
from lit_align._data.read.formats import Parser, Use
from lit_align._data.read.locate import open_source
from lit_align._data.read.reader import Reader
from lit_align._data.read.sources import Source
from lit_align._data.read.transform import Transform
from lit_align._data.read.whole_source import Learned, ReadAgain
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.build import Builder
from lit_align._data.tokens.encoder import Encoder, tokenizer_digest
from lit_align._data.tokens.hold_out import divide
from lit_align._data.tokens.read_report import ReadReport, by_label, joined, warnings_of
from lit_align._data.tokens.render import writes_the_date
from lit_align._data.tokens.split import Split
from lit_align._data.tokens.store import Table, Write, load_or_build
from lit_align._errors import UserError, did_you_mean, visible


def prepare(settings: DataSettings, spec: BatchSpec) -> dict[str, Split]:
    """The splits that have rows, among "train", "val" and "test". Named validation sets are "val/NAME"."""
    shares = settings.shares()
    with _names_as_text():
        # Every source is found before any is read, so that a mistyped name costs no wait.
        sources = _open(settings, "train", "val", "test")
        transform = None if settings.transform is None else Transform(settings.transform)
        rules = [tokenizer_digest(spec.tokenizer), transform and transform.digest()]
        splits = {key: _load(source, settings, spec, transform, rules) for key, source in sources.items()}
    train = {key: split for key, split in splits.items() if key.startswith("train")}
    if train:
        _require_mapped_columns(settings, [split.read_report for split in splits.values()])
    trained = [split.group for split in train.values()]
    for key, split in splits.items():
        if train and key not in train and (shared := np.isin(split.group, np.concatenate(trained)).sum()):
            split.warnings.append(
                f"{shared:,} of {len(split):,} rows share their prompt with the training data, "
                "so their scores will look better than they are"
            )
        split.warnings = [f"data.{key}: {warning}" for warning in split.warnings]
    others = {key: split for key, split in splits.items() if key not in train}
    if not train:
        return others
    held_out = {}
    if settings.val is None and settings.val_fraction:
        for key, (kept, held) in divide(train, settings.val_fraction).items():
            train[key] = kept
            if held is not None:
                held_out["val" + key.removeprefix("train")] = held
    return {"train": train["train"] if "train" in train else _join(train, shares)} | held_out | others


def _require_mapped_columns(settings: DataSettings, reports: list[ReadReport]) -> None:
    """Refuse a name in `data.columns` that no row of any source has."""
    found = {name for report in reports for name in report["mapped"]}
    columns = [name for report in reports for name in report["columns"]]
    for name in filter(None, (settings.columns or {}).values()):
        if name not in found:
            raise UserError(visible(f"data.columns names {name!r}, which no row has.{did_you_mean(name, columns)}"))


def validation_splits(splits: Mapping[str, Split]) -> dict[str, Split]:
    return {role: split for role, split in splits.items() if role.partition("/")[0] == "val"}


def read_prompts(settings: DataSettings, tokenizer: Any) -> list[Example]:
    """The different prompts of `settings.train`, in order, as examples with no completions. Plain text stays plain."""
    prompts: dict[str, Example] = {}
    transform = None if settings.transform is None else Transform(settings.transform)
    with _names_as_text():
        for source in _open(settings, "train").values():
            chat = uses_template(settings, tokenizer)
            reader, parser = _readers(source, settings, transform, "prompts", chat, Learned())
            skipped: list[dict[str, Any]] = []
            for place, rows in reader:
                with reader.at(place, skipped):
                    if isinstance(rows, BadRow):
                        raise rows
                    for found in [found for row in rows for found in parser.parse(row)[1]]:
                        if isinstance(found, Example) and any(t["content"].strip() for t in found.as_chat().prompt):
                            prompts.setdefault(prompt_key(found), found._replace(completions=()))
            if skipped:
                first = f"{source.files[skipped[0]['file']]}:{skipped[0]['line']}: {skipped[0]['cause']}"
                rank_zero_warn(visible(f"{len(skipped):,} malformed rows are skipped. The first is {first}"))
    return list(prompts.values())


@contextmanager
def _names_as_text() -> Iterator[None]:
    """An error may quote the name of a file, and a control character in that must not reach the terminal."""
    try:
        yield
    except UserError as error:
        error.args = ("\n".join(map(visible, str(error).split("\n"))),)
        raise


def _readers(
    source: Source, settings: DataSettings, transform: Transform | None, use: Use, chat: bool, learned: Learned
) -> tuple[Reader, Parser]:
    columns = Columns(settings.columns, shared=settings.has_named_sets)
    reader = Reader(source, columns, transform, skip_bad_rows=settings.skip_bad_rows)
    return reader, Parser(columns, settings.label_threshold, use, chat=chat, unrated=settings.unrated, learned=learned)


def _open(settings: DataSettings, *roles: str) -> dict[str, Source]:
    return {
        key: open_source(value, role, settings.encoding)
        for role in roles
        for key, value in settings.sources(role).items()
    }


def uses_template(settings: DataSettings, tokenizer: Any) -> bool:
    if settings.chat_format == "chat" and not tokenizer.chat_template:
        raise UserError("data.chat_format is chat, and the tokenizer has no chat template. Set model.chat_template.")
    return bool(tokenizer.chat_template) and settings.chat_format != "plain"


def _load(source: Source, settings: DataSettings, spec: BatchSpec, transform: Transform | None, rules: Any) -> Split:
    """`rules` stands for the tokenizer and the transform in the cache's key."""
    limit = settings.token_limit(spec.max_positions)
    cuts = settings.max_length is not None
    chat = uses_template(settings, spec.tokenizer)
    use: Use = "replies" if spec.supervised else "pairs" if spec.paired else "labels"
    formatted = settings.chat_format == "plain"
    day = settings.day if writes_the_date(spec.tokenizer) else None

    def build(learned: Learned, write: Write) -> dict[str, Any]:
        reader, parser = _readers(source, settings, transform, use, chat, learned)
        encoder = Encoder(spec.tokenizer, limit, day, spec.chat_template_kwargs, cuts=cuts, formatted=formatted)
        return Builder(reader, parser, encoder, settings).build(write)

    def load(learned: Learned) -> tuple[Table, dict[str, Any]]:
        try:
            return load_or_build(key, source.name, partial(build, learned))
        except ReadAgain as again:
            return load(again.learned)

    options: list[Any] = [limit, chat, use, day, spec.chat_template_kwargs, dict(settings.columns or {})]
    options += [settings.label_threshold, settings.skip_bad_rows, settings.pairing, settings.min_gap]
    options += [settings.duplicates, settings.has_named_sets, source.slice]
    options += [cuts, formatted, settings.encoding, settings.unrated]
    inputs = _hash([source.digest(), source.slice, rules, use, spec.chat_template_kwargs])
    key = _hash([inputs, options])
    table, counts = load(Learned())
    together = counts.pop("together")
    rows = np.delete(np.arange(len(table)), np.array(counts.pop("left_out"), np.int64))
    # The cache knows files by number only, so that it holds wherever they lie.
    malformed = [row | {"file": source.files[row["file"]]} for row in counts["malformed"]]
    remarks = [text if file is None else f"{source.files[file]}: {text}" for file, text in counts["remarks"]]
    named = {"source": source.name, "max_length": limit, "malformed": malformed, "remarks": remarks}
    report = cast(ReadReport, counts | named)

    notes = [f"{source.name}: {report['format']}; kept {by_label(report['kept'])} of {by_label(report['read'])}"]
    notes += source.notes
    if report["plain"] and chat:
        notes.append("plain prompts are user turns in the chat template (data.chat_format: plain keeps them as text)")
    elif report["plain"]:
        notes.append("plain prompts and completions are joined as they are, with no chat template")
    if settings.max_length and limit < settings.max_length:
        notes.append(f"rows are limited to the model's {limit:,} positions, below data.max_length")
    if unused := report["unused"]:
        notes.append(f"columns not used: {', '.join(unused)}")
    notes, warnings = ([visible(line) for line in lines] for lines in (notes, warnings_of(report)))
    return Split(table, rows, source.files, limit, spec.needs_kl, report, notes, warnings, together, inputs=inputs)


def _hash(parts: list[Any]) -> str:
    return sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _join(train: dict[str, Split], shares: list[float] | None) -> Split:
    """Named training sets as one split."""
    sets = {key.removeprefix("train/"): split for key, split in train.items()}
    parts = list(sets.values())
    table = Table(*(split.table.paths[0] for split in parts))
    notes = []
    for at, (name, split) in enumerate(sets.items()):
        share = f", {shares[at]:.1%} of each step" if shares else ""
        notes += [f"{name}: {len(split):,} rows{share}", *(f"{name}: {note}" for note in split.notes)]
    return Split(
        table,
        np.concatenate([start + split.rows for start, split in zip(table.starts, parts, strict=True)]),
        [file for split in parts for file in split.files],
        parts[0].limit,
        parts[0].needs_kl,
        joined([split.read_report for split in parts]),
        notes,
        [warning for split in parts for warning in split.warnings],
        together=any(split.together for split in parts),
        sets=sets,
        shares=shares,
    )
