"""However rows are spread over files, sheets and folders, each is read, or the source is refused with a remedy."""

import gzip
import io
import json
import os
import re
from collections import defaultdict

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.errors import UserError
from tests.data.helpers import jsonl, plain, row, splits, train, trl, write

FOLDERS = ["", "2026/03", "ab-test", "dev-portal", "latest", "Web (EU)", "linked", "évaluations"]
STEMS = ["web", "ab-test-march", "dev-portal", "contest", "train-bookings", "valid votes", "feedback [1]", "v1.10"]
ENDINGS = ".jsonl .jsonl.1 .jsonl.2.gz .jsonl-20260131 .JSON .csv .csv.2026-01-31 .parquet .xlsx .log .jsonl.old"
SHEETS = ["Sheet1", "January", "Feb 2026", "AB test March", "März"]
PLACES = st.tuples(*map(st.sampled_from, (FOLDERS, STEMS, [*ENDINGS.split(), ".xlsx", ".xlsx"], SHEETS)))


def rows(*numbers):
    return [row(f"Q{number}", f"A{number}", number % 2 == 0) for number in numbers]


def cells(some_rows):
    return [list(some_rows[0]), *(list(each.values()) for each in some_rows)]


def book(sheets):
    workbook, file = openpyxl.Workbook(), io.BytesIO()
    workbook.remove(workbook.active)
    for title, lines in sheets.items():
        sheet = workbook.create_sheet(title)
        for line in lines:
            sheet.append(line)
    workbook.save(file)
    return file.getvalue()


def content(name, rows_by_sheet):
    together = sum(rows_by_sheet.values(), [])
    if name.endswith(".xlsx"):
        return book({"Read me": [["Ratings by month"]]} | {title: cells(r) for title, r in rows_by_sheet.items()})
    if name.endswith(".parquet"):
        return pd.DataFrame(together).to_parquet()
    if ".csv" in name:
        return pd.DataFrame(together).to_csv(index=False)
    if name.endswith(".JSON"):
        return json.dumps(together, indent=1)
    return gzip.compress(jsonl(together).encode()) if name.endswith(".gz") else jsonl(together)


def prompts(source, role="train"):
    split = splits(
        None if role != "train" else source, chat_format="plain", **({role: source} if role != "train" else {})
    )
    return sorted(each["prompt"] for each in trl(split[role]))


@settings(max_examples=60)
@given(st.lists(PLACES, min_size=1, max_size=6))
def test_every_row_is_read_or_the_source_is_refused(tmp_path_factory, places):
    root = tmp_path_factory.mktemp("spread")
    logs = root / "logs"
    write(logs / "README.md", "prompt, completion and label are the columns.")
    write(logs / "first.jsonl", jsonl(rows(len(places))))
    (root / "elsewhere").mkdir()
    (logs / "linked").symlink_to(root / "elsewhere")
    files = defaultdict(lambda: defaultdict(list))
    for number, (folder, stem, ending, sheet) in enumerate(places):
        files[logs / folder / (stem + ending)][sheet] += rows(number)
    for path, rows_by_sheet in files.items():
        write(path, content(path.name, rows_by_sheet))

    source = str(logs)
    for _ in range(2):
        try:
            assert prompts(source) == sorted(f"Q{number}" for number in range(len(places) + 1))
            return
        except UserError as error:
            if "whether the sheet 'AB test March' is a test split" in str(error):
                return
            source = re.search(r"To read (?:it|every file), give '(.*?)'", str(error))[1]
    pytest.fail("the remedy was refused too")


@pytest.mark.parametrize(
    ("trained", "validated"),
    [
        (["train.jsonl"], ["test.jsonl"]),
        (["train.jsonl"], ["dev.jsonl"]),
        (["web.jsonl", "app.jsonl"], ["val.jsonl"]),
        (["thumbs.train.jsonl"], ["polite.val.jsonl"]),
        (["feedback.jsonl"], ["feedback_test.jsonl"]),
        (["train_data.jsonl"], ["test_set_v2.jsonl"]),
        (["ultra_train.jsonl"], ["hh_test.jsonl"]),
        (["training.jsonl"], ["testing.jsonl"]),
        (["data/train_prefs-00000-of-00001-2a1df75c6bce91ab.jsonl"], ["data/test_prefs-00000-of-00001.jsonl"]),
        (["train/ab-test.jsonl"], ["test/train-bookings.jsonl"]),
        (["train_test_split/train.jsonl"], ["train_test_split/test.jsonl"]),
    ],
)
def test_names_that_leave_no_doubt_are_splits(tmp_path, trained, validated):
    for name in trained + validated:
        write(tmp_path / name, jsonl([row(name)]))
    assert (prompts(tmp_path), prompts(tmp_path, "val")) == (sorted(trained), validated)


