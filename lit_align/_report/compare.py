"""The report for any two models."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._core.storage import require_writable
from lit_align._data.prepare import prepare, validation_splits
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.split import JoinedSplits, Split
from lit_align._models.inference import load_for_inference
from lit_align._models.load import for_base, load_config
from lit_align._models.tokenizer import load_tokenizer
from lit_align._report.evidence import Compared, Options, gather
from lit_align._report.page import publish


def compare(
    before: str,
    after: str,
    settings: DataSettings,
    output: str,
    options: Options | None = None,
    *,
    tokenizer: Any = None,
    chat_template: str | None = None,
    quantize: str | None = None,
    model_kwargs: dict[str, Any] | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    supervised: bool = False,
    dtype: torch.dtype = torch.float32,
) -> dict[str, Any]:
    """Compare on `settings.test`, or else `val`, or else the part of `train` that `fit` holds out.

    Each model reads the data with its own tokenizer, unless one is given. With `supervised`, the verdict rests on
    likelihood, as after SFT. Returns what `report.json` holds.
    """
    options, model_kwargs = options or Options(), model_kwargs or {}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if Path(output).is_file():
        raise UserError(f"Cannot write the report into {output}: that is a file. Name a folder.")
    require_writable(Path(output), "the report", "Give another --output.")

    def side(source: str) -> tuple[Compared, dict[str, Split]]:
        kwargs = for_base(model_kwargs) if Path(source).is_dir() else model_kwargs
        positions = getattr(load_config(source, **kwargs).get_text_config(), "max_position_embeddings", None)
        own = load_tokenizer(source if tokenizer is None else tokenizer, chat_template, **kwargs)
        spec = BatchSpec(
            own,
            paired=not supervised,
            needs_kl=False,
            max_positions=positions,
            supervised=supervised,
            chat_template_kwargs=chat_template_kwargs,
        )
        splits = _held_out(settings, spec)
        load = partial(load_for_inference, source, own, device, dtype, quantize, kwargs)
        return Compared(load, own, JoinedSplits(list(splits.values()))), splits

    (old, _), (new, splits) = side(before), side(after)
    for warning in (warning for split in splits.values() for warning in split.warnings):
        print(f"Warning: {warning}", file=sys.stderr)
    return publish(
        Path(output),
        gather(old, new, options, device) | {"supervised": supervised},
        models=(before, after),
        splits={name.replace("val", "held out", 1): split for name, split in splits.items()},
        settings={"report": options.plain()},
        curves={},
    )


def _held_out(settings: DataSettings, spec: BatchSpec) -> dict[str, Split]:
    if settings.test is not None or settings.val is not None:
        settings = replace(
            settings, train=None, test=None, val=settings.val if settings.test is None else settings.test
        )
    try:
        splits = prepare(settings, spec)
    except UserError:  # the rows are not all pairs; any other mistake is raised again
        splits = prepare(settings, replace(spec, paired=False))
    if not validation_splits(splits):
        raise UserError("There is no held-out data to compare on. Give data.test.")
    return validation_splits(splits)
