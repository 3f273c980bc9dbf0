"""A resumed run equals an unbroken one wherever it was stopped, and a finished run's record stays true."""

import json
import os
import signal
from datetime import date
from unittest.mock import patch

import lightning as L
import pytest
import torch
from filelock import FileLock
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._cli import process
from lit_align._core.errors import UserError
from lit_align._reference.frozen_model import FrozenModel
from lit_align.callbacks import Export, Report
from lit_align.losses import DPO
from tests import tiny
from tests.ranks import Run, arguments, assert_same, callbacks, run, write_rows
from tests.single import trainer

LAST = {"ckpt_path": "last"}


class Watch(L.Callback):
    """Notes each training batch and validation, and may send SIGTERM in one of them."""

    def __init__(self, stop_at=None):
        self.events, self.stop_at = [], stop_at

    def note(self, event):
        self.events.append(event)
        if event == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.note(("train", trainer.current_epoch, batch_idx))

    def on_validation_start(self, trainer, module):
        self.note(("val", trainer.current_epoch, trainer.fit_loop.batch_idx))


def plateau(optimizer):
    """No value is ever good enough, so the rate falls at every second epoch's end."""
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.99)


WATCHERS = {
    "EarlyStopping at the epoch's end": {"max_epochs": 9},
    "EarlyStopping after each validation": {"max_epochs": 9, "val_check_interval": 2},
    "EarlyStopping inside a step": {"max_epochs": 9, "val_check_interval": 1},
    "ReduceLROnPlateau": {"max_epochs": 4},
    "ReduceLROnPlateau after an earlier validation": {"max_steps": 8, "val_check_interval": 3},
}


@pytest.mark.parametrize("case", WATCHERS)
def test_a_run_that_is_stopped_anywhere_resumes_to_the_unbroken_one(llama, tmp_path, case):
    """An epoch is two steps of two batches."""

    def train(root, *callbacks, path=None, stop_at=None):
        stopping, watch = EarlyStopping("val/loss", min_delta=1, patience=2), Watch(stop_at)
        schedule = plateau if "Plateau" in case else None
        module = AlignmentModule(llama, loss=DPO(), learning_rate=0.01, lr_scheduler=schedule)
        callbacks = [watch, *callbacks, *[stopping] * ("Early" in case)]
        options = WATCHERS[case] | {"enable_checkpointing": any(isinstance(c, ModelCheckpoint) for c in callbacks)}
        run = trainer(
            default_root_dir=root, callbacks=callbacks, accumulate_grad_batches=2, num_sanity_val_steps=0, **options
        )
        run.fit(module, PreferenceDataModule(tiny.pairs(4), val=tiny.pairs(1, 1), batch_size=1), ckpt_path=path)
        ending = run.global_step, run.optimizers[0].param_groups[0]["lr"], stopping.wait_count
        return module.state_dict(), ending, watch.events

    hooks = [{"every_n_train_steps": 1}, {"save_on_train_epoch_end": True}, {"save_on_train_epoch_end": False}]
    savers = [
        ModelCheckpoint(tmp_path / str(n), save_top_k=-1, every_n_epochs=(n > 0) * 1, **when)
        for n, when in enumerate(hooks)
    ]
    with patch.object(ModelCheckpoint, "state_key", property(lambda self: self.dirpath)):
        weights, ending, events = train(tmp_path, *savers)
    assert ending[1] < 0.01 if "Plateau" in case else ending[0] < 18 and ending[2] == 2
    for number, event in enumerate(events):
        if event[0] == "val" or event[2] % 2:  # a signal in a step's first batch stops at the same place as in its last
            with pytest.raises(SystemExit):
                train(tmp_path / f"stopped{number}", stop_at=event)
    checkpoints = list(tmp_path.rglob("*.ckpt"))
    assert len(checkpoints) > 2 * ending[0]
    for path in checkpoints:
        resumed_weights, resumed_ending, rest = train(tmp_path, path=path)
        assert resumed_ending == ending and set(rest) <= set(events), path
        torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0, msg=str(path))


