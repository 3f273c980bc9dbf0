"""Runs Lightning's own commands, with the callbacks and the run folder that the command line adds."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L

from lit_align._checkpoint.reading import read_metadata
from lit_align._cli import ckpt_path
from lit_align._cli import trainer as trainer_config
from lit_align._cli.gate import exit_by_report
from lit_align._cli.job import Job
from lit_align._cli.outputs import SaveConfig
from lit_align._core.errors import UserError
from lit_align._core.ranks import is_first_rank
from lit_align._lightning.memory import FreeAtTheEnd
from lit_align._lightning.order import slot_of
from lit_align._lightning.patches.saving import LatestCheckpoint
from lit_align._lightning.patches.validation import ValidationSchedule
from lit_align._lightning.run_folder import RunLock, abandoned_folder, continue_in, drop_copy, finished_report, ran_here
from lit_align._lightning.run_logger import ResumedLog, RunLogger
from lit_align._models.load import is_name
from lit_align.callbacks import Export, KeepBest, Report, Summary
from lit_align.callbacks.keep_best import nearest_metric, require_rankable
from lit_align.datamodule import PreferenceDataModule

SECONDS_TO_END_A_LINE = 2


def fit(job: Job) -> None:
    """Train, from the start or from `--ckpt_path`."""
    options, root, config = job.options, job.logs_root, job.trainer_arguments()
    checkpoint = ckpt_path.resolve(options.ckpt_path, root, options.weights_only, required=False, resuming=True)
    log, folder = None, None
    if checkpoint:
        job.module.expect_checkpoint(checkpoint, options.weights_only, take_weights=False)
        log = _resumed_log(checkpoint, options.weights_only)
    if options.ckpt_path == "last":
        folder = checkpoint.parent.parent if checkpoint else abandoned_folder(root)
    _prepare_data(job)
    trainer_config.complete(config)
    lock = RunLock(root.parent)
    _add_callbacks(config, [SaveConfig(job.config_text()), lock, *_callbacks_of_fit(job, config)])
    trainer_config.add_logger(config, RunLogger(root, folder.name if folder else None, log))
    trainer = trainer_config.build(config)
    if folder:
        continue_in(trainer, folder)
    try:
        with _interruptible():
            trainer.fit(job.module, datamodule=job.data, ckpt_path=checkpoint, weights_only=options.weights_only)
    finally:
        lock.release()
    drop_copy(trainer)
    report = next((callback for callback in config["callbacks"] if isinstance(callback, Report)), None)
    if report and trainer.is_global_zero:
        result = report.result
        if not ran_here(trainer) and trainer.logger:  # a spawned process has written it
            result = finished_report(Path(str(trainer.logger.log_dir)), step=None)
        exit_by_report(result, report.require)


def evaluate(job: Job, callbacks: list[L.Callback], **arguments: Any) -> None:
    """Run `validate`, `test` or `predict`. A checkpoint is read as plain weights, so any strategy can take any."""
    options, root, config = job.options, job.logs_root, job.trainer_arguments()
    if checkpoint := ckpt_path.resolve(options.ckpt_path, root, options.weights_only, required=True):
        job.module.expect_checkpoint(checkpoint, options.weights_only, take_weights=True)
    _prepare_data(job)
    trainer_config.complete(config)
    _add_callbacks(config, [SaveConfig(job.config_text()), *_freeing(job, config), *callbacks])
    trainer_config.add_logger(config, RunLogger(root, None, None))
    with _interruptible():
        getattr(trainer_config.build(config), job.command)(job.module, datamodule=job.data, **arguments)


def _prepare_data(job: Job) -> None:
    """Read the data before other ranks start, so that a mistake in it is told once.

    A later rank may meet a line that is being written, and then takes the first rank's rows. A mistake that stays has
    ended the first rank too, so nobody may wait for it.
    """
    mistake = _mistake_in_data(job)
    if mistake is None:
        return
    if not is_first_rank():
        time.sleep(SECONDS_TO_END_A_LINE)
        job.data.forget_rows()
        if str(_mistake_in_data(job)) != str(mistake):
            return
    raise mistake


def _mistake_in_data(job: Job) -> UserError | None:
    try:
        job.data.prepare_splits(job.command, job.module.batch_spec)
        if job.command == "fit" and job.options.keep_best and not job.options.trainer.fast_dev_run:
            require_rankable(job.options.keep_best, job.data.splits, job.module.batch_spec)
    except UserError as error:
        return error
    return None


@contextmanager
def _interruptible() -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):  # which Lightning turns into exit code 1
            print("\nInterrupted.", file=sys.stderr)
            raise SystemExit(130) from None
        raise


def _resumed_log(checkpoint: Path, weights_only: bool | None) -> ResumedLog:
    stored = read_metadata(checkpoint, weights_only)
    step = stored["global_step"]
    loop = stored.get(PreferenceDataModule.__name__, {}).get("loop")
    return ResumedLog(checkpoint, step, loop["validated_at"] if loop else step - 1)


def _callbacks_of_fit(job: Job, config: dict[str, Any]) -> list[L.Callback]:
    options = job.options
    _check(options, config)
    _check_monitors(config["callbacks"])
    if config["fast_dev_run"]:
        return [Summary()]
    if options.val_every:  # by these two, EarlyStopping and ModelCheckpoint know to look at every validation
        config |= {"val_check_interval": options.val_every, "check_val_every_n_epoch": None}
    callbacks = [Summary(), ValidationSchedule(options.val_every), *_freeing(job, config), Export(), job.report]
    if options.keep_best:
        callbacks.append(KeepBest(options.keep_best))
    if config["enable_checkpointing"] is not False:
        callbacks.append(LatestCheckpoint(options.save_every, options.keep_last))
    return callbacks


def _freeing(job: Job, config: dict[str, Any]) -> list[L.Callback]:
    """Free nothing where the weights are read after the run: by a spawning parent, or by the report, of an object."""
    settings = job.module.run_state().settings
    return [FreeAtTheEnd()] if is_name(settings.reference_source) and not _spawns(config) else []


def _spawns(config: dict[str, Any]) -> bool:
    return any(method in str(config["strategy"]) for method in ("spawn", "fork", "notebook"))


def _add_callbacks(config: dict[str, Any], ours: list[L.Callback]) -> None:
    """Add those of our callbacks that the user has not listed already."""
    given = {type(callback) for callback in config["callbacks"]}
    added = [callback for callback in ours if type(callback) not in given]
    config["callbacks"] = sorted([*added, *config["callbacks"]], key=slot_of)


def _check(options: Any, config: dict[str, Any]) -> None:
    for name in ("val_every", "save_every", "keep_last"):
        if options[name] is not None and options[name] < 1:
            raise UserError(f"{name} must be at least 1, not {options[name]}.")
    for name in ("save_every", "keep_best"):
        if options[name] and config["enable_checkpointing"] is False:
            raise UserError(f"{name} saves checkpoints, so it needs trainer.enable_checkpointing: true.")
    if options.keep_best and config["limit_val_batches"] == 0:
        raise UserError("keep_best needs validation, which trainer.limit_val_batches: 0 turns off.")


def _check_monitors(callbacks: list[L.Callback]) -> None:
    """Refuse a name such as val_loss now, and not after an epoch. A user's own callback may log any name."""
    if any(not type(callback).__module__.startswith(("lightning.", "lit_align.")) for callback in callbacks):
        return
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None) if getattr(callback, "strict", True) else None
        if monitor and "/" not in monitor and not monitor.startswith(("step", "epoch", "lr-")):
            hint = nearest_metric(monitor, ["val/loss", "val/rewards/auroc", "val/rewards/margins", "train/loss"])
            raise UserError(
                f"{type(callback).__name__} monitors {monitor}, which is never logged.{hint}\n"
                'See "Logged values" in docs/training.md.'
            )
