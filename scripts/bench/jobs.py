"""Trains on a simulated product's log, in this process."""

import contextlib
import gc
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import datasets
import lightning as L

from lit_align import AlignmentModule, PreferenceDataModule, compare
from lit_align._cli import commands
from lit_align._cli.terminal import quiet_libraries
from lit_align.callbacks import Report
from lit_align.losses import DPO, KTO
from scripts.bench.logs import Row

MODELS = Path(os.environ.get("BENCH_MODELS", "runs/bench"))  # the products' starting models are kept here


@contextlib.contextmanager
def scratch(*, short_rows: bool = True) -> Iterator[Path]:
    """Yield a folder for many small runs, which also keeps their tokens out of the real cache."""
    quiet_libraries()
    warnings.simplefilter("ignore")
    gc.freeze()  # a run collects garbage several times
    # Both paths give the same scores, and on rows of 40 tokens the padded one takes less time.
    padded = patch("lit_align._scoring.layers.unpackable", return_value="the bench's rows are short")
    with TemporaryDirectory() as folder, padded if short_rows else contextlib.nullcontext():
        datasets.config.HF_DATASETS_CACHE = Path(folder) / "cache"
        yield Path(folder)


@contextlib.contextmanager
def silence() -> Iterator[None]:
    """Drop all that is printed."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def fit(
    start: Path,
    rows: list[Row],
    seed: int,
    *,
    model: dict[str, Any] | None = None,
    data: dict[str, Any] | None = None,
    trainer: dict[str, Any] | None = None,
    callbacks: Sequence[L.Callback] = (),
) -> AlignmentModule:
    """Return the module after one epoch, with pairs under DPO. `model`, `data` and `trainer` override the defaults."""
    L.seed_everything(seed, verbose=False)
    model = {"loss": DPO() if "chosen" in rows[0] else KTO()} | (model or {})
    module = AlignmentModule(str(start), **model)
    options: dict[str, Any] = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    options |= {"max_epochs": 1, "gradient_clip_val": 1.0, "num_sanity_val_steps": 0} | (trainer or {})
    with silence():
        L.Trainer(accelerator="cpu", callbacks=list(callbacks), **options).fit(
            module, datamodule=PreferenceDataModule(rows, **data or {})
        )
    return module


def run_here(arguments: list[str]) -> None:
    """Run a command, and the jobs that it launches, in this process. That spares them the imports."""
    with silence(), patch("lit_align._sweep.jobs.launch", run_here):
        commands.run([*arguments, "--report.require=none"])


def judge(
    start: Path | str, model: Any, tokenizer: Any, data: PreferenceDataModule, folder: Path, **options: Any
) -> dict[str, Any]:
    """Return the verdict on a model against the one that it started from, with the forecast."""
    for part in (model, tokenizer):
        part.save_pretrained(folder / "candidate")
    with silence():
        report = compare(str(start), str(folder / "candidate"), data, report=Report(**options))
    change = report["forecast"]["change"] or {"value": None, "interval": None}
    found = {name: report[name] for name in ("verdict", "harms", "problems")}
    return found | {"forecast": change["value"], "interval": change["interval"], "replies": report["replies"]["count"]}
