"""A run folder after stops, kills and repeats: one best checkpoint, a matching report, and nothing touched twice."""

import errno
import json
import os
import re
import shutil
import time
from unittest.mock import patch

import pytest
import torch

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core import disk, output
from lit_align._core.errors import UserError
from lit_align._data.batches.passes import Packer
from lit_align._export import export
from lit_align.losses import BCO
from tests import tiny
from tests.ranks import Process, run, run_arguments, write_rows


@pytest.fixture
def options(llama, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", tiny.pairs(24))
    return {
        "model.policy": llama,
        "model.loss": "DPO",
        "data.train": rows,
        "data.val_fraction": 0.3,
        "ckpt_path": "last",
    }


# The rate is so high that the first step stays the best.
BEST = {"keep_best": "val/logps/chosen", "val_every": 1, "model.learning_rate": 1.0, "trainer.max_steps": 3}


def report(result):
    return json.loads((result.folder / "report.json").read_text())


def best(result):
    return [path.name for path in result.folder.glob("checkpoints/best-*")]


def test_a_resumed_run_reports_its_best_step_as_an_unbroken_one_does(options, tmp_path):
    unbroken = run(tmp_path / "a", options | BEST)
    stopped = run(tmp_path / "b", options | BEST | {"trainer.max_steps": 2})
    (name,) = best(stopped)
    shutil.copy(stopped.folder / "checkpoints" / name, stopped.folder / "checkpoints" / "best-step=0.ckpt")  # by a kill
    resumed = run(tmp_path / "b", options | BEST)
    assert best(resumed) == best(unbroken) != ["best-step=3.ckpt"]
    for key in ("verdict", "held_out", "ranking"):
        assert report(resumed)[key] == report(unbroken)[key]

    (resumed.folder / "model" / "generation_config.json").write_text("{}")
    before = {path: path.read_bytes() for path in resumed.folder.rglob("*") if path.is_file()}
    for again in (BEST, BEST | {"keep_best": None}):
        assert "Verdict" in run(tmp_path / "b", options | again).printed
        assert {path: path.read_bytes() for path in resumed.folder.rglob("*") if path.is_file()} == before


def test_another_loss_starts_the_ranking_again(options, tmp_path):
    run(tmp_path, options | BEST | {"trainer.max_steps": 2})
    assert best(run(tmp_path, options | BEST | {"model.loss.beta": 0.5})) == ["best-step=3.ckpt"]


def test_a_kill_before_the_first_checkpoint_keeps_the_folder(options, tmp_path):
    with patch.object(AlignmentModule, "compute_loss", side_effect=SystemExit(9)):
        assert run(tmp_path, options).code == 9
    assert run(tmp_path, options).folder.name == "version_0"


def test_new_weights_never_lie_beside_the_old_report(options, tmp_path):
    run(tmp_path, options | {"trainer.max_steps": 1})
    with patch.object(export, "save", side_effect=SystemExit(9)):
        assert not list(run(tmp_path, options | {"trainer.max_steps": 2}).folder.glob("report.*"))


def test_of_two_jobs_for_one_output_the_second_is_refused(llama, tmp_path):
    flags = ["export", "--model.policy", llama, "--dtype", "float32", "--output", tmp_path / "out"]
    with output.new_output(tmp_path / "out", folder=True):
        assert "Another job is writing" in run_arguments(tmp_path, flags).error
    assert run_arguments(tmp_path, flags).error is None and os.listdir(tmp_path) == ["out"]


def test_without_flock_a_dead_jobs_lock_is_broken(tmp_path, monkeypatch):
    path = tmp_path / ".lock"
    killed = f"import filelock, os; lock = filelock.SoftFileLock({str(path)!r}); lock.acquire(); os._exit(0)"
    assert Process(["-c", killed]).wait() == 0 and path.exists()
    with patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "no flock")), disk.job_lock(path, "busy"):  # noqa: SIM117
        with pytest.raises(UserError, match="busy"), disk.job_lock(path, "busy"):
            pass


