"""Paths, transforms, slices and named sets: the ways to say which rows a source holds."""

import sys

import pytest

from lit_align._cli import commands
from lit_align._core.errors import UserError
from lit_align._data.tokens import workers
from tests.data.helpers import jsonl, plain, row, splits, train, trl, write

ROWS = [row(f"Q{at}", f"A{at}", at % 2 == 0) for at in range(20)]


def test_dotted_paths_and_lists_of_one():
    source = [{"in": {"a.b": "Q"}, "out": ["A"], "feedback": [{"value": "down"}]}]
    for label in "feedback.0.value", "feedback.value", "feedback.-1.value":
        columns = {"prompt": "in.a.b", "completion": "out", "label": label}
        assert plain(source, columns=columns) == [row(label=False)]
    with pytest.raises(UserError, match="data.columns names 'in.typo'"):
        train(source, columns=columns | {"prompt": "in.typo"})


def test_unused_columns_are_listed_and_ids_are_carried():
    split = train([row() | {"weight": 2, "conversationId": "c7", "empty": None}])
    assert "columns not used: weight, conversationId" in split.notes
    assert split.origin(0)["conversationId"] == "c7"


def test_an_id_that_a_transform_removes_is_not_carried():
    split = train([row() | {"id": 7, "user_id": "ann"}], transform=lambda raw: [row() | {"id": raw["id"]}] * 2)
    assert split.origin(1)["id"] == 7 and "user_id" not in split.origin(1)


def test_a_transform_gives_any_number_of_rows_and_its_error_names_the_row(tmp_path):
    def repeated(raw):
        return [row(completion=str(12 // raw["n"]))] * (raw["n"] - 1) or None

    split = train([{"n": 1}, {"n": 3}], transform=repeated, chat_format="plain")
    assert trl(split) == [row(completion="4")] * 2
    assert split.read_report["dropped"] == {"left out by data.transform": {"unknown": 1}}
    with pytest.raises(UserError, match="a.jsonl:2: data.transform raised ZeroDivisionError"):
        train(write(tmp_path / "a.jsonl", jsonl([{"n": 2}, {"n": 0}])), transform=repeated)


def test_a_changed_transform_is_not_answered_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for reply in "first", "the second":
        code = f"def text():\n    return {reply!r}\n\ndef f(row):\n    return row | {{'completion': text()}}\n"
        write(tmp_path / "mine.py", code)
        assert plain([row()], transform="mine.f") == [row(completion=reply)]
        del sys.modules["mine"]
        assert plain([row()], transform=lambda raw, text=reply: raw | {"prompt": text}) == [row(reply)]


@pytest.mark.parametrize(
    ("written", "expected"),
    [("[:3]", ROWS[:3]), ("[-2:]", ROWS[-2:]), ("[10%:25%]", ROWS[2:5]), (":train[18:]", ROWS[18:])],
)
def test_a_file_is_sliced_as_a_hub_set_is(tmp_path, written, expected):
    assert plain(write(tmp_path / "a.jsonl", jsonl(ROWS)) + written) == expected


def test_named_sets_each_get_an_account_and_held_out_rows():
    other = [{"ask": f"R{at}", "completion": "B", "label": at % 2} for at in range(30)]
    found = splits({"chat": ROWS, "code": other}, columns={"prompt": "ask"}, val_fraction=0.2)
    assert {name: len(split) for name, split in found.items()} == {"train": 40, "val/chat": 4, "val/code": 6}
    kept = {name: sum(split.read_report["kept"].values()) for name, split in found["train"].sets.items()}
    assert kept == {"chat": 20, "code": 30}


def test_workers_give_the_rows_and_the_errors_of_one_process(tmp_path, monkeypatch):
    lines = jsonl(ROWS) + "{oops\n" + jsonl(ROWS)
    alone = train(write(tmp_path / "a.jsonl", lines), skip_bad_rows=True)
    monkeypatch.setattr(workers, "worker_count", lambda: 2)
    monkeypatch.setattr(workers, "CHUNKS_ALONE", 1)
    monkeypatch.setattr(workers, "_CHUNK_ITEMS", 3)
    file = write(tmp_path / "a.jsonl", lines + "\n")  # other bytes, so that it is not cached
    shared = train(file, skip_bad_rows=True)
    assert (shared.fingerprint, shared.read_report) == (alone.fingerprint, alone.read_report)
    with pytest.raises(UserError, match="a.jsonl:21: it is not valid JSON"):
        train(file)


def test_the_cache_is_listed_and_pruned(tmp_path, monkeypatch, capsys):
    def listed(prune=None):
        commands.run(["cache"] if prune is None else ["cache", f"--prune={prune}"])
        return capsys.readouterr().out

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    file = write(tmp_path / "a.jsonl", jsonl(ROWS))
    train(file)
    assert "removed 0 entries" in listed(prune=1) and file in listed()
    assert "removed 1 entry" in listed(prune=0) and file not in listed()
    assert plain(file) == ROWS
