"""From the user's sources to prepared splits, and which of those a verdict rests on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np

from lit_align._checkpoint.format import HoldOutRecord
from lit_align._core import images
from lit_align._core.batch import BatchSpec
from lit_align._core.cache import mark_used, supersede
from lit_align._core.errors import UserError, did_you_mean, visible
from lit_align._core.identity import hash_of
from lit_align._core.plain_values import plain_value
from lit_align._data.files.reader import Reader
from lit_align._data.files.sources import Source
from lit_align._data.formats.feedback import Feedback, count_joined
from lit_align._data.formats.limits import MAX_SLICES
from lit_align._data.formats.parser import Parser, Use
from lit_align._data.formats.pictures import path_inside, read_file
from lit_align._data.formats.whole_source import Learned, ReadAgain
from lit_align._data.settings import DataSettings
from lit_align._data.snapshot import Snapshot, Snapshots, take_snapshots
from lit_align._data.tokens.build import Builder
from lit_align._data.tokens.encoder import Encoder, tokenizer_digest
from lit_align._data.tokens.families import Keys, copies
from lit_align._data.tokens.hold_out import divide, record_of, trained_on
from lit_align._data.tokens.read_report import ReadReport, by_label, joined, warnings_of
from lit_align._data.tokens.render import writes_the_date
from lit_align._data.tokens.split import Split
from lit_align._data.tokens.store import Loaded, TokenTable, Write, load_or_build


def prepare(settings: DataSettings, spec: BatchSpec, snapshots: Snapshots | None = None) -> dict[str, Split]:
    """Return the splits that have rows, among "train", "val" and "test". Named validation sets are "val/NAME"."""
    shares = settings.shares()
    snapshots = take_snapshots(settings, snapshots)
    splits = {key: load_split(snapshot, settings, spec) for key, snapshot in snapshots.items()}
    train = {key: split for key, split in splits.items() if key.startswith("train")}
    if splits:
        _require_columns(settings, splits, next(iter(snapshots.values())).feedback)
    for key, split in splits.items():
        warnings = list(split.warnings)
        seen = split.rows[trained_on(split, list(train.values()))] if train and key not in train else None
        if seen is not None and len(seen):
            warnings.append(f"{len(seen):,} of {len(split):,} rows are training rows too. The verdict leaves them out")
        splits[key] = replace(split, warnings=[f"data.{key}: {warning}" for warning in warnings], seen=seen)
    train = {key: splits[key] for key in train}
    others = {key: split for key, split in splits.items() if key not in train}
    if not train:
        return others
    held_out: dict[str, Split] = {}
    if settings.val is None and settings.val_fraction != 0:
        train, held_out = divide(train, settings)
    sets = {key.partition("/")[2]: split for key, split in train.items()}
    return {"train": sets[""] if "" in sets else join(sets, shares)} | held_out | others


def _require_columns(settings: DataSettings, splits: dict[str, Split], feedback: Feedback | None) -> None:
    """Refuse a column that the settings name and no source has, and scores that fit no reply or several."""
    report = joined([split.read_report for split in splits.values()])
    columns, trains = report["columns"], settings.train is not None
    for name in filter(None, (settings.columns or {}).values()):
        if trains and name not in report["mapped"]:
            raise UserError(f"data.columns names {name!r}, which no row has.{did_you_mean(name, columns)}")
    # Two files may each number their rows, and a score would then replace the label of another reply.
    joins = [each for split in splits.values() for each in split.joins]
    if not count_joined(joins, " and ".join(f"data.{key}" for key in splits)) and trains and feedback:
        raise feedback.no_match(dict.fromkeys(columns))
    require_side_columns(settings, Keys([split.keys for split in splits.values()]), columns)


def require_side_columns(settings: DataSettings, keys: Keys, columns: Sequence[str]) -> None:
    """Refuse a column that no row has, and one that would make a slice of nearly every row."""
    for setting in ("slice_by", "hold_out_by", "hold_out_latest"):
        name = getattr(settings, setting)
        if not name or (setting != "slice_by" and settings.train is None):
            continue
        values = set(keys.side_values(setting)) - {None}
        if not values:
            raise UserError(f"data.{setting} names {name!r}, which no row has.{did_you_mean(name, columns)}")
        if setting == "slice_by" and len(values) > MAX_SLICES:
            raise UserError(f"data.slice_by has {len(values):,} values, and takes {MAX_SLICES}. Name a coarser column.")


def held_out_as(record: HoldOutRecord, settings: DataSettings, spec: BatchSpec) -> np.ndarray:
    """Return the prompts of `settings.train` that a model's run held out, or refuse where that is not known."""
    found = record["prompts"].keys() - {"train"}
    if found:
        settings = replace(settings, **record["settings"])
        spec = replace(spec, paired=record["paired"], supervised=record["supervised"])
        splits = prepare(settings, spec)
        again = record_of(splits, settings, spec)
        if again["prompts"] == record["prompts"] and record["digest"] in (None, again["digest"]):
            held = np.concatenate([split.group for split in validation_splits(splits).values()])
            return np.setdiff1d(held, splits["train"].group)
    cause = "was trained on other rows, or read them otherwise" if found else "has no record of rows that it held out"
    raise UserError(
        f"data.train cannot be divided as it was in training: the model {cause}. "
        "Give data.test, with rows that it never trained on."
    )