@pytest.fixture
def options(llama, tmp_path):
    files = {"train": tiny.thumbs(8, 8), "val": tiny.thumbs(40, 40, seed=1)}
    data = {f"data.{name}": write_rows(tmp_path / f"{name}.jsonl", rows) for name, rows in files.items()}
    return {"model.policy": llama, "report.max_rows": None} | data | LAST


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


STOP_EARLY = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "min_delta": 1, "patience": 1}}


@pytest.mark.parametrize(
    "ending",
    [{"trainer.max_epochs": 1}, {"trainer.max_epochs": 9, "trainer.callbacks": [STOP_EARLY]}],
    ids=["at its limit", "early"],
)
def test_a_finished_run_is_left_as_it_is(tmp_path, options, ending):
    folder = run(tmp_path, options | ending).folder
    before = files(folder)
    assert json.loads(before[folder / "report.json"])["held_out"]["rows"] == 80
    again = run(tmp_path, options | ending | {"model.learning_rate": 0.007, "model.loss.beta": 0.3})
    assert "Nothing to train" in again.printed and "Verdict" in again.printed
    assert files(folder) == before


def test_a_lost_report_is_made_again_with_the_settings_that_trained(tmp_path, options):
    folder = run(tmp_path, options).folder
    (folder / "report.json").unlink()
    run(tmp_path, options | {"model.learning_rate": 0.007})
    assert json.loads((folder / "report.json").read_text())["settings"]["model"]["learning_rate"] == 0.05


@pytest.mark.parametrize("step", [1, 2, 4])
def test_the_log_of_a_run_stopped_in_validation_is_the_unbroken_one(tmp_path, options, step):
    options |= {"trainer.max_epochs": 2, "trainer.val_check_interval": 1, "data.val": options["data.train"]}
    mishap = callbacks("TerminateInValidation", step=step, ranks=[0])
    assert run(tmp_path / "stopped", options | mishap).code == 143
    assert_same(run(tmp_path / "stopped", options), run(tmp_path / "unbroken", options), tolerance=0)


def test_a_second_job_in_the_same_run_is_refused(tmp_path, options):
    folder = run(tmp_path, options | {"trainer.max_steps": 1}).folder
    before, second = files(folder), []

    def start_another(*_):
        if not second:
            second.append(None)
            second.append(run(tmp_path, options).error)
            assert files(folder) == before

    with patch("lit_align.callbacks.Summary.on_train_start", start_another):
        assert len(run(tmp_path, options).series("train/loss")) == 2
    assert "Another job is running in" in second[1]
    FileLock(folder / ".lock").acquire(blocking=False)  # the first has let go


def test_reference_scores_outlive_a_sigterm(tmp_path, options, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    scored, logps = [], FrozenModel.logps

    def counted(*arguments):
        scored.append(len(arguments[-1]))
        if len(scored) == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return logps(*arguments)

    monkeypatch.setattr(FrozenModel, "logps", counted)
    options = options | {"model.anchor": 0.05}  # at the default, rounding decides the order of two held-out rewards
    stopped = run(tmp_path, options | {"model.cache_reference": True})
    assert stopped.code == 143 and "The scores so far are kept" in stopped.printed and sum(scored) == 80
    resumed = run(tmp_path, options | {"model.cache_reference": True})
    assert sum(scored) == 2 * 96 - 1  # one row's partner equals its own reply
    assert_same(resumed, run(tmp_path / "unbroken", options), tolerance=1e-6)


def test_a_reference_that_was_saved_over_is_refused(llama, tmp_path):
    AlignmentModule(llama).save_pretrained(tmp_path)
    module = AlignmentModule(tmp_path, cache_reference=True, learning_rate=0.1)
    trainer(max_steps=2).fit(module, PreferenceDataModule(tiny.thumbs(4, 4)))
    module.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="has changed since this module started from it"):
        trainer().validate(module, PreferenceDataModule(val=tiny.thumbs(2, 2, seed=5)))


