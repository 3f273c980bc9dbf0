"""What a report needs, tried before the training that it would otherwise fail after."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.split import Split
from lit_align._generation.judge import Judge, JudgeSettings
from lit_align._generation.prompt_text import prompt_text
from lit_align._report.held_out import HeldOut
from lit_align._report.options import Options


def retained_rows(options: Options, data: DataSettings, spec: BatchSpec) -> HeldOut | None:
    """Return the replies of `report.retain`. That source has its own columns, so `data.columns` does not apply."""
    if options.retain is None:
        return None
    settings = DataSettings(
        test=options.retain,
        max_length=data.max_length,
        chat_format=data.chat_format,
        day=data.day,
        encoding=data.encoding,
        image_root=data.image_root,
        skip_bad_rows=data.skip_bad_rows,
        unrated="desirable",
    )
    try:
        return HeldOut(prepare(settings, replace(spec, paired=False, needs_kl=False, supervised=True)))
    except UserError as error:
        raise UserError(f"report.retain: {str(error).removeprefix('data.test: ')}") from error


def try_judge(options: Options, held_out: HeldOut) -> None:
    """Have the judge score one held-out reply, and raise what goes wrong."""
    if settings := JudgeSettings.of(options):
        example = held_out.example(0)
        judge = Judge(settings, torch.device("cpu"))
        judge.scores([example.prompt], [prompt_text(example.completions[0])], lambda: held_out.source_rows([0]))


def hash_of_inputs(options: Options, splits: Mapping[str, Split], retained: HeldOut | None) -> str:
    """Return a hash of all that a run's report rests on, but the model. After a change, the run is judged again."""
    settings, judge = options.plain() | {"require": None}, JudgeSettings.of(options)
    rows = [split.fingerprint for split in splits.values()]
    return hash_of([settings, judge and judge.identity(), rows, retained and retained.fingerprints])
