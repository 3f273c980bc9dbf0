"""The `rounds` command: sample, train, judge and repeat. Each phase leaves a file, and is skipped if that is there."""

import argparse
import json
from dataclasses import fields, replace
from itertools import compress
from pathlib import Path
from typing import Any

from lit_align._core import disk
from lit_align._core.errors import UserError, shown
from lit_align._core.identity import hash_of
from lit_align._core.secrets import without_secrets
from lit_align._core.stats import MIN_PROMPTS
from lit_align._data.files.reader import SOURCE_ROW
from lit_align._data.prepare import require_side_columns, uses_template
from lit_align._data.prompts import keys_of, read_prompts
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.families import Keys
from lit_align._data.tokens.hold_out import choose
from lit_align._generation.judge import JudgeSettings
from lit_align._generation.scored_rows import Options
from lit_align._models.settings import ModelSettings
from lit_align._sweep import jobs, rounds_page

MOST_HELD_OUT = 200  # prompts, and at most a quarter of them
_SLICE = "slice"  # the column of the rounds' own files that holds the value of `data.slice_by`
# These say how the user's own files are read. The files that the rounds write need none of them.
_OF_THE_SOURCE = ("val", "test", "mix", "columns", "transform", "hold_out_by", "hold_out_latest", "slice_by")


def rounds(options: argparse.Namespace, sampling: dict[str, Any], parsed: Any) -> tuple[str | None, str]:
    """Run the rounds, and return the verdict on the best model and `report.require`. `parsed` is as for `fit`."""
    if not (options.judge and options.output):
        raise UserError("rounds needs --judge, which scores the replies, and --output DIR.")
    if options.rounds < 1 or options.n < 2:
        raise UserError("rounds needs --rounds of 1 or more, and an --n of 2 or more, so that replies can be compared.")
    if options.server and options.rounds > 1:
        raise UserError("A server cannot be given each round's weights. Leave --server out, or set --rounds 1.")
    Options(options.n, options.max_new_tokens, options.temperature, options.top_p, seed=0)
    judge = JudgeSettings.of(options)
    with jobs.open_output("rounds", options.output, options.settings) as output:
        # How many rounds there are is no part of it, and may change.
        key = hash_of([jobs.key_of(parsed, {}), without_secrets(sampling), judge and judge.identity()])
        return _Rounds(output, options.settings, parsed, sampling).run(options.rounds, key), parsed.report.require


