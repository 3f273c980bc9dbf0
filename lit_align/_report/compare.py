"""The report for any two models."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_align._batch import BatchSpec
from lit_align._data.prepare import DataSettings, Split, prepare
from lit_align._errors import UserError
from lit_align._models.load import for_base, load_config, load_model, load_tokenizer
from lit_align._report.evidence import Options, Side, gather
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
) -> dict[str, Any]:
    """Compare on `settings.test`, or else `val`, or else the part of `train` that `fit` holds out.

    Each model reads the data with its own tokenizer, unless one is given. Returns what `report.json` holds.
    """
    options, model_kwargs = options or Options(), model_kwargs or {}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if Path(output).is_file():
        raise UserError(f"Cannot write the report into {output}: that is a file. Name a folder.")

    def side(source: str) -> Side:
        kwargs = for_base(model_kwargs) if Path(source).is_dir() else model_kwargs
        positions = getattr(load_config(source, **kwargs).get_text_config(), "max_position_embeddings", None)
        own = load_tokenizer(source if tokenizer is None else tokenizer, chat_template, **kwargs)
        split = _held_out(settings, BatchSpec(own, paired=True, needs_kl=False, max_positions=positions))
        return Side(partial(load_model, source, quantize=quantize, device=device, **kwargs), own, split)

    old, new = side(before), side(after)
    for warning in new.split.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    return publish(
        Path(output),
        gather(old, new, options, device),
        models=(before, after),
        splits={"held out": new.split},
        settings={"report": vars(options)},
        curves={},
    )


def _held_out(settings: DataSettings, spec: BatchSpec) -> Split:
    if settings.test is not None or settings.val is not None:
        settings = replace(
            settings, train=None, test=None, val=settings.val if settings.test is None else settings.test
        )
    try:
        splits = prepare(settings, spec)
    except UserError:  # the rows are not all pairs; any other mistake is raised again
        splits = prepare(settings, replace(spec, paired=False))
    if "val" not in splits:
        raise UserError("There is no held-out data to compare on. Give data.test.")
    return splits["val"]
