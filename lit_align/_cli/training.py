"""Runs Lightning's own commands, with the callbacks and the run folder that the command line adds."""

import json
import time
from operator import itemgetter
from pathlib import Path
from typing import Any

import lightning as L
from jsonargparse import Namespace

from lit_align._checkpoint.reading import read_metadata
from lit_align._cli import ckpt_path
from lit_align._cli import trainer as trainer_config
from lit_align._cli.gate import exit_unless_met
from lit_align._cli.job import Job
from lit_align._core import disk
from lit_align._core.errors import UserError, did_you_mean, visible
from lit_align._core.ranks import gather_ranks, is_first_rank
from lit_align._lightning.memory import FreeAtTheEnd
from lit_align._lightning.order import Slot, slot_of
from lit_align._lightning.patches.saving import LatestCheckpoint
from lit_align._lightning.patches.validation import ValidationSchedule
from lit_align._lightning.run_folder import RunLock, abandoned_folder, drop_copy, finished_report, ran_here, run_folder
from lit_align._lightning.run_logger import ResumedLog, RunLogger
from lit_align._models.load import is_name
from lit_align.callbacks import Export, KeepBest, Report, Summary
from lit_align.callbacks.keep_best import require_rankable
from lit_align.datamodule import PreferenceDataModule

SECONDS_TO_END_A_LINE = 2


class SaveConfig(L.Callback):
    """The writer of config.yaml. It waits for the first batch, so a start that is refused leaves no trace in a run."""

    slot = Slot.RUN_FOLDER

    def __init__(self, text: str) -> None:
        self.text: str | None = text

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.folder = run_folder(trainer)

    def _write(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self.text is None or not trainer.is_global_zero or trainer.sanity_checking:
            return
        if trainer.training or not (self.folder / "config.yaml").exists():
            if trainer.state.fn == "fit":
                (self.folder / "checkpoints").mkdir(parents=True, exist_ok=True)
            disk.write_text(self.folder / "config.yaml", self.text)
            self.text = None

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _write


class WritePredictions(L.Callback):
    """The writer of `predict`'s file: all ranks' records in source order, each with its row's texts."""

    def __init__(self, output: Path | None) -> None:
        self.output = output
        self._records: list[dict[str, Any]] = []

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._records += outputs

    def on_predict_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        path = self.output or run_folder(trainer) / "predictions.jsonl"
        records = sorted(sum(gather_ranks(self._records, trainer.world_size), []), key=itemgetter("index"))
        if not trainer.is_global_zero:
            return
        with disk.replacing(path) as staged, staged.open("w", encoding="utf-8") as file:
            for record in records:
                print(json.dumps(record, ensure_ascii=False), file=file)
        print(f"\nWrote {len(records):,} rows to {visible(path)}")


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
    lock = RunLock(root.parent, folder)
    callbacks = [lock, *_callbacks_of_fit(job, config)]
    trainer = _trainer(job, config, callbacks, RunLogger(root, folder.name if folder else None, log))
    try:
        trainer.fit(job.module, datamodule=job.data, ckpt_path=checkpoint, weights_only=options.weights_only)
    finally:
        lock.release()
    drop_copy(trainer)
    report = next((callback for callback in config["callbacks"] if isinstance(callback, Report)), None)
    if report and trainer.is_global_zero:
        result = report.result
        if not ran_here(trainer) and trainer.logger:  # a spawned process has written it
            result = finished_report(Path(str(trainer.logger.log_dir)), step=None)
        exit_unless_met(result or {}, report.require)


def evaluate(job: Job, callbacks: list[L.Callback], **arguments: Any) -> None:
    """Run `validate`, `test` or `predict`. A checkpoint is read as plain weights, so any strategy can take any."""
    options, root, config = job.options, job.logs_root, job.trainer_arguments()
    if checkpoint := ckpt_path.resolve(options.ckpt_path, root, options.weights_only, required=True):
        job.module.expect_checkpoint(checkpoint, options.weights_only, take_weights=True)
    _prepare_data(job)
    trainer_config.complete(config)
    trainer = _trainer(job, config, [*_freeing(job, config), *callbacks], RunLogger(root, None, None))
    getattr(trainer, job.command)(job.module, datamodule=job.data, **arguments)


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
    spawns = any(method in str(config["strategy"]) for method in ("spawn", "fork", "notebook"))
    return [FreeAtTheEnd()] if is_name(settings.reference_source) and not spawns else []


def _trainer(job: Job, config: dict[str, Any], ours: list[L.Callback], logger: RunLogger) -> L.Trainer:
    """Return the Trainer, with our logger, and with those of our callbacks that the user has not listed already."""
    given = {type(callback) for callback in config["callbacks"]}
    added = [callback for callback in [*ours, SaveConfig(job.config_text())] if type(callback) not in given]
    config["callbacks"] = sorted([*added, *config["callbacks"]], key=slot_of)
    trainer_config.add_logger(config, logger)
    try:
        return L.Trainer(**config)
    except (ValueError, TypeError) as error:
        raise UserError(str(error)) from error


def _check(options: Namespace, config: dict[str, Any]) -> None:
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
            hint = did_you_mean(monitor, ["val/loss", "val/rewards/auroc", "val/rewards/margins", "train/loss"])
            raise UserError(
                f"{type(callback).__name__} monitors {monitor}, which is never logged.{hint}\n"
                'See "Logged values" in docs/training.md.'
            )