class _Rounds:
    """The rounds in one folder."""

    def __init__(self, output: jobs.Output, shared: list[str], parsed: Any, sampling: dict[str, Any]) -> None:
        self._output, self._folder = output, output.path
        self._parsed = parsed
        self._sampling = sampling
        self._shared = [*shared, *(f"--data.{name}=null" for name in _OF_THE_SOURCE)]
        self._first = str(parsed.model.policy)

    def run(self, count: int, key: str) -> str | None:
        """Return the verdict on the best model, or else on the last."""
        record = self._folder / "rounds.json"
        if record.is_file() and json.loads(record.read_bytes())["rests_on"] != key:
            raise UserError(
                f"The rounds in {self._folder} began with other settings, data or weights. Give another --output."
            )
        held_out = self._folder / "held_out.jsonl"
        if not (record.is_file() and held_out.is_file()):  # rounds that have begun keep their split
            self._divide()
        held_prompts = held_out.read_bytes().count(b"\n")
        done: list[dict[str, Any]] = []
        result = rounds_page.publish(self._folder, key, done) if not record.is_file() else {}
        for number in range(1, count + 1):
            print(f"\nRound {number} of {count}", flush=True)
            policy = jobs.newest_run(self._folder / f"round_{number - 1}") / "model" if done else self._first
            if not _scores_differ(self._sample(number, policy)):
                if not done:
                    raise UserError("The judge scores all of a prompt's replies alike, so there is nothing to learn.")
                print("The judge now scores all of a prompt's replies alike, so the rounds end here.")
                break
            done.append(self._train_and_judge(number, policy, held_prompts))
            result = rounds_page.publish(self._folder, key, done)
            if done[-1]["verdict"] == "worse":
                break
        rounds_page.announce(self._folder, result)
        return "better" if result["best"] else done[-1]["verdict"]

    def _divide(self) -> None:
        """Write the prompts to sample from, and those that no round sees."""
        data, model = self._parsed.data, self._parsed.model
        if data.train is None:
            raise UserError("There are no prompts to answer. Give data.train.")
        settings = DataSettings(**{each.name: data[each.name] for each in fields(DataSettings) if each.name in data})
        loading = {"tokenizer": model.tokenizer, "chat_template": model.chat_template}
        tokenizer = ModelSettings(model.policy, given_kwargs=model.model_kwargs or {}, **loading).loaded_tokenizer
        prompts = read_prompts(settings, chat=uses_template(settings, tokenizer), takes_images=True)
        if not prompts:
            raise UserError("data.train holds no prompts to answer.")
        table = keys_of(prompts)
        require_side_columns(settings, Keys([table]), list(prompts[0].row))
        held = choose([table], replace(settings, val_fraction=settings.val_fraction or None), MOST_HELD_OUT)
        if held.sum() < MIN_PROMPTS:
            raise UserError(
                f"Of {len(prompts):,} different prompts, {held.sum():,} would be held out, and a verdict needs "
                f"{MIN_PROMPTS}. Give more prompts, or set data.val_fraction."
            )
        sliced = list(zip(prompts, Keys([table]).side_values("slice_by"), strict=True))
        for name, mask in (("prompts", ~held), ("held_out", held)):
            with disk.replacing(self._folder / f"{name}.jsonl") as staged, staged.open("w") as file:
                for prompt, value in compress(sliced, mask):  # one at a time, since a row holds its images
                    row = prompt.columns() | {SOURCE_ROW: prompt.row}
                    print(json.dumps(row | {_SLICE: value} if settings.slice_by else row, default=str), file=file)

    def _sample(self, number: int, policy: str | Path) -> Path:
        """Return the file of a round's scored replies."""
        replies = self._folder / f"round_{number}" / "scored.jsonl"
        if not replies.is_file():
            seed = int(self._parsed.seed_everything or 0) + number
            sampling = {name: value for name, value in self._sampling.items() if value is not None}
            settings = {"data.train": self._folder / "prompts.jsonl", "output": replies, "seed_everything": seed}
            self._launch("sample", {"model.policy": policy} | settings | sampling)
        return replies

    def _train_and_judge(self, number: int, policy: str | Path, held_out: int) -> dict[str, Any]:
        root = self._folder / f"round_{number}"
        if not jobs.report_in(jobs.newest_run(root)):
            settings: dict[str, Any] = {
                "data.train": root / "scored.jsonl",
                "trainer.default_root_dir": root,
                "ckpt_path": "last",
            }
            if not self._parsed.keep_best:  # the held-out prompts judge the round, so all replies can train
                settings["data.val_fraction"] = 0
            self._launch("fit", {"model.policy": policy} | settings)
        run = jobs.newest_run(root)
        reports = {"training": jobs.report_in(run)}
        reports["first"] = self._compare(self._first, run, "against_first", held_out)
        if number > 1:
            reports["previous"] = self._compare(policy, run, "against_previous", held_out)
        return rounds_page.entry(number, shown(run), shown(run / "model"), reports)

    def _compare(self, before: str | Path, run: Path, name: str, held_out: int) -> dict[str, Any]:
        """Return the report on a round's model against an earlier one. A judge under `report.` goes first."""
        output, given = run / name, self._parsed.report
        if not jobs.report_in(output):
            settings = {"model.reference": before, "model.policy": run / "model", "output": output}
            settings |= {"data.train": None, "data.test": self._folder / "held_out.jsonl", "report.prompts": held_out}
            settings["report.max_new_tokens"] = given.max_new_tokens or self._sampling["max_new_tokens"]
            if self._parsed.data.slice_by:
                settings["data.slice_by"] = _SLICE
            if not given.judge:
                settings |= {f"report.{key}": value for key, value in self._sampling.items() if key.startswith("judge")}
            self._launch("compare", settings)
        return jobs.report_in(output)

    def _launch(self, command: str, settings: dict[str, Any]) -> None:
        if error := self._output.launch([command, *self._shared, *jobs.as_flags(settings)]):
            raise UserError(f"{command} failed: {error}\nThe same command continues the rounds.")


def _scores_differ(replies: Path) -> bool:
    with replies.open("rb") as rows:
        return any(len(set(json.loads(row)["scores"]) - {None}) > 1 for row in rows)
