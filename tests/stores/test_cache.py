"""The cache keeps no text that a job has left behind, or that its source no longer holds."""

import gc
import os
import shutil
import signal
from unittest.mock import patch

import pytest

from lit_align._core.batch import BatchSpec
from lit_align._core.cache import remove_leftovers
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.build import Builder
from tests import tiny
from tests.ranks import run_arguments, write_rows

SPEC = BatchSpec(tiny.tokenizer(), paired=True, needs_kl=False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "lit_align" / "data"


def rows_of(source, **settings):
    return prepare(DataSettings(source, val_fraction=0, **settings), SPEC)["train"]


def entries(cache):
    return len(list(cache.glob("*.arrow")))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("next_job", ["prepare", "cache"])
def test_what_a_kill_left_is_removed(cache, tmp_path, next_job):
    log = write_rows(tmp_path / "log.jsonl", tiny.pairs(5))
    if (child := os.fork()) == 0:
        try:
            with patch.object(Builder, "build", lambda *_: os.kill(os.getpid(), signal.SIGKILL)):
                rows_of(log)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    assert len(list(cache.glob(".*"))) == 2
    if next_job == "cache":
        run_arguments(tmp_path, ["cache"])
    else:
        rows_of(tiny.pairs(3))
    assert not list(cache.glob(".*"))


def test_a_running_jobs_files_stay(cache, tmp_path):
    build = Builder.build

    def while_another_job_starts(self, write):
        remove_leftovers()
        return build(self, write)

    with patch.object(Builder, "build", while_another_job_starts):
        assert len(rows_of(write_rows(tmp_path / "log.jsonl", tiny.pairs(5)))) == 5


def test_a_log_that_grows_keeps_one_weeks_tokens_unless_a_job_holds_them(cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = write_rows(tmp_path / "log.jsonl", tiny.pairs(3))
    rows_of(write_rows(tmp_path / "other.jsonl", tiny.pairs(2)))
    rows_of(log, max_length=500)
    held = rows_of(log)
    assert entries(cache) == 3
    for week in (4, 5):
        gc.collect()
        assert len(rows_of(write_rows(log, tiny.pairs(week)))) == week and entries(cache) == 3
    assert held.table.paths[0].is_file()
    del held
    gc.collect()
    rows_of("log.jsonl")
    assert entries(cache) == len(list(cache.glob("*.json"))) == 2


def test_places_on_one_host_have_copies_of_their_own(cache):
    from lit_align._core import remote

    urls = [f"abfs://{container}@account.example/log.jsonl" for container in ("train", "val")]
    urls += [f"https://host.example/export?id={number}" for number in (1, 2)]
    with patch("fsspec.get_filesystem_class"):
        copies = [remote.located(url) for url in urls]
    assert [remote.name_of(copy) for copy in copies] == urls


@pytest.mark.parametrize("moment", ["found", "tried"])
def test_a_sweep_does_not_disturb_a_job_that_removes_its_copy(cache, moment):
    """The job's lock is gone already. It then empties its folder, just after the sweep has `found` or `tried` it."""
    folder = cache / ".copy-live"
    (folder / "0").mkdir(parents=True)
    scandir = os.scandir

    def job_ends_first(path):
        if moment == "found" and path in (folder, str(folder)):
            with patch("os.scandir", scandir):
                shutil.rmtree(folder)
        return scandir(path)

    with patch("os.scandir", job_ends_first), patch("lit_align._core.disk.remove", lambda _: None):
        remove_leftovers()
    written = [path.name for path in cache.rglob("*") if path.name not in (".copy-live", "0")]
    assert written == []
