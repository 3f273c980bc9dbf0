"""The `rounds` command: sample, train, judge and repeat. Each phase leaves a file, and is skipped if that is there."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from jsonargparse import Namespace

from lit_align._core import stats
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError, shown
from lit_align._core.identity import hash_of
from lit_align._core.secrets import without_secrets
from lit_align._data.settings import DataSettings
from lit_align._export.model_card import add_verdict
from lit_align._generation import label_judge
from lit_align._generation.judge import JudgeSettings
from lit_align._generation.scored_rows import Options
from lit_align._report import charts
from lit_align._sweep import jobs
from lit_align._sweep.rounds_data import HELD_OUT, PROMPTS, SLICE, UNRATED, divide_labels, divide_prompts

# These say how the user's own files are read. The files that the rounds write need none of them.
_OF_THE_SOURCE = (
    "val",
    "test",
    "mix",
    "columns",
    "transform",
    "encoding",
    "hold_out_by",
    "hold_out_latest",
    "slice_by",
)
_OF_ITS_LABELS = ("feedback", "feedback_key", "feedback_name", "signals", "label_threshold", "unrated")
_JUDGE = ("judge", "judge_label", "judge_model", "judge_rubric")
FORMAT = 1
_FIGURES = {
    "win_rate": "Win rate against the first model",
    "forecast": "Forecast change in liked replies",
    "strange": "Share of strange replies",
    "tokens": "Length in tokens",
}


def rounds(
    options: argparse.Namespace, sampling: dict[str, Any], parsed: Namespace, data: DataSettings, spec: BatchSpec
) -> str:
    """Run the rounds, and return the verdict on the best model. `parsed` holds the settings of `fit`."""
    if not options.output:
        raise UserError("rounds needs --output DIR.")
    if data.train is None:
        raise UserError("There are no prompts to answer. Give data.train.")
    if options.rounds < 1 or options.n < 2:
        raise UserError("rounds needs --rounds of 1 or more, and an --n of 2 or more, so that replies can be compared.")
    if options.server and options.rounds > 1:
        raise UserError("A server cannot be given each round's weights. Leave --server out, or set --rounds 1.")
    Options(options.n, options.max_new_tokens, options.temperature, options.top_p, seed=0)
    sampling = sampling | {"judge": options.judge or label_judge.NAME}
    by_labels = sampling["judge"] == label_judge.NAME
    judge = None if by_labels else JudgeSettings.of(options)
    with jobs.open_output("rounds", options.output, options.settings) as output:
        folder = output.path
        # How many rounds there are is no part of it, and may change.
        key = hash_of([jobs.key_of(parsed, {}), without_secrets(sampling), judge and judge.identity()])
        # Rounds that have begun keep their split.
        if not (folder / HELD_OUT).is_file():
            _publish(output, key, [])
            (divide_labels if by_labels else divide_prompts)(folder, data, spec)
        elif json.loads(output.record.read_bytes())["rests_on"] != key:
            raise UserError(
                f"The rounds in {folder} began with other settings, data or weights. Give another --output."
            )
        return _Rounds(output, options.settings, parsed, sampling).run(options.rounds, key)


class _Rounds:
    """The rounds in one folder."""

    def __init__(self, output: jobs.Output, shared: list[str], parsed: Namespace, sampling: dict[str, Any]) -> None:
        self._output, self._folder = output, output.path
        self._parsed = parsed
        self._sampling = sampling
        self._by_labels = sampling["judge"] == label_judge.NAME
        unused, defaults = _OF_THE_SOURCE + _OF_ITS_LABELS * self._by_labels, DataSettings()
        self._shared = [*shared, *jobs.as_flags({f"data.{name}": getattr(defaults, name) for name in unused})]
        self._first = str(parsed.model.policy)

    def run(self, count: int, key: str) -> str:
        """Return the verdict on the best model, or else on the last."""
        done: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            print(f"\nRound {number} of {count}", flush=True)
            policy = jobs.newest_run(self._folder / f"round_{number - 1}") / "model" if done else self._first
            if not _scores_differ(self._sample(number, policy)):
                if not done:
                    raise UserError("The judge scores all of a prompt's replies alike, so there is nothing to learn.")
                print("The judge now scores all of a prompt's replies alike, so the rounds end here.")
                break
            done.append(self._train_and_judge(number, policy))
            result = _publish(self._output, key, done)
            if done[-1]["verdict"] == "worse":
                break
        ending = f"Best model: {result['best']}" if result["best"] else "No round is better than the first model."
        self._output.announce(_table(done), [ending])
        return "better" if result["best"] else done[-1]["verdict"]

    def _sample(self, number: int, policy: str | Path) -> Path:
        """Return the file of a round's scored replies."""
        replies = self._folder / f"round_{number}" / "scored.jsonl"
        if not replies.is_file():
            seed = int(self._parsed.seed_everything or 0) + number
            sampling = {name: value for name, value in self._sampling.items() if value is not None}
            settings = {"data.train": self._folder / PROMPTS, "output": replies, "seed_everything": seed}
            settings["model.reference"] = self._first  # a rater rests on it
            self._launch("sample", {"model.policy": policy} | settings | sampling)
        return replies

    def _train_and_judge(self, number: int, policy: str | Path) -> dict[str, Any]:
        root = self._folder / f"round_{number}"
        if not jobs.report_in(jobs.newest_run(root)):
            settings: dict[str, Any] = {
                "data.train": [path for path in (root / "scored.jsonl", self._folder / UNRATED) if path.is_file()],
                "trainer.default_root_dir": root,
                "ckpt_path": "last",
            }
            settings |= {"report.prompts": 0} | {f"report.{name}": None for name in _JUDGE}  # `compare` samples
            if not self._parsed.keep_best:  # the held-out prompts judge the round, so all replies can train
                settings["data.val_fraction"] = 0
            self._launch("fit", {"model.policy": policy} | settings)
        run = jobs.newest_run(root)
        reports = {"training": jobs.report_in(run)}
        if reports["training"] is None:
            raise UserError(f"fit wrote no report in {run}. The same command continues the rounds.")
        reports["first"] = self._compare(self._first, run, "against_first")
        if number > 1:
            reports["previous"] = self._compare(policy, run, "against_previous")
        deciding = next((name for name, report in reports.items() if report["verdict"] == "worse"), "first")
        # The card and the sum of harms would otherwise be those of `fit`, which looked at no reply.
        add_verdict(run / "model", reports[deciding])
        return {"round": number, "folder": shown(run), "model": shown(run / "model")} | _outcome(reports, deciding)

    def _compare(self, before: str | Path, run: Path, name: str) -> dict[str, Any]:
        """Return the report on a round's model against an earlier one. A judge under `report.` goes first."""
        output, given = run / name, self._parsed.report
        if not jobs.report_in(output):
            settings: dict[str, Any] = {"model.reference": before, "model.policy": run / "model", "output": output}
            settings |= {"data.train": None, "data.test": self._folder / HELD_OUT}
            settings["report.max_new_tokens"] = given.max_new_tokens or self._sampling["max_new_tokens"]
            if self._parsed.data.slice_by:
                settings["data.slice_by"] = SLICE
            if not self._by_labels:
                settings["report.prompts"] = (self._folder / HELD_OUT).read_bytes().count(b"\n")
            if not (self._by_labels or given.judge):
                settings |= {f"report.{key}": self._sampling[key] for key in _JUDGE}
            self._launch("compare", settings)
        report = jobs.report_in(output)
        if report.get("status") == "no replies":
            raise UserError(f"The round cannot be judged. {' '.join(report['problems'])}")
        return report

    def _launch(self, command: str, settings: dict[str, Any]) -> None:
        if error := self._output.launch([command, *self._shared, *jobs.as_flags(settings)]):
            raise UserError(f"{command} failed: {error}\nThe same command continues the rounds.")


