"""The report for any two models."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lit_align._checkpoint.format import HoldOutRecord
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError, shown
from lit_align._data.formats.parser import NO_TEXT, RATED_TURNS
from lit_align._data.prepare import held_out_as, judged_splits, prepare, uses_template
from lit_align._data.prompts import encode_prompts, keys_of, read_prompts
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.families import Keys
from lit_align._data.tokens.split import Split
from lit_align._data.unrated import unrated_turns
from lit_align._models.commits import Commits
from lit_align._models.inference import load_for_inference
from lit_align._models.load import for_base
from lit_align._models.settings import ModelSettings
from lit_align._models.spec import make_spec
from lit_align._report import questions
from lit_align._report.contender import Contender
from lit_align._report.gather import gather
from lit_align._report.held_out import HeldOut, slices_by
from lit_align._report.labelled import Labelled
from lit_align._report.options import Options
from lit_align._report.page import Result, make_result
from lit_align._report.preflight import retained_rows
from lit_align._report.questions import Questions
from lit_align._report.weeks import Sums
from lit_align.losses import DPO, SFT

_NO_REPLY = (
    NO_TEXT,
    "there is no completion",
    "there is no reply of the assistant",
    "expected a row with named columns",
)


@dataclass(frozen=True)
class Loading:
    """How both models are loaded, and read the data. Each uses its own tokenizer, unless one is given."""

    settings: ModelSettings  # each model takes the place of their policy
    supervised: bool  # the verdict rests on likelihood, as after SFT
    dtype: torch.dtype
    device: torch.device


def compare(
    before: Any,
    after: Any,
    settings: DataSettings,
    options: Options,
    loading: Loading,
    run: HoldOutRecord | None,
    earlier: Sums,
) -> Result:
    """Return the report on `settings.test`, or else `val`, or else the part of `train` that `after`'s `run` held out.

    A model that lit_align did not train has no such record, and gets the part that `fit` would hold out.
    """
    opened = [_open(source, loading) for source in (before, after)]
    own_prompts = run and cache(partial(held_out_as, run, settings, opened[1][0]))
    if settings.test is not None or settings.val is not None:  # the training data then only shows what has leaked
        settings = replace(settings, val=_judged_source(settings), test=None, hold_out_by=None, hold_out_latest=None)
        own_prompts = None
        unseen = replace(settings, train=None, mix=None)  # its unrated turns may have been anchors in training
    else:
        ties: dict[str, Any] = (
            {name: run["settings"].get(name) for name in ("hold_out_by", "hold_out_latest")} if run else {}
        )
        unseen = settings = replace(settings, **ties)
    contenders, pools, prepared = [], [], []
    for name, (spec, load) in zip(("the model before", "the model after"), opened, strict=True):
        splits = _splits(settings, spec, own_prompts)
        judged = judged_splits(splits)
        held_out = HeldOut(judged, settings.slice_by) if judged else None
        contenders.append(Contender(name, load, spec, held_out, None, retained_rows(options, settings, spec)))
        prepared.append(splits)
        if splits and options.prompts:
            unrated = unrated_turns(unseen, spec, splits)
            pools.append(questions.pool_of(judged, splits.get("train"), unrated, options.prompts, settings.slice_by))
    for warning in (warning for split in judged.values() for warning in split.warnings):
        print(f"Warning: {warning}", file=sys.stderr)
    if splits:
        asked = questions.choose(pools[0], pools[1], options.prompts) if pools else None
    else:
        asked = _bare_prompts(settings, [spec for spec, _ in opened], options)
    labelled = Labelled(list(prepared[0].values()), contenders[0].spec.tokenizer, options.max_rows)
    found = gather(
        contenders[0], contenders[1], asked, labelled, options, loading.device, supervised=loading.supervised
    )
    return make_result(
        found,
        models=(_name(before), _name(after)),
        splits={name.replace("val", "held out", 1): split for name, split in judged.items()},
        settings={"report": options.plain()},
        curves={},
        earlier=earlier,
    )


def _name(source: Any) -> str:
    return f"a {type(source).__name__}" if isinstance(source, torch.nn.Module) else shown(source)


def _open(source: Any, loading: Loading) -> tuple[BatchSpec, Any]:
    """Return what batches a model needs, and a function that loads it."""
    settings = replace(loading.settings, policy=source, reference=None, commits=Commits())
    if isinstance(source, torch.nn.Module) or Path(source).is_dir():
        settings = replace(settings, given_kwargs=for_base(settings.given_kwargs))
    spec = make_spec(settings, SFT() if loading.supervised else DPO())
    if isinstance(source, torch.nn.Module):
        return spec, lambda: copy.deepcopy(source).to(loading.device)
    load = partial(load_for_inference, source, spec.tokenizer, loading.device, loading.dtype)
    return spec, partial(load, settings.quantize, settings.model_kwargs)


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