def test_a_full_disk_is_one_line(options, tmp_path):
    with patch.object(disk, "put_in_place", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
        result = run(tmp_path, options | {"ckpt_path": None, "output": tmp_path / "out.jsonl"}, "predict")
    assert "disk is full" in result.error


def test_pruning_spares_what_was_just_used_and_what_is_not_ours(options, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    cached = options | {"ckpt_path": None, "model.cache_reference": True}
    run(tmp_path, cached, "validate")
    (tmp_path / "cache" / "lit_align" / "data" / "notes.txt").write_text("mine")
    files = [path for path in (tmp_path / "cache").rglob("*.*") if path.suffix != ".lock"]
    for path in files:
        os.utime(path, (time.time() - 40 * 86_400,) * 2)
    run(tmp_path, cached, "validate")
    run_arguments(tmp_path, ["cache", "--prune", 30])
    assert all(path.exists() for path in files)


def test_a_dump_replaces_only_an_earlier_dump(options, tmp_path):
    def dump_to(name, **more):
        return run(tmp_path, options | {"ckpt_path": None, "dump": tmp_path / name} | more, "inspect").error

    os.link(options["data.train"], tmp_path / "link.jsonl")
    assert "the data itself" in dump_to("link.jsonl")
    other = write_rows(tmp_path / "other.jsonl", tiny.pairs(24, seed=5))
    assert "no earlier dump" in dump_to("other.jsonl")
    (tmp_path / "dump.jsonl").touch()
    assert dump_to("dump.jsonl", **{"data.val_fraction": 0}) is None
    shutil.copy(tmp_path / "dump.jsonl", tmp_path / "copied.jsonl")
    assert dump_to("copied.jsonl") is None and len((tmp_path / "copied.jsonl").read_text().splitlines()) < 24
    assert dump_to("dump.jsonl", **{"data.train": other}) is None


def test_an_edited_card_never_keeps_the_verdict_on_other_weights(options, tmp_path):
    card = run(tmp_path, options | {"trainer.max_steps": 1}).folder / "model" / "README.md"
    card.write_text(re.sub(r"is \*\*[a-z ]+\*\*", "is **old**", card.read_text()) + "\nMy notes.\n")
    verdict = report(run(tmp_path, options | {"trainer.max_steps": 2}))["verdict"]
    assert re.findall(r"\*\*(.+)\*\*", card.read_text()) == [verdict] and card.read_text().endswith("My notes.\n")
    AlignmentModule(options["model.policy"]).save_pretrained(card.parent)
    assert re.findall(r"\*\*(.+)\*\*", card.read_text()) == ["not known"]


def test_a_plateau_schedule_waits_for_the_first_validation(options, tmp_path):
    plateau = {
        "model.lr_scheduler": "torch.optim.lr_scheduler.ReduceLROnPlateau",
        "val_every": 4,
        "trainer.max_steps": 5,
    }
    assert len(run(tmp_path, options | plateau).series("train/loss")) == 5


def test_looking_at_the_loss_changes_nothing(llama):
    module = AlignmentModule(llama, loss=BCO())
    batch = next(iter(PreferenceDataModule(tiny.thumbs(4, 4), spec=module.batch_spec).train_dataloader()))
    module.configure_model()
    module.policy.lm_head.weight.data.mul_(2)
    with torch.no_grad():
        first = module.compute_loss(batch)
    scoring = module._scoring
    module.configure_model()
    assert module._objective.baseline.state_dict(module.loss, 1)["totals"] == [0, 0] and module._scoring is scoring
    assert first.isfinite()


def test_planning_many_micro_steps_takes_few_attempts(llama):
    spec = AlignmentModule(llama).batch_spec
    data = PreferenceDataModule(
        tiny.thumbs(1000, 1000), global_batch_size=2000, max_tokens=70, val_fraction=0, spec=spec
    )
    with patch.object(Packer, "fits", autospec=True, side_effect=Packer.fits) as fits:
        assert data.train_dataloader().sampler.layout.accumulation > 1500
    assert fits.call_count < 400


def test_a_report_that_fails_is_not_replaced_by_the_verdict_on_other_inputs(options, tmp_path):
    options |= {"trainer.max_steps": 1, "model.learning_rate": 1e-30, "report.require": "not_worse"}
    assert not run(tmp_path, options).code
    with patch("lit_align.callbacks.report.make_result", side_effect=RuntimeError):
        assert run(tmp_path, options | {"report.max_rows": 3}).code == 3
