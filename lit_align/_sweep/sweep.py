"""The `sweep` command: `fit` for each point of a grid, each in a process of its own, and a ranking of the runs."""

import argparse
import itertools
import json
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import get_loader

from lit_align._core import disk, storage
from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._core.remote import shown
from lit_align._core.secrets import without_secrets
from lit_align._sweep import jobs, leaders, page

MOST_POINTS = 1000


def sweep(
    options: argparse.Namespace, overrides: list[str], fit_options: Callable[[list[str]], Any]
) -> tuple[str | None, str]:
    """Run the sweep, and return its verdict and `report.require`. `fit_options` parses the arguments of `fit`."""
    if not (options.grid and options.output):
        raise UserError("sweep needs --grid, as in '{model.learning_rate: [1e-6, 5e-6]}', and --output DIR.")
    points = _points(options.grid)
    folder = jobs.open_output("sweep", options.output, [*points[0], *overrides])
    # The cache comes first, so that a config can still turn it off.
    shared = ["--model.cache_reference=true", *(f"--config={path}" for path in options.config), *overrides]
    work = _Sweep(folder, [_Point(settings, shared, fit_options) for settings in points])
    with disk.job_lock(
        folder / ".lock", f"Another sweep is running in {folder}. Wait for it, or give another --output."
    ):
        return work.run(), next(point.require for point in work.points if not point.refusal)


def _points(given: str) -> list[dict[str, Any]]:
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


class _Point:
    """One combination of the grid's values, and the arguments that give `fit` those."""

    def __init__(self, settings: dict[str, Any], shared: list[str], fit_options: Callable[[list[str]], Any]) -> None:
        self.settings = without_secrets(settings)  # as the sweep writes and prints them
        self.refusal: str | None = None
        self.key: str | None = None
        self.test: Any = None
        self.require = "none"
        keys = sorted(settings, key=lambda key: key.count("."))  # a loss before its arguments
        self.arguments = [*shared, *(jobs.argument(key, settings[key]) for key in keys)]
        try:
            parsed = fit_options(self.arguments)
            inputs = jobs.inputs(parsed)
        except (UserError, argparse.ArgumentError) as error:
            self.refusal = str(error)
            return
        parsed.pop("config")
        self.require = parsed.pop("report.require")
        self.key = hash_of([without_secrets(parsed.as_dict()), inputs])
        self.test = parsed.data.test
        if parsed.keep_best and self.test is not None:  # or the test rows would pick the winner
            self.arguments.append("--data.test=null")
        self.arguments += jobs.without_csv_logger(parsed)


class _Sweep:
    """The runs of a grid. What a run has finished is read from its own folder, so a sweep can stop anywhere."""

    def __init__(self, folder: Path, points: list[_Point]) -> None:
        if all(point.refusal for point in points):
            raise UserError(str(points[0].refusal))
        self.folder, self.points = folder, points

    def run(self) -> str | None:
        runs = self._plan()
        sweep = page.publish(self.folder, runs)
        for number, (point, run) in enumerate(zip(self.points, runs, strict=True), 1):
            if run["verdict"] == leaders.NOT_RUN:
                print(f"\n{run['name']} ({number} of {len(runs)}): {leaders.describe(run['settings'])}", flush=True)
                root = self.folder / run["name"]
                in_root = f"--trainer.default_root_dir={storage.name_of(root)}"
                error = jobs.launch(["fit", *point.arguments, in_root, "--ckpt_path=last"])
                run |= _result(
                    jobs.with_reports(root), leaders.without_report(leaders.FAILED, error or "It wrote no report.")
                )
                sweep = page.publish(self.folder, runs)
        tests = {run["folder"]: point.test for point, run in zip(self.points, runs, strict=True)}
        if (test := tests.get(sweep["best"])) is not None:
            sweep = page.publish(self.folder, runs, _test(storage.located(sweep["best"]), test))
        page.announce(self.folder, sweep)
        return leaders.offered_verdict(sweep)

    def _plan(self) -> list[dict[str, Any]]:
        """A point keeps its folder when the grid grows. One that failed is tried again."""
        record = self.folder / "sweep.json"
        earlier = json.loads(record.read_bytes())["runs"] if record.is_file() else []
        is_format_1 = bool(earlier) and json.loads(record.read_bytes())["format"] == 1
        taken = {run["name"] for run in earlier} | set(os.listdir(self.folder))
        free = (name for number in itertools.count(1) if (name := f"run_{number}") not in taken)
        runs = []
        for point in self.points:
            old = next((run for run in earlier if run["settings"] == point.settings), None)
            if old and is_format_1 and old["verdict"] not in (leaders.FAILED, leaders.NOT_RUN):
                raise UserError(
                    f"An earlier release began the sweep in {self.folder}, so its runs do not compare with new ones. "
                    "Its results stay as they are. Give another --output."
                )
            if old and old["key"] != point.key and old["verdict"] not in (leaders.FAILED, leaders.NOT_RUN):
                raise UserError(
                    f"The sweep in {self.folder} began with other settings, data or weights. Give another --output."
                )
            name = old["name"] if old and old["key"] == point.key else next(free)
            state = (leaders.FAILED, point.refusal) if point.refusal else (leaders.NOT_RUN, "It has not finished.")
            result = _result(self.folder / name, leaders.without_report(*state))
            runs.append({"name": name, "settings": point.settings, "key": point.key, **result})
        return runs


def _result(root: Path, otherwise: dict[str, Any]) -> dict[str, Any]:
    folder = jobs.newest_run(root)
    report = folder / "report.json"
    return {"folder": shown(folder)} | (
        leaders.outcome(json.loads(report.read_bytes())) if report.is_file() else otherwise
    )


def _test(winner: Path, source: Any) -> dict[str, Any] | None:
    """The winner's verdict on the test data, unless that is what picked it."""
    picked, output = json.loads((winner / "report.json").read_bytes()), winner / "test"
    if not any(name.partition("/")[0] == "val" for name in picked["data"]):
        return None
    if not (output / "report.json").is_file():
        print("\nJudging the winner on data.test", flush=True)
        storage.remove(output)
        models = [
            f"--model.reference={picked['models']['before']}",
            f"--model.policy={storage.name_of(winner / 'model')}",
            jobs.argument("data.test", source),
        ]
        config = f"--config={winner / 'config.yaml'}"
        if error := jobs.launch(["compare", config, *models, f"--output={storage.name_of(output)}"]):
            return {"folder": None, **leaders.without_report(leaders.FAILED, error)}
        storage.fetched(output)
    return {"folder": shown(output), **leaders.outcome(json.loads((output / "report.json").read_bytes()))}
