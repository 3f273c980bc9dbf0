"""The `sweep` command: `fit` for each point of a grid, each in a process of its own, and a ranking of the runs."""

import argparse
import itertools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from jsonargparse import Namespace, get_loader

from lit_align._core.errors import UserError
from lit_align._core.secrets import without_secrets
from lit_align._sweep import jobs, leaders

MOST_POINTS = 1000


class _Point(NamedTuple):
    """One combination of the grid's values."""

    settings: dict[str, Any]  # as the sweep writes and prints them
    arguments: list[str]  # that give `fit` those
    parsed: Any = None
    key: str | None = None
    refusal: str | None = None  # why `fit` cannot run them


def sweep(flags: argparse.Namespace, parse_fit: Callable[[list[str]], Namespace]) -> tuple[str | None, str]:
    """Run the sweep, and return its verdict and `report.require`. `parse_fit` parses the arguments of `fit`."""
    if not (flags.grid and flags.output):
        raise UserError("sweep needs --grid, as in '{model.learning_rate: [1e-6, 5e-6]}', and --output DIR.")
    grid = _combinations(flags.grid)
    shared = ["--model.cache_reference=true", *flags.settings]  # in this order, so that a config can turn it off
    known: dict[str, list[str]] = {}
    points = [_point(settings, shared, parse_fit, known) for settings in grid]
    runnable = [point for point in points if not point.refusal]
    if not runnable:
        raise UserError(str(points[0].refusal))
    with jobs.open_output("sweep", flags.output, [*grid[0], *flags.settings]) as output:
        return _run(output, points), runnable[0].parsed.report.require


def _combinations(given: str) -> list[dict[str, Any]]:
    try:
        grid = get_loader("yaml")(Path(given).read_text() if os.path.isfile(given) else given)  # reads 1e-6 as a number
    except yaml.YAMLError as error:
        raise UserError(f"--grid is not YAML: {' '.join(str(error).split())}") from error
    if not (isinstance(grid, dict) and grid):
        raise UserError("--grid must map config keys to lists, as in '{model.learning_rate: [1e-6, 5e-6]}'.")
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise UserError(f"In --grid, {key} needs a list of values. Write nested keys with dots: model.loss.beta.")
    if (count := math.prod(map(len, grid.values()))) > MOST_POINTS:
        raise UserError(f"--grid has {count:,} points, and a sweep takes at most {MOST_POINTS:,}.")
    grid = json.loads(json.dumps(grid, default=str))
    points = (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))
    return list({json.dumps(without_secrets(point)): point for point in points}.values())


def _point(
    settings: dict[str, Any],
    shared: list[str],
    parse_fit: Callable[[list[str]], Namespace],
    known: dict[str, list[str]],
) -> _Point:
    outer_first = sorted(settings, key=lambda key: key.count("."))  # a loss before its arguments
    arguments = [*shared, *jobs.as_flags({key: settings[key] for key in outer_first})]
    try:
        parsed = parse_fit(arguments)
        key = jobs.key_of(parsed, known)
    except UserError as error:
        return _Point(without_secrets(settings), arguments, refusal=str(error))
    if parsed.keep_best and parsed.data.test is not None:  # or the test rows would pick the winner
        arguments.append("--data.test=null")
    return _Point(without_secrets(settings), arguments, parsed, key)


def _run(output: jobs.Output, points: list[_Point]) -> str | None:
    """Return the sweep's verdict. What a run has finished is read from its own folder, so a sweep can stop anywhere."""
    folder = output.path
    runs = _plan(output, points)
    sweep = leaders.publish(output, runs)
    for number, (point, run) in enumerate(zip(points, runs, strict=True), 1):
        if run["verdict"] == leaders.NOT_RUN:
            print(f"\n{run['name']} ({number} of {len(runs)}): {leaders.describe(run['settings'])}", flush=True)
            root = folder / run["name"]
            own = jobs.as_flags({"trainer.default_root_dir": root, "ckpt_path": "last"})
            error = output.launch(["fit", *point.arguments, *own])
            run |= leaders.outcome(jobs.newest_run(root), leaders.FAILED, error or "It wrote no report.")
            sweep = leaders.publish(output, runs)
    for point, run in zip(points, runs, strict=True):
        if run["folder"] == sweep["best"] and point.parsed.data.test is not None:
            sweep = leaders.publish(output, runs, _test(output, run["name"], point.parsed.data.test))
    leaders.announce(output, sweep)
    reports = [jobs.newest_run(folder / run["name"]) / name for run in runs for name in ("", "test")]
    if any((path / "report.json").is_file() and not jobs.report_in(path) for path in reports):
        raise UserError("A report is not finished, as when its judge is down. The same command finishes it.")
    verdict = (sweep["test"] or sweep["runs"][0])["verdict"]  # without a winner, the first run's
    return None if verdict in (leaders.FAILED, leaders.NOT_RUN) else verdict


def _plan(output: jobs.Output, points: list[_Point]) -> list[leaders.Run]:
    """Return each point's run. A point keeps its folder when the grid grows, and one that failed is tried again."""
    folder, record = output.path, output.record
    earlier = json.loads(record.read_bytes())["runs"] if record.is_file() else []
    taken = {run["name"] for run in earlier} | set(os.listdir(folder))
    free = (name for number in itertools.count(1) if (name := f"run_{number}") not in taken)
    runs = []
    for point in points:
        old = next((run for run in earlier if run["settings"] == point.settings), None)
        if old and old["key"] != point.key and old["verdict"] not in (leaders.FAILED, leaders.NOT_RUN):
            raise UserError(
                f"The sweep in {folder} began with other settings, data or weights, or with another release. "
                "Its results stay as they are. Give another --output."
            )
        name = old["name"] if old and old["key"] == point.key else next(free)
        state = (leaders.FAILED, point.refusal) if point.refusal else (leaders.NOT_RUN, "It has not finished.")
        result = leaders.outcome(jobs.newest_run(folder / name), *state)
        runs.append({"name": name, "settings": point.settings, "key": point.key, **result})
    return runs


def _test(sweep: jobs.Output, run: str, source: Any) -> leaders.Run | None:
    """Return the winner's verdict on the test data, unless that is what picked it."""
    winner = jobs.newest_run(sweep.path / run)
    picked, output, error = jobs.report_in(winner), winner / "test", None
    if not any(name.partition("/")[0] == "val" for name in picked["data"]):
        return None
    if not jobs.report_in(output):
        print("\nJudging the winner on data.test", flush=True)
        settings = {"model.reference": picked["models"]["before"], "model.policy": winner / "model"}
        settings |= {"data.test": source, "output": output}
        error = sweep.launch(["compare", f"--config={winner / 'config.yaml'}", *jobs.as_flags(settings)])
    return leaders.outcome(output, leaders.FAILED, error or "It wrote no report.")
