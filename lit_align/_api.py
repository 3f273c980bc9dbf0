"""`inspect` and `compare`, for Python. The commands of the same names call these."""

import copy
import json
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError, shown
from lit_align._core.output import new_output, read_text
from lit_align._data.formats.parser import NO_TEXT, RATED_TURNS
from lit_align._data.inspection import Inspection
from lit_align._data.prepare import held_out_as, judged_splits, prepare, uses_template
from lit_align._data.prompts import encode_prompts, keys_of, read_prompts
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.families import Keys
from lit_align._data.tokens.split import Split
from lit_align._data.unrated import unrated_turns
from lit_align._export.output_folder import hold_out_of, weeks_of
from lit_align._models import load
from lit_align._models.inference import load_for_inference
from lit_align._models.placement import Placement, default_precision
from lit_align._models.settings import Commits
from lit_align._models.spec import make_spec
from lit_align._report import questions
from lit_align._report.contender import Contender
from lit_align._report.gather import gather
from lit_align._report.held_out import HeldOut, retained_rows, slices_by
from lit_align._report.options import Options
from lit_align._report.page import Result, announce, make_result, write
from lit_align._report.questions import Questions
from lit_align.callbacks import Report
from lit_align.datamodule import PreferenceDataModule
from lit_align.losses import DPO, SFT
from lit_align.module import AlignmentModule

_NO_REPLY = (
    NO_TEXT,
    "there is no completion",
    "there is no reply of the assistant",
    "expected a row with named columns",
)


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
    modules = [each for each in (after, before) if isinstance(each, AlignmentModule)]
    module = modules[0] if modules else AlignmentModule(after)
    comparison = Comparison(module, report or Report(), device, default_precision(device.type))
    return comparison.run(before, after, settings, output)


class Comparison:
    """The report on any two models. Each is loaded as the module's policy is, and read with the same settings."""

    def __init__(self, module: AlignmentModule, options: Options, device: torch.device, precision: str) -> None:
        self._options, self._device, self._dtype = options, device, Placement(precision=precision).compute_dtype
        self._loss = SFT() if module.loss.is_supervised else DPO()
        self._settings = module.run_state().settings  # each model uses its own tokenizer, unless these name one
        if module.policy is not None:
            self._settings = replace(self._settings, tokenizer=module.tokenizer, chat_template=None)

    def run(self, before: object, after: object, settings: DataSettings, output: str | os.PathLike | None) -> Result:
        """Return the report on two models, and write it to `output` if there is one."""
        if not output:
            return self._report(_model_of(before), _model_of(after), settings, _hold_out_of(after))
        with new_output(output, folder=True, may_hold=partial(_is_unfinished, output)) as folder:
            result = self.run(before, after, settings, None)
            write(folder, result)
        announce(folder, result)
        return result

    def _report(self, before: object, after: object, settings: DataSettings, run: Any) -> Result:
        """Return the report on `settings.test`, or else `val`, or else the part of `train` that `after` held out.

        `run` is its record of that. A model that lit_align did not train has none, and gets the part that `fit` would.
        """
        weeks = weeks_of(before, load.for_base(self._settings.given_kwargs))
        options, opened = self._options, [self._open(source) for source in (before, after)]
        own_prompts, unseen = None, settings
        if settings.test is not None or settings.val is not None:  # the training data then only shows what has leaked
            source = _judged_source(settings)
            settings = replace(settings, val=source, test=None, hold_out_by=None, hold_out_latest=None)
            unseen = replace(settings, train=None, mix=None)  # its unrated turns may have been anchors in training
        elif run:
            own_prompts = cache(partial(held_out_as, run, settings, opened[1][0]))
            ties = {name: run["settings"].get(name) for name in ("hold_out_by", "hold_out_latest")}
            unseen = settings = replace(settings, **ties)
        contenders, pools, prepared = [], [], []
        for name, (spec, loader) in zip(("the model before", "the model after"), opened, strict=True):
            splits = _splits(settings, spec, own_prompts)
            judged = judged_splits(splits)
            held_out = HeldOut(judged, settings.slice_by) if judged else None
            contenders.append(Contender(name, loader, spec, held_out, None, retained_rows(options, settings, spec)))
            prepared.append(splits)
            if splits and options.prompts:
                train, unrated = splits.get("train"), unrated_turns(unseen, spec, splits)
                pools.append(questions.pool_of(judged, train, unrated, options.prompts, settings.slice_by))
        for warning in (warning for split in judged.values() for warning in split.warnings):
            print(f"Warning: {warning}", file=sys.stderr)
        if splits:
            asked = questions.choose(pools[0], pools[1], options.prompts) if pools else None
        else:
            asked = _bare_prompts(settings, [spec for spec, _ in opened], options)
        found = gather(contenders[0], contenders[1], asked, list(prepared[0].values()), options, self._device)
        return make_result(
            found,
            models=(_name(before), _name(after)),
            splits={name.replace("val", "held out", 1): split for name, split in judged.items()},
            settings={"report": options.plain()},
            curves={},
            earlier=weeks,
        )

    def _open(self, source: Any) -> tuple[BatchSpec, Callable[[], torch.nn.Module]]:
        """Return what batches a model needs, and a function that loads it."""
        settings = replace(self._settings, policy=source, reference=None, commits=Commits())
        if isinstance(source, torch.nn.Module) or Path(source).is_dir():
            settings = replace(settings, given_kwargs=load.for_base(settings.given_kwargs))
        spec = make_spec(settings, self._loss)
        if isinstance(source, torch.nn.Module):
            return spec, lambda: copy.deepcopy(source).to(self._device)
        loading = (self._device, self._dtype, settings.quantize, settings.model_kwargs)
        return spec, partial(load_for_inference, source, spec.tokenizer, *loading)


