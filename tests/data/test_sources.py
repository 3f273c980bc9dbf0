import bz2
import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest

from lit_align._core.errors import UserError
from lit_align._data.files import text_files
from tests.data.helpers import bot, jsonl, plain, row, splits, train, trl, user, write

REPLIES = ["007", "1.50", "NA", "None", ' Thé; "s’il" vous,\nplaît\t', "TRUE"]
ROWS = [row(f"Q{i}", reply, i % 2 == 0) for i, reply in enumerate(REPLIES)]
CELLS = [["prompt", "completion", "label"], *([r["prompt"], r["completion"], str(r["label"])] for r in ROWS)]
UNTIDY = [["Feedback, May"], [], ["", " Prompt ", "COMPLETION", "Label"], *(["", *r] for r in CELLS[1:]), [""] * 4]


def table(cells, delimiter=",", ending="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows(cells)
    return text.getvalue()


def workbook(*sheets, formats=None):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for cells in sheets:
        sheet = book.create_sheet()
        for line in cells:
            sheet.append(line)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
    book.save(file)
    return file.getvalue()


FILES = {
    "clean.jsonl": jsonl(ROWS),
    "windows.jsonl": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "wide.jsonl": jsonl(ROWS).encode("utf-16"),
    "wider.jsonl": jsonl(ROWS).encode("utf-32"),
    "rotated.jsonl.2.bz2": bz2.compress(jsonl(ROWS).encode()),
    "numbers.jsonl": jsonl(ROWS).replace('"1.50"', "1.50"),
    "array.jsonl": json.dumps(ROWS, indent=1),
    "zipped.JSONL.gz": gzip.compress(jsonl(ROWS).encode()),
    "no_suffix": jsonl(ROWS),
    "array.json": json.dumps(ROWS),
    "lines.json": jsonl(ROWS),
    "jq.json": "\n".join(json.dumps(each, indent=2) for each in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=1),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "clean.csv": table(CELLS),
    "excel.csv": "\ufeffsep=;\r\n" + table(UNTIDY, ";", "\r\n"),
    "converted.csv": table(CELLS).replace("\n", "\r\n"),
    "joined_boms.csv": "\ufeff" + table(CELLS[:3]) + "\ufeff" + table([CELLS[0], *CELLS[3:]]),
    "joined.csv": table(CELLS[:3]) + table([CELLS[0], *CELLS[3:]]),
    "zipped.csv.gz": gzip.compress(table(CELLS).encode()),
    "unicode.txt": table(CELLS, "\t").encode("utf-16"),
    "no_bom.tsv": table(CELLS, "\t").encode("utf-16-be"),
    "clean.parquet": pd.DataFrame(ROWS).to_parquet(),
    "untidy.xlsx": workbook([["Read me"]], UNTIDY),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_rows(tmp_path, name):
    limit = csv.field_size_limit()
    assert plain(write(tmp_path / name, FILES[name])) == ROWS
    assert csv.field_size_limit() == limit


def test_objects_give_the_same_rows(tmp_path):
    data = datasets.Dataset.from_list(ROWS)
    both = datasets.DatasetDict(test_prefs=data.select([0]), train_prefs=data)
    data.save_to_disk(tmp_path / "one")
    both.save_to_disk(tmp_path / "both")
    for source in data, data.with_format("numpy"), both, pd.DataFrame(ROWS), tmp_path / "one", tmp_path / "both":
        assert plain(source) == ROWS
    assert plain(f"{tmp_path}/both:test_prefs") == plain(data.select([0])) == ROWS[:1]
    assert len(splits(both, val=both)["val"]) == 1


def test_class_names_are_the_label(tmp_path):
    data = datasets.Dataset.from_list([row(label=0), row(label=1)])
    data = data.cast_column("label", datasets.ClassLabel(names=["good", "bad"]))
    data.to_parquet(tmp_path / "a.parquet")
    assert train(data).desirable.tolist() == train(tmp_path / "a.parquet").desirable.tolist() == [True, False]


def test_arrow_nulls_are_not_content(tmp_path):
    rows = [{"messages": [user("Q"), bot("A", rating=1), user("R"), bot("B")]}]
    assert trl(train(write(tmp_path / "a.parquet", pd.DataFrame(rows).to_parquet()))) == [row([user("Q")], [bot("A")])]


def test_spreadsheet_cells_read_as_they_are_shown(tmp_path):
    cells = [CELLS[0], *(["Q", value, True] for value in (7, 1.5, 0.25, 42.0, "a_x000D_b")), ["Q", "A"]]
    file = write(tmp_path / "a.xlsx", workbook(cells, formats={"B2": "000", "B3": "0.00", "B4": "0%"}))
    split = train(file, chat_format="plain")
    assert [r["completion"] for r in trl(split)] == ["007", "1.50", "25%", "42", "a\rb"]
    assert split.read_report["dropped"] == {"unrated": {"unknown": 1}}


def test_tables_with_no_quoting_or_with_long_cells(tmp_path):
    tsv = 'prompt\tcompletion\tlabel\nQ\t"Hi" she said\t1\n'
    assert plain(write(tmp_path / "a.tsv", tsv)) == [row("Q", '"Hi" she said')]
    assert plain(write(tmp_path / "a.csv", 'prompt, completion, label\nQ, "A, B", 1\n')) == [row("Q", "A, B")]
    quoted_first = 'prompt, completion, label\nQ,"A, B", 1\nR, C, 0\n'
    assert plain(write(tmp_path / "mixed.csv", quoted_first)) == [row("Q", "A, B"), row("R", "C", False)]
    assert plain(write(tmp_path / "b.csv", f"prompt,completion,label,log\nQ,A,1,{'x' * 200_000}\n")) == [row()]


def test_a_json_array_counts_its_rows_takes_nan_and_has_a_limit(tmp_path, monkeypatch):
    path = write(tmp_path / "a.json", json.dumps([*ROWS, row(label=float("nan"))], indent=3))
    split = train(path, chat_format="plain")
    assert trl(split) == ROWS and split.read_report["dropped"] == {"unrated": {"unknown": 1}}
    assert [split.origin(i)["line"] for i in range(6)] == [1, 2, 3, 4, 5, 6]
    monkeypatch.setattr(text_files, "MAX_JSON_BYTES", 100)
    with pytest.raises(UserError, match="limit of 100 bytes.*JSONL"):
        train(write(tmp_path / "b.json", json.dumps(ROWS)[:-1] + " ]"))


def test_a_json_file_with_several_lists_gives_the_split_that_suits(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"train": ROWS[:4], "test": ROWS[4:]}))
    found = splits(path, val=path, chat_format="plain")
    assert (trl(found["train"]), trl(found["val"])) == (ROWS[:4], ROWS[4:])