def validation_splits(splits: Mapping[str, Split]) -> dict[str, Split]:
    return {role: split for role, split in splits.items() if role.partition("/")[0] == "val"}


def uses_template(settings: DataSettings, tokenizer: Any) -> bool:
    if settings.chat_format == "chat" and not tokenizer.chat_template:
        raise UserError("data.chat_format is chat, and the tokenizer has no chat template. Set model.chat_template.")
    return bool(tokenizer.chat_template) and settings.chat_format != "plain"


def load_split(
    snapshot: Snapshot,
    settings: DataSettings,
    spec: BatchSpec,
    builder: Callable[[Reader, Parser, Encoder], Builder] = Builder,
    drawn_by: Sequence[object] = (),
) -> Split:
    """Return a source's rows from the token cache, which the `builder` fills if need be.

    For a sample of its unrated turns, `drawn_by` is all that decides the sample.
    """
    source, feedback = snapshot.source, snapshot.feedback
    limit = settings.token_limit(spec.max_positions)
    chat = uses_template(settings, spec.tokenizer)
    use: Use = "replies" if spec.supervised else "pairs" if spec.paired else "labels"
    if drawn_by:
        use = "prompts"
    day = settings.day if writes_the_date(spec.tokenizer) else None

    def build(write: Write, learned: Learned) -> dict[str, Any]:
        parser = Parser(settings, use, chat=chat, learned=learned, takes_images=bool(spec.vision), feedback=feedback)
        with source.frozen():
            return builder(Reader(source, settings, lean=True), parser, Encoder(spec, settings, limit)).build(write)

    def load(learned: Learned) -> Loaded:
        holds = partial(_has_its_images, source, settings)
        try:
            return load_or_build(key, source.name, partial(build, learned=learned), holds)
        except ReadAgain as again:
            return load(*again.args)

    options = [plain_value(settings.values("tokens")), limit, chat, day, settings.has_named_sets, *drawn_by]
    inputs = hash_of([snapshot.identity, tokenizer_digest(spec.tokenizer), use, spec.chat_template_kwargs])
    key = hash_of([inputs, options, spec.vision and spec.vision.identity])
    table, counts = load(Learned())
    if snapshot.origin:
        supersede(table.paths[0], snapshot.origin, snapshot.identity)
    together, joins = counts.pop("together"), counts.pop("joins")
    del counts["images"], counts["image_files"]
    rows = np.delete(np.arange(len(table.arrow)), np.array(counts.pop("left_out"), np.int64))
    # The cache knows files by number only, so that it holds wherever they lie.
    malformed = [row | {"file": source.files[row["file"]]} for row in counts["malformed"]]
    remarks = [text if file is None else f"{source.files[file]}: {text}" for file, text in counts["remarks"]]
    named = {"source": source.name, "max_length": limit, "malformed": malformed, "remarks": remarks}
    report = cast(ReadReport, counts | named)

    notes = [f"{source.name}: {report['format']}; kept {by_label(report['kept'])} of {by_label(report['read'])}"]
    notes += source.notes
    if feedback and report["feedback"]:
        notes.append(feedback.describe(report["feedback"]["joined"]))
    if report["plain"] and chat:
        notes.append("plain prompts are user turns in the chat template (data.chat_format: plain keeps them as text)")
    elif report["plain"]:
        notes.append("plain prompts and completions are joined as they are, with no chat template")
    if settings.max_length and limit < settings.max_length:
        notes.append(f"rows are limited to the model's {limit:,} positions, below data.max_length")
    if unused := report["unused"]:
        notes.append(f"columns not used: {', '.join(unused)}")
    notes, warnings = ([visible(line) for line in lines] for lines in (notes, warnings_of(report)))
    return Split(
        table,
        rows,
        source.files,
        spec.needs_kl,
        report,
        notes,
        warnings,
        together,
        inputs=inputs,
        vision=spec.vision,
        joins=joins,
        source_rows=partial(_source_rows, source, settings),
    )