def _scores_differ(replies: Path) -> bool:
    with replies.open("rb") as rows:
        return any(len(set(json.loads(row)["scores"]) - {None}) > 1 for row in rows)


def _outcome(reports: dict[str, dict[str, Any]], deciding: str) -> dict[str, Any]:
    """Return a round's verdict, which is that of its `deciding` report, and its figures against the first model."""
    first, reasons = reports["first"], reports[deciding]["reasons"]
    outcome = {
        "verdict": reports[deciding]["verdict"],
        "reasons": ["It is worse than the round before.", *reasons] if deciding == "previous" else reasons,
        "verdicts": {name: report["verdict"] for name, report in reports.items()},
        "win_rate": first["judge"] and first["judge"]["win_rate"],
        "forecast": first["forecast"] and first["forecast"]["change"],
    }
    for name in ("strange", "tokens"):
        outcome[name] = first["replies"] and {"value": first["replies"][name]["after"], "interval": None}
    return outcome


def best_of(rounds: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Return the `better` round that gained most, and of equally good ones the first.

    Each round learns more of a rater's blind spots, so a higher forecast counts only with a gain on the round before.
    """
    better = [each for each in rounds if each["verdict"] == "better"]
    proven = [each for each in better if each["win_rate"] or each["verdicts"].get("previous") != "no evidence"]
    gains = [(each["win_rate"] or each["forecast"] or {"value": 0})["value"] for each in proven]
    return proven[gains.index(max(gains))] if proven else next(iter(better), None)


def _publish(output: jobs.Output, key: str, rounds: list[dict[str, Any]]) -> dict[str, Any]:
    """Write the page and rounds.json, and return the latter's content."""
    best = best_of(rounds)
    result = without_secrets({"format": FORMAT, "rests_on": key, "rounds": rounds, "best": best and best["model"]})
    points = {
        title: np.array([(each["round"], each[name]["value"]) for each in rounds if each[name]])
        for name, title in _FIGURES.items()
    }
    lines = {title: [charts.Series("by round", "plain", "line", line)] for title, line in points.items() if len(line)}
    output.write(result, table=_table(rounds), charts=charts.charts_of(lines))
    return result


def _table(rounds: list[dict[str, Any]]) -> list[list[str]]:
    names = [name for name in _FIGURES if any(each[name] for each in rounds)]
    rows = [["Round", "Verdict", *(_FIGURES[name] for name in names)]]
    for each in rounds:
        rows.append([str(each["round"]), each["verdict"], *(_cell(each[name]) for name in names)])
    return rows


def _cell(estimate: stats.Estimate | None) -> str:
    if estimate is None:
        return ""
    return stats.show(estimate) if estimate["interval"] else f"{estimate['value']:.3g}"
