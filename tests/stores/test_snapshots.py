"""A job trains on a source as it stood at one moment, and on a Hub model at one commit."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._data.snapshot import take_snapshots
from lit_align._models.load import load_model
from tests import tiny
from tests.models.helpers import assert_same_logps
from tests.ranks import assert_same, run, write_rows
from tests.single import trainer

SPEC = BatchSpec(tiny.tokenizer(), paired=True, needs_kl=False)


def append(path, rows):
    with open(path, "a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def test_rows_that_are_appended_during_preparation_are_not_cached_as_the_old_file(tmp_path):
    path = write_rows(tmp_path / "log.jsonl", tiny.pairs(5, seed=71))
    intact = shutil.copy(path, tmp_path / "intact.jsonl")
    snapshots = take_snapshots(settings := DataSettings(path, val_fraction=0))
    append(path, tiny.pairs(3))
    assert len(prepare(settings, SPEC, snapshots)["train"]) == 5
    assert len(prepare(DataSettings(intact, val_fraction=0), SPEC)["train"]) == 5
    assert len(prepare(settings, SPEC)["train"]) == 8


def test_a_file_that_is_truncated_during_preparation_is_refused(tmp_path):
    path = write_rows(tmp_path / "log.jsonl", tiny.pairs(5, seed=72))
    snapshots = take_snapshots(settings := DataSettings(path))
    write_rows(path, tiny.pairs(2, seed=72))
    with pytest.raises(UserError, match="rewritten while this job was reading it"):
        prepare(settings, SPEC, snapshots)


def test_all_ranks_train_on_the_first_ranks_snapshot(llama, tmp_path, two_ranks):
    from tests.mishaps import run_while_the_log_grows

    options = {"model.policy": llama, "data.val_fraction": 0, "data.global_batch_size": 4}
    log = write_rows(tmp_path / "log.jsonl", tiny.thumbs(4, 4))
    alone = run(tmp_path / "alone", options | {"data.train": log})
    job = partial(run_while_the_log_grows, tmp_path / "two", options | {"data.train": log}, tiny.thumbs(3, 1, seed=1))
    assert_same(two_ranks.run(job)[0], alone)
    assert len(log.read_text().splitlines()) == 12


def test_ranks_with_different_rows_in_memory_are_refused(llama, two_ranks):
    assert all("different rows" in error for error in two_ranks.run(partial(fit_own_rows, llama)))


def fit_own_rows(llama):
    data = PreferenceDataModule(tiny.thumbs(4, 4, seed=int(os.environ["LOCAL_RANK"])))
    with pytest.raises(UserError) as refusal:
        trainer(devices=2, strategy="ddp", max_steps=1).fit(AlignmentModule(llama), data)
    return str(refusal.value)


def publish(cache, commit, seed):
    """Make a model the `main` of owner/name in a Hub cache."""
    repository = cache / "models--owner--name"
    tiny.save(repository / "snapshots" / commit, seed=seed)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)


def test_a_run_stays_on_its_commit_when_main_moves(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    options = {"model.policy": "owner/name", "model.lora": {"r": 2}, "model.loss": "DPO", "ckpt_path": "last"}
    options |= {"data.train": write_rows(tmp_path / "rows.jsonl", tiny.pairs(16)), "data.val_fraction": 0}
    publish(tmp_path / "hub", "a" * 40, seed=0)
    unbroken = run(tmp_path / "unbroken", options)
    run(tmp_path / "stopped", options | {"trainer.max_steps": 1})
    publish(tmp_path / "hub", "b" * 40, seed=1)
    resumed = run(tmp_path / "stopped", options)
    assert_same(resumed, unbroken)
    (checkpoint,) = Path(resumed.folder).glob("checkpoints/*")
    trained = AlignmentModule.load_from_checkpoint(checkpoint)
    for name, source in {"a": options, "b": {"model.policy": resumed.folder / "model"}}.items():
        assert (
            run(tmp_path / "stopped", source | {"output": tmp_path / name, "dtype": "float32"}, "export").error is None
        )
        assert_same_logps(load_model(tmp_path / name), trained.policy)


def test_ranks_that_a_launcher_started_all_end_on_a_mistake_in_the_data(llama, tmp_path, two_ranks):
    options = {"model.policy": llama, "data.train": write_rows(tmp_path / "log.jsonl", tiny.thumbs(4, 0))}
    for rank in two_ranks.run(partial(run, tmp_path, options), seconds=40):
        assert "cannot be balanced" in rank.error