def _has_its_images(source: Source, settings: DataSettings, counts: dict[str, Any]) -> bool:
    """Return whether the files that cached rows name are unchanged, and their images still stored."""
    for file, name, key in counts["image_files"]:
        path = path_inside(settings.image_root, source.folder_of(file), name)
        content = path and read_file(path)
        if (content and images.key_of(content)) != key:
            return False
    for key in counts["images"]:
        mark_used(images.path_of(key))
    return all(images.path_of(key).is_file() for key in counts["images"])


def _source_rows(source: Source, settings: DataSettings, records: Collection[int]) -> dict[int, dict[str, Any]]:
    """Return some records of a source with all their columns, by their numbers."""
    with source.frozen():
        wanted = (record for record in Reader(source, settings) if record.place.record in records)
        return {record.place.record: record.source_row(0) for record in islice(wanted, len(records))}


def join(sets: dict[str, Split], shares: list[float] | None) -> Split:
    """Return named sets as one split."""
    parts = list(sets.values())
    table = TokenTable(*(split.table.paths[0] for split in parts))
    notes = []
    for at, (name, split) in enumerate(sets.items()):
        share = f", {shares[at]:.1%} of each step" if shares else ""
        notes += [f"{name}: {len(split):,} rows{share}", *(f"{name}: {note}" for note in split.notes)]
    return Split(
        table,
        np.concatenate([start + split.rows for start, split in zip(table.starts, parts, strict=True)]),
        [file for split in parts for file in split.files],
        parts[0].needs_kl,
        joined([split.read_report for split in parts]),
        notes,
        [warning for split in parts for warning in split.warnings],
        together=any(split.together for split in parts),
        sets=sets,
        shares=shares,
        vision=parts[0].vision,
    )


def judged_splits(splits: Mapping[str, Split], *, picks_best: bool = False) -> dict[str, Split]:
    """Return the splits that the verdict rests on. Those that picked the best step give way to the test data."""
    test = {"test": splits["test"]} if "test" in splits else {}
    validation = validation_splits(splits)
    return (test or validation) if picks_best else (validation or test)


def unseen_prompts(held_out: Mapping[str, Split]) -> int:
    """Return how many different prompts these splits have that were not trained on."""
    if not held_out:
        return 0
    prompts = copies(Keys([split.keys for split in held_out.values()]))
    return len(np.unique(prompts[~np.concatenate([split.trained_on for split in held_out.values()])]))
