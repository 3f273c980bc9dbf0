"""Code pages, spreadsheet cells and Arrow types give the value that their writer meant."""

import io
import json
import zipfile
from decimal import Decimal

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lit_align._core.errors import UserError
from lit_align._data.files import text_files
from lit_align._data.formats import cells
from lit_align._data.formats.example import BadRow
from tests.data.helpers import bot, jsonl, plain, row, train, trl, user, write
from tests.data.test_sources import CELLS, table, workbook

CODE_PAGES = {
    "cp1252": "Thé, s’il vous plaît",
    "cp1250": "Děkuji, příště",
    "cp1251": "Привет, мир",
    "cp1254": "Teşekkürler, dağ",
    "cp1257": "Ačiū, žąsis",
    "cp949": "맑고 따뜻합니다",
    "big5": "許多功能",
    "shift_jis": "表示ソフト",
    "gb18030": "天气很好",
}


@pytest.mark.parametrize("code_page", CODE_PAGES)
def test_a_code_page_is_read_only_when_it_is_named(tmp_path, code_page):
    text = CODE_PAGES[code_page]
    for name, content in {"a.csv": table([CELLS[0], ["Q", text, 1]]), "a.jsonl": jsonl([row("Q", text)])}.items():
        path = write(tmp_path / name, content.encode(code_page))
        with pytest.raises(UserError, match=r"data\.encoding, such as cp1252"):
            train(path)
        assert text_of(path, encoding=code_page) == [text]
        for form in "utf-8", "utf-16":
            assert text_of(write(tmp_path / name, content.encode(form)), encoding=code_page) == [text]


def text_of(source, **options):
    return [each["completion"] for each in plain(source, **options)]


@pytest.mark.parametrize("saved_as", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, monkeypatch, saved_as):
    monkeypatch.setattr(text_files, "_SAMPLE", 7)
    for padding in range(7):
        content = table([CELLS[0], ["Q" * (padding + 30), "Thé noir", 1]]).encode(saved_as)
        assert text_of(write(tmp_path / "a.csv", content), encoding="cp1252") == ["Thé noir"]


@pytest.mark.parametrize("name", ["cp-korean", "base64", ""])
def test_an_unknown_encoding_is_refused(name):
    with pytest.raises(UserError, match="data.encoding must name a text encoding"):
        train("demo", encoding=name)


def sheet_with(tmp_path, reply, stored_result=b""):
    """A workbook whose first reply is given. XlsxWriter stores the result 0 with each formula."""
    made = zipfile.ZipFile(io.BytesIO(workbook([[*CELLS[0], "note"], ["Q", reply, 1, "#REF!"], ["R", "B", 0]])))
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as changed:
        for name in made.namelist():
            part = made.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>")
            changed.writestr(name, part.replace(b"</f><v></v>", b"</f><v>" + stored_result + b"</v>"))
    return tmp_path / "a.xlsx"


@pytest.mark.parametrize(
    ("reply", "stored_result", "meant"),
    [
        ("=) glad to help", b"", "=) glad to help"),
        ("=SUM(C5:C9)", b"0", "=SUM(C5:C9)"),
        ("=C2+6", b"7", "7"),
        ("a_x000d_b _xD83D__xDE00_", b"", "a\rb 😀"),
        ("max_x2024_y", b"", "max_x2024_y"),
    ],
)
def test_a_cell_gives_its_text(tmp_path, reply, stored_result, meant):
    assert text_of(sheet_with(tmp_path, reply, stored_result)) == [meant, "B"]


@pytest.mark.parametrize(("reply", "cause"), [("#NAME?", "error #NAME"), ("=A2&D2", "never calculated")])
def test_a_cell_with_no_value_is_a_malformed_row(tmp_path, reply, cause):
    with pytest.raises(UserError, match=f"the cell B2 holds .*{cause}"):
        train(sheet_with(tmp_path, reply))
    assert text_of(tmp_path / "a.xlsx", skip_bad_rows=True) == ["B"]


def parquet(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


def test_parquet_types_give_plain_values(tmp_path):
    quoted = pa.array([json.dumps('Say "é"')] * 2, pa.json_())
    labels = pa.array([Decimal("1.0"), Decimal("0.0")])
    path = parquet(tmp_path, prompt=pa.array(["é".encode()] * 2), completion=quoted, label=labels)
    assert plain(path) == [row("é", 'Say "é"'), row("é", 'Say "é"', False)]
    turns = pa.array([[list(user("Q").items()), list(bot("A").items())]], pa.list_(pa.map_(pa.string(), pa.string())))
    assert trl(train(parquet(tmp_path, messages=turns, label=[True]))) == [row([user("Q")], [bot("A")])]


def test_a_short_float_at_the_threshold_is_desirable(tmp_path):
    scores = np.array([4.1, 4.09], np.float32)
    frame = pd.DataFrame({"prompt": "Q", "completion": ["A", "B"], "label": scores})
    in_rows = [row("Q", "A", scores[0]), row("Q", "B", scores[1])]
    nested = parquet(tmp_path, prompt=["Q"], completions=[["A", "B"]], scores=pa.array([scores]))
    for source in frame, datasets.Dataset.from_pandas(frame), in_rows, nested:
        assert train(source, label_threshold=4.1).desirable.tolist() == [True, False]


def test_a_cell_that_is_no_list_is_given_up_at_its_first_fault(monkeypatch):
    def counted(text):
        for match in pattern.finditer(text):
            matches.append(match)
            yield match

    matches, pattern = [], cells._TOKENS
    monkeypatch.setattr(cells, "_TOKENS", type("Counted", (), {"finditer": staticmethod(counted)}))
    cut_off = json.dumps([json.dumps([user("Q")] * 1000)])[:-9]
    assert cells.decoded(cut_off) == cut_off and len(matches) == 2
    monkeypatch.setattr(cells, "MAX_PRINTED", 50)
    assert cells.decoded("[1 -2.5 3e-05 nan]") == [1, -2.5, 3e-05, None]
    with pytest.raises(BadRow, match="limit of 50 values"):
        cells.decoded("[" + "1 " * 100 + "]")