def _is_unfinished(output: str | os.PathLike, names: set[str]) -> bool:
    """Return whether a folder with these names is that of an attempt that was cut short, or missed a check."""
    if names == {"report.html", "report.json"}:
        return json.loads(read_text(output, "report.json")).get("status", "whole") != "whole"
    return names == {"report.html"}


def _hold_out_of(given: Any) -> Any:
    """Return the record of what a module's or an export's run held out, or None for any other model."""
    if isinstance(given, AlignmentModule):
        return given.run_state().hold_out
    if not (load.is_name(given) and load.is_own(given)):
        return None
    load.refresh(given)
    return hold_out_of(Path(load.locate(given, {})[0]))


def _model_of(given: object) -> object:
    if not isinstance(given, AlignmentModule):
        return given
    state = given.run_state()
    if state.placement.sharded:
        raise UserError("A sharded module cannot be compared. Give the folder that `save_pretrained` writes.")
    return state.settings.policy if given.policy is None else given.policy


def _name(source: object) -> str:
    return f"a {type(source).__name__}" if isinstance(source, torch.nn.Module) else shown(source)


def _judged_source(settings: DataSettings) -> Any:
    return next((source for source in (settings.test, settings.val, settings.train) if source is not None), None)


def _splits(settings: DataSettings, spec: BatchSpec, own_prompts: Callable[[], np.ndarray] | None) -> dict[str, Split]:
    """Return the labelled rows, of which some are held out, or none if the data holds nothing but prompts."""
    if own_prompts:
        settings = replace(settings, val_fraction=0)
    try:
        splits = prepare(settings, spec)
        if spec.paired and any(RATED_TURNS in split.read_report["format"] for split in splits.values()):
            splits = prepare(settings, replace(spec, paired=False))  # only a few of those make pairs
    except UserError:  # the rows are not all pairs; any other mistake is raised again
        try:
            splits = prepare(settings, replace(spec, paired=False))
        except UserError:
            if _has_no_replies(settings, spec):
                return {}
            raise
    if own_prompts and (train := splits.get("train")):
        sets = {f"val/{name}": split for name, split in train.sets.items()} or {"val": train}
        rows = {name: split.rows[np.isin(split.group, own_prompts())] for name, split in sets.items()}
        splits = {name: replace(split, rows=rows[name]) for name, split in sets.items() if len(rows[name])}
        splits["train"] = replace(train, rows=train.rows[~np.isin(train.group, own_prompts())])
    if not judged_splits(splits):
        raise UserError("There is no held-out data to compare on. Give data.test.")
    return splits


def _as_prompts(settings: DataSettings) -> DataSettings:
    return replace(settings, train=_judged_source(settings), val=None, test=None, mix=None)


def _has_no_replies(settings: DataSettings, spec: BatchSpec) -> bool:
    try:
        prepare(replace(_as_prompts(settings), skip_bad_rows=True), replace(spec, paired=False, supervised=True))
    except UserError as error:
        return any(cause in str(error) for cause in _NO_REPLY)
    return False


def _bare_prompts(settings: DataSettings, specs: list[BatchSpec], options: Options) -> Questions:
    """Return the first prompts of the data that both models can take."""
    read = read_prompts(
        _as_prompts(settings), chat=uses_template(settings, specs[1].tokenizer), takes_images=bool(specs[1].vision)
    )[: 4 * options.prompts]
    examples = [prompt.example for prompt in read]
    encoded = [encode_prompts(examples, spec, settings, settings.token_limit(spec.max_positions)) for spec in specs]
    usable = [each for each in zip(read, *encoded, strict=True) if None not in each[1:]][: options.prompts]
    if not usable:
        raise UserError(
            "The data holds only prompts, and none can be answered. Is report.prompts 0, or are they too long?"
        )
    asked, before, after = zip(*usable, strict=True)
    return Questions(
        examples=[prompt.example for prompt in asked],
        prompts=(list(before), list(after)),
        usual=np.ones(len(asked), bool),
        slices=slices_by(Keys([keys_of(asked)])) if settings.slice_by else {},
        rows=lambda: [prompt.row for prompt in asked],
    )