def test_a_second_fit_gets_a_report_of_its_own(llama, tmp_path):
    module = AlignmentModule(llama, loss=DPO(), learning_rate=0.01)
    data, changes = PreferenceDataModule(tiny.pairs(16), val=tiny.pairs(6, 1)), []
    for number, limit in enumerate([1.0, 0]):
        callbacks = [Export(), Report(prompts=0)]
        trainer(max_epochs=1, limit_val_batches=limit, callbacks=callbacks, default_root_dir=tmp_path).fit(module, data)
        report = json.loads((tmp_path / f"lightning_logs/version_{number}/report.json").read_text())
        changes.append(report["ranking"]["logp_per_token_change"]["undesirable"]["value"])
    assert changes[1] != pytest.approx(changes[0], rel=0.05)


def test_a_template_that_writes_the_date_resumes_on_another_day_and_cache(tmp_path, options):
    options |= {"model.chat_template": "{{ strftime_now('%d %b %Y') }}" + tiny.CHATML, "data.val": None}

    def on(day, root, **more):
        with patch("lit_align.datamodule.date", today=lambda: date(2031, 1, day)):  # noqa: SIM117
            with patch("datasets.config.HF_DATASETS_CACHE", tmp_path / f"cache{day}"):
                return run(tmp_path / root, options | more)

    assert on(1, "stopped", **{"trainer.max_steps": 1}).error is None
    unbroken = on(1, "unbroken")
    assert_same(on(2, "stopped"), unbroken, tolerance=0)
    assert on(2, "later").series("train/logps/chosen") != unbroken.series("train/logps/chosen")


def test_a_kto_run_goes_on_with_bco_and_a_mean_of_its_own(tmp_path, options):
    run(tmp_path, options | {"trainer.max_steps": 1, "model.loss.kl_from": "previous_step"})
    resumed = run(tmp_path, options | {"model.loss": "BCO"})
    assert resumed.error is None and len(resumed.series("train/loss")) == 2
    (checkpoint,) = resumed.folder.glob("checkpoints/*")
    assert torch.load(checkpoint)["lit_align"]["baseline"]["totals"][1] == 8  # the rows of its one step


@pytest.mark.parametrize("command", ["predict", "export", "compare", "data cache", "reference cache"])
def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path, options, monkeypatch, command):
    run(tmp_path, options)
    (tmp_path / "file").touch()
    if "cache" in command:
        folder = tmp_path / "cache" / "lit_align" / command.split()[0]
        folder.parent.mkdir(parents=True)
        folder.touch()
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
        options, command = options | {"model.cache_reference": True}, "validate"
    elif command == "compare":
        options |= {"output": tmp_path / "file" / "out", "ckpt_path": None, "model.reference": options["model.policy"]}
    else:
        options |= {"output": tmp_path / "file" / "out"}
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", pytest.fail)
    assert "Cannot write the" in run(tmp_path, options, command).error


def test_ctrl_c_in_the_report_exits_with_130_and_keeps_the_model(tmp_path, options, monkeypatch):
    for name in ("_end_with_parent", "quiet_libraries", "gc.freeze"):  # they would outlast this test
        monkeypatch.setattr(f"lit_align._cli.process.{name}", lambda: None)
    monkeypatch.setattr(process, "_distributed", lambda: False)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    interrupted = patch("lit_align.callbacks._run_evidence.gather", lambda *_, **__: signal.raise_signal(signal.SIGINT))
    with interrupted, patch.dict(os.environ), pytest.raises(SystemExit, match="130"):
        process.run([str(argument) for argument in arguments(tmp_path, options)])
    signal.signal(signal.SIGINT, handler)
    assert Run(tmp_path, "").weights
    assert "Verdict" in run(tmp_path, options).printed