def test_folders_globs_and_lists(tmp_path):
    first = write(tmp_path / "a.jsonl", jsonl(ROWS[:2]))
    second = write(tmp_path / "more" / "b[1].csv", table([CELLS[0], *CELLS[3:]]))
    for other in "README.md", ".hidden/c.jsonl", "~$lock.xlsx":
        write(tmp_path / other, "not data")
    for source in tmp_path, f"{tmp_path}/**/*", [first, Path(second)]:
        assert plain(source) == ROWS
    assert train(tmp_path).origin(5) == {"file": second, "line": 6, "record": 5}
    assert train(tmp_path)[5].source == f"{second}:6"

    write(tmp_path / "a.test.jsonl", jsonl([row()]))
    found = splits(tmp_path, val=tmp_path)
    assert (len(found["train"]), len(found["val"])) == (6, 1)
    assert "left out: a.test.jsonl" in found["train"].notes[1]


def test_the_demo_is_pairs():
    assert train("demo", paired=True)[0].source == "demo:1"


@pytest.fixture
def hub(monkeypatch):
    calls = []

    def load_dataset(name, config, split, **pinned):
        calls.append((name, config, split, *pinned.values()))
        if name != "owner/name":
            raise FileNotFoundError("no such data set")
        data = datasets.Dataset.from_list(ROWS)
        return data if split else datasets.DatasetDict(train=data, extra=data.select([0]))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    return calls


@pytest.mark.parametrize(
    ("suffix", "config", "split"),
    [
        ("", None, None),
        (":a", None, "a"),
        (":a[:9]", None, "a[:9]"),
        (":en:a[1:]", "en", "a[1:]"),
        (":en:", "en", None),
    ],
)
def test_hub_names(hub, suffix, config, split):
    assert plain("owner/name" + suffix) == ROWS
    assert hub == [("owner/name", config, split)]


@pytest.mark.parametrize("revision", ["v1.0", "refs/convert/parquet"])
def test_a_hub_name_may_have_a_revision(hub, revision):
    assert plain(f"owner/name@{revision}") == plain(f"owner/name@{revision}:en:a[1:]") == ROWS
    assert hub == [("owner/name", None, None, revision), ("owner/name", "en", "a[1:]", revision)]


def test_a_cached_copy_of_another_revision_is_refused(tmp_path, monkeypatch):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "0a1b2c3d4e")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.load_from_disk(tmp_path / "0a1b2c3d4e"))
    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", lambda *_, **__: None)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    assert plain("owner/name@0a1b2c3") == ROWS
    with pytest.raises(UserError, match="commit 0a1b2c3d4e, not of 'v2'"):
        train("owner/name@v2")


