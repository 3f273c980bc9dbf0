"""Gives a model a row in its embeddings and head for each token that was added to its tokenizer."""

from typing import Any

import torch

from lit_align._core.errors import UserError
from lit_align._models import sharding


def size(config: Any) -> int | None:
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    return getattr(text, "vocab_size", None)


def rows_needed(tokenizer: Any, config: Any, role: str = "model") -> int | None:
    """The size that the model's vocabulary must grow to, or None if it will do."""
    rows = size(config)
    if rows is None or len(tokenizer) <= rows:
        return None
    beyond = set(range(rows, len(tokenizer)))
    if not beyond <= getattr(tokenizer, "added_tokens_decoder", {}).keys():
        raise UserError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the {role} only {rows:,}. Is it another model's?"
        )
    # Text holds none of these, and some published models have no row for them.
    idle = {getattr(tokenizer, f"{kind}_token_id", None) for kind in ("pad", "unk", "image", "audio", "video")}
    return len(tokenizer) if beyond - idle else None


def grow(model: Any, tokenizer: Any) -> range:
    """Add the rows that the tokenizer needs, and return their ids."""
    if not (hasattr(model, "resize_token_embeddings") and (rows := rows_needed(tokenizer, model.config))):
        return range(0)
    new = range(size(model.config) or 0, rows)
    resize(model, rows)
    return new


@torch.no_grad()
def resize(model: Any, rows: int) -> None:
    """New rows are the mean of the old ones, so that all ranks, the reference and a resumed run get the same."""
    before = {name: sharding.shape(weight) for name, weight in model.named_parameters()}
    with torch.random.fork_rng(devices=[]):
        model.resize_token_embeddings(rows, mean_resizing=False)
    for name, weight in model.named_parameters():
        if name in before and sharding.shape(weight)[:1] > before[name][:1] and not weight.is_meta:
            old = before[name][0]
            with sharding.gathered(weight, modifier_rank=0):
                weight[old:] = weight[:old].mean(0, dtype=torch.float32)