@pytest.mark.parametrize(
    "names", [("web", "ab-test-march"), ("train", "dev-portal"), ("prod", "dev"), ("web", "ab-test/march")]
)
def test_names_that_may_be_splits_are_refused_and_both_remedies_work(tmp_path, names):
    for name in names:
        write(tmp_path / f"{name}.jsonl", jsonl([row(name)]))
    with pytest.raises(UserError, match=f"not clear whether .*{names[1]}.jsonl"):
        train(tmp_path)
    assert (prompts(f"{tmp_path}/**/*"), prompts(f"{tmp_path}:train")) == (sorted(names), [names[0]])


def test_rotated_logs_are_read_and_backups_are_not(tmp_path):
    for number, ending in enumerate(["", ".1", ".2.gz", "-20260131", ".bak", ".lock"]):
        write(tmp_path / f"feedback.jsonl{ending}", content(ending, {"": rows(number)}))
    for source in f"{tmp_path}/feedback.jsonl*", tmp_path:
        assert prompts(source) == ["Q0", "Q1", "Q2", "Q3"]
        assert "left out: feedback.jsonl.bak, feedback.jsonl.lock" in train(source).notes[1]


def test_links_give_each_file_once_and_a_broken_one_is_refused(tmp_path):
    write(tmp_path / "logs" / "march.jsonl", jsonl(rows(0)))
    write(tmp_path / "volume" / "april.jsonl", jsonl(rows(1)))
    for link, target in {"latest.jsonl": "march.jsonl", "more": "../volume", "more/back": "../logs"}.items():
        (tmp_path / "logs" / link).symlink_to(target)
    assert prompts(tmp_path / "logs") == ["Q0", "Q1"]
    (tmp_path / "logs" / "may").symlink_to("../unmounted")
    with pytest.raises(UserError, match="may is a link to ../unmounted, which does not exist"):
        train(tmp_path / "logs")


def test_each_sheet_with_the_columns_is_read_and_named(tmp_path):
    summary = [["label", "score"], ["up", 12], ["down", 7]]
    february = [["Ratings"], ["Rating", "Response", "Prompt"], [False, "A1", "Q1"], ["perhaps", "A", "Q"]]
    path = write(tmp_path / "a.xlsx", book({"Summary": summary, "Jan": cells(rows(0)), "Feb 2026": february}))
    with pytest.raises(UserError, match="a.xlsx:Feb 2026:4: the label"):
        train(path)
    split = train(path, skip_bad_rows=True, chat_format="plain")
    assert trl(split) == rows(0, 1) and split[1].source == f"{path}:Feb 2026:3"
    assert "left out: 'Summary'" in split.warnings[0]
    assert plain(f"{path}:jan") == plain([f"{path}:Jan"]) == rows(0)
    with pytest.raises(UserError, match="has the sheets 'Summary', 'Jan', 'Feb 2026', and no 'May'"):
        train(f"{path}:May")


@pytest.mark.parametrize(
    ("title", "legend"),
    [
        ("Legend", [["prompt", "completion", "label"], ["the question", "the reply", "1 = good, 0 = bad"]]),
        ("Key", [["Meaning", "Example", "Rating"], ["good", "x", 1], ["bad", "y", 0]]),
        ("Sheet2", [["Field", "Also", "Needed"], ["prompt", "question", "yes"], ["completion"], ["label", "", "no"]]),
    ],
)
def test_a_legend_is_left_out_and_named(tmp_path, title, legend):
    split = train(write(tmp_path / "a.xlsx", book({title: legend, "Jan": cells(rows(0, 1))})), chat_format="plain")
    assert trl(split) == rows(0, 1) and f"left out: {title!r}" in split.warnings[0]


def test_sheets_may_be_splits(tmp_path):
    path = write(tmp_path / "a.xlsx", book({"Test": cells(rows(0)), "Train": cells(rows(1))}))
    assert (prompts(path), prompts(path, "val")) == (["Q1"], ["Q0"])


@pytest.mark.parametrize("header", [[], [["Frage", "Antwort", "Urteil"]]])
def test_a_sheet_of_ratings_without_the_header_is_refused(tmp_path, header):
    path = write(tmp_path / "a.xlsx", book({"Jan": cells(rows(0)), "Feb": header + cells(rows(1, 2))[1:]}))
    with pytest.raises(UserError, match="'Feb' seems to hold rated rows"):
        train(path)


def test_a_file_name_that_is_not_unicode_can_be_written_out(tmp_path):
    split = train(write(tmp_path / os.fsdecode(b"caf\xe9.jsonl"), jsonl(rows(0))))
    assert json.dumps(split.origin(0), ensure_ascii=False).encode().count(b"caf\\\\xe9.jsonl") == 1
