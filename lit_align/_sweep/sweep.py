"""The `sweep` command: `fit` for each point of a grid, each in a process of its own, and a ranking of the runs."""

import argparse
import functools
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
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
from lit_align._data.settings import DataSettings
from lit_align._data.snapshot import take_snapshots
from lit_align._data.tokens.encoder import tokenizer_digest
from lit_align._generation.judge import judge_identity
from lit_align._lightning.run_folder import LOGS
from lit_align._models.fingerprint import fingerprint
from lit_align._models.settings import ModelSettings
from lit_align._sweep import leaders, page

_STOPS = (signal.SIGINT, signal.SIGTERM)
MOST_POINTS = 1000
_OURS = ("trainer.default_root_dir", "ckpt_path")


def sweep(
    options: argparse.Namespace, overrides: list[str], fit_options: Callable[[list[str]], Any]
) -> tuple[str | None, str]:
    """Run the sweep, and return its verdict and `report.require`. `fit_options` parses the arguments of `fit`."""
    if not (options.grid and options.output):
        raise UserError("sweep needs --grid, as in '{model.learning_rate: [1e-6, 5e-6]}', and --output DIR.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 or int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        raise UserError("Start sweep as one process, with no launcher. Each run starts its ranks: --trainer.devices.")
    points, folder = _points(options.grid), _with_reports(storage.located(options.output).absolute())
    if taken := [key for key in _OURS if key in points[0] or any(x.startswith(f"--{key}") for x in overrides)]:
        raise UserError(f"sweep sets {taken[0]} for each run. Leave it out.")
    if not (folder / "sweep.json").is_file() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} already exists, and holds no sweep. Remove it, or give another --output.")
    storage.require_writable(folder, "the sweep", "Give another --output.")
    # The cache comes first, so that a config can still turn it off.
    shared = ["--model.cache_reference=true", *(f"--config={path}" for path in options.config), *overrides]
    _data_identity.cache_clear()
    _model_identity.cache_clear()
    work = _Sweep(folder, [_Point(settings, shared, fit_options) for settings in points])
    with disk.job_lock(
        folder / ".lock", f"Another sweep is running in {folder}. Wait for it, or give another --output."
    ):
        return work.run(), next(point.require for point in work.points if not point.refusal)


def _with_reports(folder: Path) -> Path:
    """Return a folder of runs, ready to be read. From a bucket, no weights are fetched."""
    return storage.fetched(folder, lambda file: not {"checkpoints", "model"} & {*file.relative_to(folder).parts})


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
        self.arguments = [*shared, *(_argument(key, settings[key]) for key in keys)]
        try:
            parsed = fit_options(self.arguments)
            inputs = _inputs(parsed)
        except (UserError, argparse.ArgumentError) as error:
            self.refusal = str(error)
            return
        parsed.pop("config")
        self.require = parsed.pop("report.require")
        self.key = hash_of([without_secrets(parsed.as_dict()), inputs])
        self.test = parsed.data.test
        if parsed.keep_best and self.test is not None:  # or the test rows would pick the winner
            self.arguments.append("--data.test=null")
        # A CSVLogger's own folder would put all runs in one place, where one would resume from another.
        loggers = parsed.trainer.logger if isinstance(parsed.trainer.logger, list) else [parsed.trainer.logger]
        others = [logger for logger in loggers if not getattr(logger, "class_path", "").endswith("CSVLogger")]
        if len(others) < len(loggers):
            self.arguments.append(_argument("trainer.logger", [logger.as_dict() for logger in others] or True))


def _inputs(parsed: Any) -> list[Any]:
    """Return the identity of each input of a run, so that a new one under an old name is noticed."""
    data, model, report = parsed.data, parsed.model, parsed.report
    sources = {name: data[name] for name in ("train", "val", "test", "transform", "encoding", "skip_bad_rows")}
    models = {name: model[name] for name in ("policy", "reference", "tokenizer", "chat_template")}
    return [
        _data_identity(json.dumps(sources, default=str)),
        _model_identity(json.dumps(models | {"given_kwargs": model.model_kwargs or {}}, default=str)),
        report.judge and judge_identity(str(report.judge), report.judge_label),
    ]


@functools.cache
def _data_identity(settings: str) -> list[str]:
    return [snapshot.identity for snapshot in take_snapshots(DataSettings(**json.loads(settings))).values()]


@functools.cache
def _model_identity(given: str) -> list[str]:
    settings = ModelSettings(**json.loads(given))
    parts = [fingerprint(settings.policy, settings.model_kwargs), tokenizer_digest(settings.loaded_tokenizer)]
    if settings.reference is not None:
        parts.append(fingerprint(settings.reference, settings.reference_kwargs))
    return parts


def _argument(key: str, value: Any) -> str:
    return f"--{key}={value if isinstance(value, str) else json.dumps(value)}"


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
                error = _launch(["fit", *point.arguments, in_root, "--ckpt_path=last"])
                run |= _result(
                    _with_reports(root), leaders.without_report(leaders.FAILED, error or "It wrote no report.")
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
    folder = max((root / LOGS).glob("version_*"), key=lambda path: (len(path.name), path.name), default=root)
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
            _argument("data.test", source),
        ]
        config = f"--config={winner / 'config.yaml'}"
        if error := _launch(["compare", config, *models, f"--output={storage.name_of(output)}"]):
            return {"folder": None, **leaders.without_report(leaders.FAILED, error)}
        storage.fetched(output)
    return {"folder": shown(output), **leaders.outcome(json.loads((output / "report.json").read_bytes()))}


def _launch(arguments: list[str]) -> str | None:
    """Run a command to its end, and return why it failed, if it did. A stop ends the sweep once the run has saved."""
    child = subprocess.Popen([sys.executable, "-m", "lit_align", *arguments], stderr=subprocess.PIPE)
    stops, tail = [], b""

    def stop(number: int, _: Any) -> None:
        stops.append(number)
        child.terminate()  # not SIGINT: the terminal has sent that too, and a second one does not wait

    handlers = {number: signal.signal(number, stop) for number in _STOPS}
    with child:
        assert child.stderr is not None
        while text := os.read(child.stderr.fileno(), 1 << 16):
            os.write(2, text)
            tail = (tail + text)[-4096:]
    for number, handler in handlers.items():
        signal.signal(number, handler)
    if stopped := stops or [number for number in _STOPS if child.returncode in (-number, 128 + number)]:
        print("\nThe sweep is stopped. The same command continues it.", file=sys.stderr)
        raise SystemExit(128 + stopped[0])
    if child.returncode == 3:  # its verdict is in its report
        return None
    if child.returncode <= 0:
        return f"It was killed by signal {-child.returncode}, as when memory runs out." if child.returncode else None
    said = tail.decode(errors="replace").strip()
    if ours := re.search("^error: (.*)", said, re.MULTILINE | re.DOTALL):
        return " ".join(ours[1].splitlines()[:3])
    return said.rpartition("\n")[2] or f"It exited with code {child.returncode}."
