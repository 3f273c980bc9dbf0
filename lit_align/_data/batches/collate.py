"""Batches from a user's own DataLoader: rows of token ids that belong to no prepared split."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lit_align._core.batch import Batch, Completion, Prompt, Row
from lit_align._core.errors import UserError
from lit_align.losses import Loss, PairedLoss


def collate(rows: Iterable[Mapping[str, Any]]) -> Batch:
    """A `collate_fn` that makes a batch for `AlignmentModule` out of tokenized rows.

    A row has `prompt_ids`, and either `completion_ids` and `label`, or `chosen_ids` and `rejected_ids`. Ids are lists
    or tensors, without padding. Every token of a reply is scored, so end it with the end token.
    """
    return Batch([_row(row, f"row {number} of the batch") for number, row in enumerate(rows)])


def _row(row: Mapping[str, Any], source: str) -> Row:
    if not isinstance(row, Mapping):
        raise UserError(f"collate: {source} must be a mapping, and is a {type(row).__name__}.")

    def need(key: str) -> Any:
        if row.get(key) is None:
            raise UserError(
                f"collate: {source} has no {key}, but {', '.join(map(str, row)) or 'no keys'}. A row needs prompt_ids, "
                "and either completion_ids and label, or chosen_ids and rejected_ids."
            )
        return row[key].tolist() if hasattr(row[key], "tolist") else row[key]

    def ids(key: str) -> np.ndarray:
        values = np.array(need(key), dtype=object)
        values = np.array(values.tolist()) if values.ndim == 1 and all(map(np.isscalar, values)) else values
        if not values.size or values.dtype.kind not in "iu" or values.min() < 0:
            raise UserError(f"collate: {key} in {source} must be a flat list of one or more token ids, none below 0.")
        return values.astype(np.int64)

    def reply(key: str) -> Completion:
        tokens = ids(key)
        return Completion(tokens, np.ones(len(tokens), bool))

    if row.get("chosen_ids") is not None or row.get("rejected_ids") is not None:
        return Row(Prompt(ids("prompt_ids")), reply("chosen_ids"), rejected=reply("rejected_ids"), source=source)
    prompt, completion, label = Prompt(ids("prompt_ids")), reply("completion_ids"), need("label")
    if label not in (1, 0, -1):
        raise UserError(f"collate: the label in {source} must be true or 1, or else false, 0 or -1, not {label!r}.")
    return Row(prompt, completion, label == 1, source=source)


def complete(batch: Batch, loss: Loss, model: Any) -> Batch:
    """Do for a collated batch what the DataModule does for a split. `collate` knows neither the loss nor the model."""
    config = model.config.get_text_config() if hasattr(model, "generation_config") else None
    vocabulary, positions = (getattr(config, name, None) for name in ("vocab_size", "max_position_embeddings"))
    for row in batch.rows:
        _check(row, isinstance(loss, PairedLoss), vocabulary, positions)
    rows = as_examples(batch.rows, loss)
    return Batch([_with_partner(rows, at, positions) for at in range(len(rows))] if loss.needs_kl else rows)


def as_examples(rows: Sequence[Row], loss: Loss) -> Sequence[Row]:
    """An unpaired loss takes a pair as two rows, and SFT only the desirable ones."""
    if isinstance(loss, PairedLoss):
        return rows
    singles = [
        Row(row.prompt, reply, row.desirable and reply is row.reply, source=row.source, extra=row.extra)
        for row in rows
        for reply in row.replies
    ]
    return [row for row in singles if row.desirable or not loss.is_supervised]


def _check(row: Row, paired: bool, vocabulary: int | None, positions: int | None) -> None:
    if paired and row.rejected is None:
        raise UserError(f"This loss needs chosen_ids and rejected_ids, and {row.source} has one reply. KTO takes that.")
    highest = max(ids.max() for ids in (row.prompt.ids, *(reply.ids for reply in row.replies)))
    if vocabulary and highest >= vocabulary:
        raise UserError(f"The token id {highest} in {row.source} is beyond the model's {vocabulary:,} tokens.")
    length = len(row.prompt) + max(len(reply.ids) for reply in row.replies)
    if positions and length > positions:
        raise UserError(f"The {length:,} tokens of {row.source} are more than the model's {positions:,} positions.")


def _with_partner(rows: Sequence[Row], at: int, positions: int | None) -> Row:
    """The partner is the reply of the nearest row before, round the batch, that has another prompt."""
    row = rows[at]
    for back in range(1, len(rows)):
        other = rows[at - back]
        if other.prompt.key != row.prompt.key:
            return row._replace(partner=other.reply.cut(positions - len(row.prompt)) if positions else other.reply)
    return row
