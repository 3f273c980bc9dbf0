"""`inspect` and `compare`, for Python. The commands of the same names call these."""

import json
import os
import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lit_align._core.errors import UserError
from lit_align._core.output import new_output, read_text
from lit_align._data.inspection import Inspection
from lit_align._data.settings import DataSettings
from lit_align._export.output_folder import hold_out_of, weeks_of
from lit_align._models import load
from lit_align._models.placement import Placement, default_precision
from lit_align._report import compare as comparing
from lit_align._report.page import Result, announce, write
from lit_align.callbacks import Report
from lit_align.datamodule import PreferenceDataModule
from lit_align.losses._base import is_supervised
from lit_align.module import AlignmentModule


def inspect(
    module: AlignmentModule, datamodule: PreferenceDataModule, *, devices: int = 1, accumulation: int = 1
) -> dict[str, Any]:
    """Return what would be trained on, as `inspect --json` prints it. No weights are loaded.

    Args:
        module: It gives the tokenizer, and the kind of row that its loss takes.
        datamodule: The data.
        devices: How many will train, for the number of steps.
        accumulation: The Trainer's `accumulate_grad_batches`, likewise.
    """
    with warnings.catch_warnings(action="ignore"):  # the result lists them
        datamodule.prepare_splits(None, module.batch_spec)
    if not datamodule.splits:
        raise UserError("There is no data to inspect. Set data.train.")
    steps = None
    with suppress(UserError):  # rows that cannot be balanced are worth seeing too
        steps = datamodule.steps_per_epoch(devices, accumulation)
    return Inspection(datamodule.splits, module.batch_spec, steps, held_out=datamodule.settings.val is None)


def compare(
    before: Any, after: Any, data: Any, *, report: Report | None = None, output: str | os.PathLike | None = None
) -> dict[str, Any]:
    """Return whether `after` is better than `before`, as `report.json` holds it.

    Args:
        before: A Hub name, a model or adapter folder, a model object, or an `AlignmentModule`.
        after: Likewise. A module also gives its tokenizer and template, and says whether the training was SFT.
        data: A source of held-out rows or of bare prompts, or a `PreferenceDataModule`.
        report: A `Report`, for its options.
        output: A new folder for `report.json` and `report.html`. By default nothing is written.
    """
    settings = (data if isinstance(data, PreferenceDataModule) else PreferenceDataModule(test=data)).settings
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module = next((each for each in (after, before) if isinstance(each, AlignmentModule)), None)
    loading = loading_of(module or AlignmentModule(after), device, default_precision(device.type))
    return compare_with(before, after, settings, report or Report(), loading, output)


def compare_with(
    before: Any, after: Any, settings: DataSettings, report: Report, loading: comparing.Loading, output: Any
) -> Result:
    """Return the report on two models, and write it to `output` if there is one."""
    with (
        new_output(output, folder=True, may_hold=partial(_is_unfinished, output)) if output else nullcontext() as folder
    ):
        models = _model_of(before), _model_of(after)
        weeks = weeks_of(models[0], load.for_base(loading.settings.given_kwargs))
        result = comparing.compare(*models, settings, report, loading, _hold_out_of(after), weeks)
        if folder:
            write(folder, result)
    if folder:
        announce(folder, result)
    return result


def _is_unfinished(output: Any, names: set[str]) -> bool:
    """Return whether a folder with these names is that of an attempt that was cut short, or missed a check."""
    if names == {"report.html", "report.json"}:
        return json.loads(read_text(output, "report.json")).get("status", "whole") != "whole"
    return names == {"report.html"}


def loading_of(module: AlignmentModule, device: torch.device, precision: str) -> comparing.Loading:
    """Return the way in which a module loads its model and reads its data."""
    settings = module.run_state().settings
    if module.policy is not None:
        settings = replace(settings, tokenizer=module.tokenizer, chat_template=None)
    return comparing.Loading(settings, is_supervised(module.loss), Placement(precision=precision).compute_dtype, device)


def _hold_out_of(given: Any) -> Any:
    """Return the record of what a module's or an export's run held out, or None for any other model."""
    if isinstance(given, AlignmentModule):
        return given.run_state().hold_out
    if not (load.is_name(given) and load.is_own(given)):
        return None
    load.refresh(given)
    return hold_out_of(Path(load.locate(given, {})[0]))


def _model_of(given: Any) -> Any:
    if not isinstance(given, AlignmentModule):
        return given
    state = given.run_state()
    if state.placement.sharded:
        raise UserError("A sharded module cannot be compared. Give the folder that `save_pretrained` writes.")
    return state.settings.policy if given.policy is None else given.policy
