"""What `sweep` and `rounds` share: they run other commands, each in a process of its own, and go on after a stop."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

from lit_align._core import disk, remote, stats
from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of
from lit_align._core.output import Publisher
from lit_align._core.secrets import without_secrets
from lit_align._data.settings import DataSettings
from lit_align._data.snapshot import take_snapshots
from lit_align._data.tokens.encoder import tokenizer_digest
from lit_align._export.output_folder import CARD, MANIFEST
from lit_align._generation.judge import JudgeSettings
from lit_align._lightning.run_folder import LOGS
from lit_align._models.fingerprint import fingerprint
from lit_align._models.settings import ModelSettings
from lit_align._report.page import fill

_STOPS = (signal.SIGINT, signal.SIGTERM)
_OURS = ("trainer.default_root_dir", "ckpt_path")


class Output:
    """The folder of `sweep` or `rounds`, which the commands that they launch write to as well."""

    def __init__(self, path: Path, command: str) -> None:
        self.path, self.record, self._page = path, path / f"{command}.json", path / f"{command}.html"
        self._fetch()

    def _fetch(self) -> None:
        """Make the folder ready to be read. From a bucket, no weights are fetched."""

        def is_small(file: Path) -> bool:
            return file.name in (CARD, MANIFEST) or not {"checkpoints", "model"} & {*file.relative_to(self.path).parts}

        remote.fetched(self.path, is_small)
        self.publisher = Publisher(self.path)

    def launch(self, arguments: list[str]) -> str | None:
        """Run a command that works in the folder, and return why it failed, if it did."""
        self.publisher.publish()
        error = launch(arguments)
        self._fetch()
        return error

    def write(self, result: dict[str, Any], **parts: object) -> None:
        """Write the result as JSON, and as one self-contained page. Its template also gets `parts`."""
        disk.write_text(self.record, json.dumps(stats.without_resamples(result), indent=2) + "\n")
        disk.write_text(self._page, fill(self._page.name, result, **parts))

    def announce(self, table: list[list[str]], lines: list[str]) -> None:
        """Print a table in aligned columns, some lines, and where the page is."""
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in table), "", sep="\n")
        print(*lines, f"Page: {visible(self._page)}", sep="\n", flush=True)


@contextmanager
def open_output(command: str, name: str, keys: list[str]) -> Iterator[Output]:
    """Yield the command's folder, locked, or refuse a job that it cannot run. `keys` are the user's settings."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 or int(os.environ.get("SLURM_NTASKS", 1)) > 1:
        raise UserError(
            f"Start {command} as one process, with no launcher. Each run starts its ranks: --trainer.devices."
        )
    if taken := [ours for ours in _OURS if any(key.removeprefix("--").startswith(ours) for key in keys)]:
        raise UserError(f"{command} sets {taken[0]} for each run. Leave it out.")
    output = Output(folder := remote.located(name).absolute(), command)
    if not output.record.is_file() and (folder.is_file() or any(folder.glob("[!.]*"))):
        raise UserError(f"{folder} already exists, and holds no {command}. Remove it, or give another --output.")
    remote.require_writable(folder, f"the {command}")
    with disk.job_lock(folder / ".lock", f"Another job is running in {folder}. Wait for it, or give another --output."):
        try:
            yield output
        finally:
            output.publisher.publish()


def newest_run(root: Path) -> Path:
    """Return the run folder that `fit` made last under a root, or else the root."""
    return max((root / LOGS).glob("version_*"), key=lambda path: (len(path.name), path.name), default=root)


def key_of(parsed: Namespace, known: dict[str, list[str]]) -> str:
    """Return a hash of a run's settings and inputs, so that a new input under an old name is noticed.

    `known` keeps the inputs' identities for the next run of the same job.
    """
    sources = ("train", "val", "test", "feedback", "feedback_key", "feedback_name")
    data = {name: parsed.data[name] for name in (*sources, "label_threshold", "transform", "encoding", "skip_bad_rows")}
    model = {name: parsed.model[name] for name in ("policy", "reference", "tokenizer", "chat_template")}
    model["given_kwargs"] = parsed.model.model_kwargs or {}
    names = json.dumps([data, model], default=str)
    if names not in known:
        known[names] = _identities(DataSettings(**data), ModelSettings(**model))
    settings, judge = parsed.clone(), JudgeSettings.of(parsed.report)
    settings.pop("config")
    settings.pop("report.require")
    return hash_of([without_secrets(settings.as_dict()), known[names], judge and judge.identity()])


def _identities(data: DataSettings, model: ModelSettings) -> list[str]:
    parts = [snapshot.identity for snapshot in take_snapshots(data).values()]
    parts += [fingerprint(model.policy, model.model_kwargs), tokenizer_digest(model.loaded_tokenizer)]
    if model.reference is not None:
        parts.append(fingerprint(model.reference, model.reference_kwargs))
    return parts


def report_in(folder: Path) -> Any:
    """Return the content of a folder's report.json, or None if the job that writes it has not finished."""
    file = folder / "report.json"
    report = json.loads(file.read_bytes()) if file.is_file() else None
    return None if report and report.get("status") == "retry" else report


def as_flags(settings: dict[str, Any]) -> list[str]:
    """Return settings as a command's arguments."""
    flags = []
    for key, value in settings.items():
        if isinstance(value, Path):
            value = remote.name_of(value)
        flags.append(f"--{key}={value if isinstance(value, str) else json.dumps(value, default=remote.name_of)}")
    return flags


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
