"""What `sweep` and `rounds` share: they run other commands, each in a process of its own, and go on after a stop."""

import functools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from lit_align._core import storage
from lit_align._core.errors import UserError
from lit_align._data.settings import DataSettings
from lit_align._data.snapshot import take_snapshots
from lit_align._data.tokens.encoder import tokenizer_digest
from lit_align._generation.judge import JudgeSettings
from lit_align._lightning.run_folder import LOGS
from lit_align._models.fingerprint import fingerprint
from lit_align._models.settings import ModelSettings

_STOPS = (signal.SIGINT, signal.SIGTERM)
_OURS = ("trainer.default_root_dir", "ckpt_path")


def open_output(command: str, output: str, keys: list[str]) -> Path:
    """Return the command's folder, or refuse a job that it cannot run. `keys` are the settings that the user gave."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 or int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        raise UserError(
            f"Start {command} as one process, with no launcher. Each run starts its ranks: --trainer.devices."
        )
    if taken := [name for name in _OURS if any(key.removeprefix("--").startswith(name) for key in keys)]:
        raise UserError(f"{command} sets {taken[0]} for each run. Leave it out.")
    folder = with_reports(storage.located(output).absolute())
    if not (folder / f"{command}.json").is_file() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} already exists, and holds no {command}. Remove it, or give another --output.")
    storage.require_writable(folder, f"the {command}", "Give another --output.")
    _data_identity.cache_clear()
    _model_identity.cache_clear()
    return folder


def newest_run(root: Path) -> Path:
    """Return the run folder that `fit` made last under a root, or else the root."""
    return max((root / LOGS).glob("version_*"), key=lambda path: (len(path.name), path.name), default=root)


def without_csv_logger(parsed: Any) -> list[str]:
    """Return the flag that drops a user's CSVLogger, whose own folder would put all runs in one place."""
    loggers = parsed.trainer.logger if isinstance(parsed.trainer.logger, list) else [parsed.trainer.logger]
    others = [logger for logger in loggers if not getattr(logger, "class_path", "").endswith("CSVLogger")]
    if len(others) == len(loggers):
        return []
    return [argument("trainer.logger", [logger.as_dict() for logger in others] or True)]


def with_reports(folder: Path) -> Path:
    """Return a folder of runs, ready to be read. From a bucket, no weights are fetched."""
    return storage.fetched(folder, lambda file: not {"checkpoints", "model"} & {*file.relative_to(folder).parts})


def inputs(parsed: Any) -> list[Any]:
    """Return the identity of each input of a run, so that a new one under an old name is noticed."""
    data, model, report = parsed.data, parsed.model, parsed.report
    sources = {name: data[name] for name in ("train", "val", "test", "transform", "encoding", "skip_bad_rows")}
    models = {name: model[name] for name in ("policy", "reference", "tokenizer", "chat_template")}
    judge = JudgeSettings.of(report)
    return [
        _data_identity(json.dumps(sources, default=str)),
        _model_identity(json.dumps(models | {"given_kwargs": model.model_kwargs or {}}, default=str)),
        judge and judge.identity(),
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


def argument(key: str, value: Any) -> str:
    """Return a setting as a flag."""
    return f"--{key}={value if isinstance(value, str) else json.dumps(value)}"


def launch(arguments: list[str]) -> str | None:
    """Run a command to its end, and return why it failed, if it did. A stop ends this job once the run has saved."""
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
        print("\nThe job is stopped. The same command continues it.", file=sys.stderr)
        raise SystemExit(128 + stopped[0])
    if child.returncode == 3:  # its verdict is in its report
        return None
    if child.returncode <= 0:
        return f"It was killed by signal {-child.returncode}, as when memory runs out." if child.returncode else None
    said = tail.decode(errors="replace").strip()
    if ours := re.search("^error: (.*)", said, re.MULTILINE | re.DOTALL):
        return " ".join(ours[1].splitlines()[:3])
    return said.rpartition("\n")[2] or f"It exited with code {child.returncode}."
