"""Small files that stand for huge rows are refused before those rows are made."""

import gzip
import io
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_align._chat.control_tokens import ControlTokens
from lit_align._core.errors import UserError
from lit_align._data.files import parquet, xlsx
from tests.data.helpers import bot, row, train, user
from tests.data.test_sources import workbook

MB = 1 << 20


def repeated_cells(path):
    cells = pa.DictionaryArray.from_arrays([0] * 256, ["x" * 10 * MB])
    columns = {"prompt": ["Q"] * 256, "completion": cells, "label": [True] * 256}
    pq.write_table(pa.table(columns), path, compression="zstd", store_schema=False, dictionary_pagesize_limit=64 * MB)


def changed_workbook(path, old, pieces):
    book = zipfile.ZipFile(io.BytesIO(workbook([["prompt", "completion", "label"], ["Q", 12345, True]])))
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as changed:
        for name in book.namelist():
            before, found, after = book.read(name).partition(old)
            with changed.open(name, "w") as part:
                part.writelines([before, *(pieces if found else []), after])


def long_line(path, start=b"prompt\tcompletion\tlabel\nQ\t"):
    path.write_bytes(gzip.compress(start) + gzip.compress(b"x" * MB) * 1500)


FILES = {
    "cells.parquet": repeated_cells,
    "cell.xlsx": lambda path: changed_workbook(path, b"12345", [b"1" * MB] * 400),
    "far.xlsx": lambda path: changed_workbook(path, b'<row r="2"', [b'<row r="2000000000"']),
    "line.tsv.gz": long_line,
    "line.json.gz": lambda path: long_line(path, b'[{"prompt": "'),
}


@pytest.mark.parametrize("name", FILES)
def test_it_is_refused_in_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(xlsx, "_LAST_ROW", 10_000)  # a million empty rows are slow to trace
    FILES[name](tmp_path / name)
    train([row()])  # so that the imports are not traced
    pool = pa.default_memory_pool()
    before = pool.max_memory()
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{name}.*limit"):
            train(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() - before < 300 * MB
    finally:
        tracemalloc.stop()


def test_a_long_rated_chat_is_tokenized_in_linear_work(monkeypatch):
    def characters(exchanges):
        lengths.clear()
        turns = [turn for at in range(exchanges) for turn in (user(f"Q{at:03}"), bot(f"A{at:03}", rating=at % 2))]
        assert len(train([{"messages": turns}], max_length=64)) == exchanges
        return sum(lengths)

    lengths, tokenize = [], ControlTokens.tokenize
    monkeypatch.setattr(ControlTokens, "tokenize", lambda self, text: lengths.append(len(text)) or tokenize(self, text))
    assert 0 < characters(200) <= 4.5 * characters(50)


BLOBS = [bytes([200 + at]) * 60_000 for at in range(2)]


@pytest.mark.parametrize("bulk", [[[0.5] * 100] * 2, BLOBS, [{"bytes": blob, "path": "a.wav"} for blob in BLOBS]])
def test_unused_bulk_in_parquet_is_read_only_for_those_who_get_whole_rows(tmp_path, monkeypatch, bulk):
    rows = [row(f"Q{at}") | {"bulk": value, "id": at} for at, value in enumerate(bulk)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(parquet, "MAX_LINE", 50)  # a row with its bulk would be too large
        split = train(tmp_path / "rows.parquet")
    assert (len(split), sorted(split.read_report["unused"])) == (2, ["bulk", "id"])
    assert split.source_rows([1]) == {1: rows[1]}
    changed = train(tmp_path / "rows.parquet", transform=lambda raw: row(str(raw["bulk"] in bulk)), chat_format="plain")
    assert changed.example(0).prompt == "True"


def test_an_unread_binary_column_may_still_be_the_rows_image(tmp_path):
    pq.write_table(pa.Table.from_pylist([row("<image>What?") | {"scan": BLOBS[0]}]), tmp_path / "rows.parquet")
    with pytest.raises(UserError, match="'scan' seems to hold this row's image"):
        train(tmp_path / "rows.parquet")