def test_hub_mistakes(hub):
    with pytest.raises(UserError, match="no file or folder 'owner/typo'.*no such data set"):
        train("owner/typo")
    with pytest.raises(UserError, match="splits extra, train.*owner/name:SPLIT"):
        splits(None, test="owner/name")


def test_an_unreachable_hub_is_not_retried(monkeypatch):
    def unreachable(*args, **kwargs):
        raise ConnectionError

    def load_dataset(*args, **kwargs):
        assert datasets.config.HF_HUB_OFFLINE
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr("huggingface_hub.HfApi.dataset_info", unreachable)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    assert plain("owner/cached") == ROWS
    assert not datasets.config.HF_HUB_OFFLINE


@pytest.mark.parametrize("name", ["gone.jsonl", "gone/a.csv.gz", "gone", "./a/b", "here/gone", "/a/b", "a/*.json", ""])
def test_a_missing_file_is_not_looked_for_on_the_hub(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("here").mkdir()
    with pytest.raises(UserError, match="data.train: .*no file"):
        train(name)
    assert not hub


HEADER, LINE = "prompt,completion,label\n", jsonl([row("é€")])
BROKEN_ROWS = {
    "a.jsonl": (LINE + "\n{oops\n" + LINE, "3: it is not valid JSON"),
    "bytes.jsonl": (LINE.encode() + LINE.encode().replace(b"A", b"\xff") + LINE.encode(), "2: .*not valid Unicode"),
    "deep.jsonl": (LINE + "[" * 100_000 + "\n" + LINE, "2: .*64 levels"),
    "a.json": (json.dumps([row(), row(label="?"), row()]), "2: the label"),
    "long.csv": (HEADER + 'Q,"A\nB",1\nQ,A,B,1\nQ,A,1\n', "4: the row has 4 cells"),
    "short.csv": (HEADER + "Q,A,1\nQ,A\nQ,A,1\n", "3: the row has 2 cells"),
    "quote.csv": (HEADER + 'Q,A,1\nQ,"A" B,1\nQ,A,1\n', "3: a quote"),
}


@pytest.mark.parametrize("name", BROKEN_ROWS)
def test_a_broken_row_is_named_by_file_and_line(tmp_path, name):
    content, message = BROKEN_ROWS[name]
    with pytest.raises(UserError, match=f"{name}:{message}"):
        train(write(tmp_path / name, content))
    account = train(tmp_path / name, skip_bad_rows=True).read_report
    assert (account["read"], account["kept"]) == ({"desirable": 2, "unknown": 1}, {"desirable": 2})


def test_an_endless_line_is_skipped_without_being_held(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_LINE", 100)
    split = train(write(tmp_path / "a.jsonl", "x" * 1000 + "\n" + LINE), skip_bad_rows=True)
    assert split.origin(0)["line"] == 2
    assert "larger than the limit" in split.read_report["malformed"][0]["cause"]


BROKEN_FILES = {
    "empty.jsonl": ("", " has no rows"),
    "header.csv": (HEADER, " has no rows"),
    "cut.json": (json.dumps([row(), row()], indent=1)[:-1], ":12: .*cut short"),
    "syntax.json": ('[\n{"prompt": "Q",\n oops}]', ":3: it is not valid JSON"),
    "open.csv": (HEADER + 'Q,"A,1\nQ,B,1\n', ":2: a quote is not closed"),
    "twice.csv": ("prompt,completion,label,label\nQ,A,1,0\n", ":1: two columns are named 'label'"),
    "lists.json": (json.dumps({"data": [row()], "more": [row()]}), ": .*several lists of rows"),
    "swapped.csv": (HEADER + "Q,A,1\ncompletion,prompt,label\nA,Q,1\n", ":3: a second header"),
    "wider.csv": (HEADER + "Q,A,1\nprompt,completion,label,system\nQ,A,1,S\n", ":3: a second header"),
    "columns.csv": ("label," * 100_000 + "\n", ":1: .*16,384 columns"),
    "unnamed_gzip.jsonl": (FILES["zipped.JSONL.gz"], ": it is compressed.*ends in .gz"),
    "export.zip": (FILES["untidy.xlsx"], ": an archive"),
    "cut.jsonl.gz": (FILES["zipped.JSONL.gz"][:-9], " is damaged"),
    "cut.parquet": (FILES["clean.parquet"][:-9], " is damaged"),
    "cut.xlsx": (FILES["untidy.xlsx"][:-99], " is damaged"),
    "old.xls": (b"\xd0\xcf\x11\xe0", ": .*Save it as xlsx"),
}


@pytest.mark.parametrize("name", BROKEN_FILES)
def test_damage_that_could_hide_rows_is_never_skipped(tmp_path, name):
    content, message = BROKEN_FILES[name]
    with pytest.raises(UserError, match=name + message):
        train(write(tmp_path / name, content), skip_bad_rows=True)
