"""From the user's sources to prepared splits."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

import numpy as np

from lit_align._batch import BatchSpec
from lit_align._data.account import by_label, warnings_of
from lit_align._data.build import Builder
from lit_align._data.formats import Parser
from lit_align._data.locate import open_source
from lit_align._data.sources import Source
from lit_align._data.split import Split, hold_out
from lit_align._data.store import Write, load_or_build
from lit_align._data.tokens import Encoder, tokenizer_digest
from lit_align._errors import UserError

__all__ = ["DataSettings", "Split", "prepare"]


@dataclass(frozen=True)
class DataSettings:
    train: Any = None
    val: Any = None
    test: Any = None
    val_fraction: float = 0.1
    max_length: int = 1024
    columns: Mapping[str, str | None] | None = None
    label_threshold: float | None = None
    skip_bad_rows: bool = False
    chat_format: str = "auto"

    def __post_init__(self) -> None:
        if not 0 <= self.val_fraction < 1:
            raise UserError(f"data.val_fraction must be at least 0 and below 1, not {self.val_fraction}.")
        if self.max_length < 2:
            raise UserError(f"data.max_length must be at least 2, not {self.max_length}.")
        if self.chat_format not in ("auto", "chat", "plain"):
            raise UserError(f"data.chat_format must be auto, chat or plain, not {self.chat_format!r}.")


def prepare(settings: DataSettings, spec: BatchSpec) -> dict[str, Split]:
    """The splits that have rows, among "train", "val" and "test"."""
    if settings.chat_format == "chat" and not spec.tokenizer.chat_template:
        raise UserError("data.chat_format is chat, and the tokenizer has no chat template. Set model.chat_template.")
    given = {role: getattr(settings, role) for role in ("train", "val", "test")}
    # Every source is found before any is read, so that a mistyped name costs no wait.
    sources = {role: open_source(value, role) for role, value in given.items() if value is not None}
    tokenizer = tokenizer_digest(spec.tokenizer)
    splits = {role: _load(source, settings, spec, tokenizer) for role, source in sources.items()}
    for role, split in splits.items():
        if role != "train" and "train" in splits and (shared := np.isin(split.group, splits["train"].group).sum()):
            split.warnings.append(
                f"{shared:,} of {len(split):,} rows share their prompt with the training data, "
                "so their scores will look better than they are"
            )
        split.warnings = [f"data.{role}: {warning}" for warning in split.warnings]
    if "train" in splits and "val" not in splits and settings.val_fraction:
        splits |= _divide(splits["train"], settings.val_fraction)
    return {role: splits[role] for role in given if role in splits}


def _load(source: Source, settings: DataSettings, spec: BatchSpec, tokenizer: str) -> Split:
    limit = min(settings.max_length, spec.max_positions or settings.max_length)
    chat = bool(spec.tokenizer.chat_template) and settings.chat_format != "plain"
    parser = Parser(settings.columns, settings.label_threshold, chat=chat)

    def build(write: Write) -> dict[str, Any]:
        encoder = Encoder(spec.tokenizer, limit)
        builder = Builder(parser, encoder, paired=spec.paired, chat=chat, skip_bad_rows=settings.skip_bad_rows)
        return builder.build(source, write)

    options = [limit, chat, spec.paired, dict(settings.columns or {}), settings.label_threshold, settings.skip_bad_rows]
    key = sha256(json.dumps([source.digest(), tokenizer, options], sort_keys=True).encode()).hexdigest()[:32]
    table, account = load_or_build(key, build)
    # The cache knows files by number only, so that it holds wherever they lie.
    malformed = [row | {"file": source.files[row["file"]]} for row in account["malformed"]]
    remarks = [text if file is None else f"{source.files[file]}: {text}" for file, text in account["remarks"]]
    account |= {"source": source.name, "max_length": limit, "malformed": malformed, "remarks": remarks}

    notes = [f"{source.name}: {account['format']}; kept {by_label(account['kept'])} of {by_label(account['read'])}"]
    notes += source.notes
    if account["plain"] and chat:
        notes.append("plain prompts are user turns in the chat template (data.chat_format: plain keeps them as text)")
    elif account["plain"]:
        notes.append("plain prompts and completions are joined as they are, with no chat template")
    if limit < settings.max_length:
        notes.append(f"rows are limited to the model's {limit:,} positions, below data.max_length")
    return Split(table, np.arange(len(table)), source.files, limit, spec.needs_kl, account, notes, warnings_of(account))


def _divide(whole: Split, fraction: float) -> dict[str, Split]:
    """Both parts keep the source's account. Its notes and warnings are told once, with the training part."""
    held = hold_out(whole.table, fraction)
    if not held.any():
        whole.notes.append("too few prompts to hold some out, so there is no validation")
        return {}
    note = f"{held.sum():,} of {len(whole):,} rows held out of {whole.account['source']}, by prompt"
    val = replace(whole, rows=np.flatnonzero(held), notes=[note], warnings=[])
    return {"train": replace(whole, rows=np.flatnonzero(~held)), "val": val}
