import json
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.batch import BatchSpec
from lit_align._core.metrics_csv import read_curves
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._report import charts
from lit_align._report import page as pages
from lit_align._report.page import make_result
from tests import tiny
from tests.report.evidence import make

pytestmark = pytest.mark.usefixtures("few_resamples")


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data


def write(folder, evidence, **parts):
    pages.write(folder, result := make_result(evidence, earlier={}, **parts))
    pages.announce(folder, result)


def page_with(text, folder):
    reply = {"text": text, "stopped": False, "strange": True}
    evidence = make(judge=[1] * 8) | {
        "samples": [{"prompt": text, "before": reply, "after": reply}],
        "problems": [text],
        "phrases": {"rose": [{"text": text, "before": 0, "after": 1}], "fell": []},
    }
    splits = prepare(DataSettings(val=tiny.pairs(2)), BatchSpec(tiny.tokenizer(), paired=True, needs_kl=False))
    splits["val"].warnings = [text]
    curves = {"train/loss": np.array([[0, 0.5], [1, 0.4]])}
    write(
        folder,
        evidence,
        models=(text, text),
        splits=splits,
        settings={"model": {"policy": text, "model_kwargs": {"a": text}}},
        curves=curves,
    )
    return Page(folder)


def test_text_stays_text_and_the_page_fetches_nothing(tmp_path):
    markup = '</div><script>alert(1)</script><img src="x.png"> &amp; {{ 7 * 7 }} 日本語'
    page = page_with(markup, tmp_path / "markup")
    assert page.tags == page_with("plain", tmp_path / "plain").tags
    assert page.text.count(markup) == 10
    assert not [tag for tag, attributes in page.tags if tag == "script" or {"src", "href"} & {*attributes}]
    assert "url(" not in page.text


def test_the_verdict_comes_first_and_the_rule_is_stated(tmp_path):
    text = page_with("plain", tmp_path).text
    order = ["Better", "nothing broke", "Forecast of", "side by side", "Phrases that", "The rule", "Curves", "Settings"]
    assert sorted(order, key=text.index) == order


def test_the_tables_are_in_plain_words(tmp_path):
    spec = BatchSpec(tiny.tokenizer(), paired=False, needs_kl=False)
    rows = [*tiny.thumbs(3, 2), {"prompt": "long " * 99, "completion": "a", "label": True}]
    splits = prepare(DataSettings(val={"chat": rows}, max_length=128), spec)
    loss = {"class_path": "lit_align.losses.KTO", "init_args": {"beta": 0.1, "desirable_weight": 1.5}}
    settings = {"model": {"loss": loss, "cache_reference": True}, "run": {"steps": 9, "exported_step": 4}}
    write(tmp_path, make(), models=("a", "b"), splits=splits, settings=settings, curves={})
    text = Page(tmp_path).text
    tables = text[text.index("Validation: chat") :]
    for expected in ("5 (3 desirable, 2 undesirable)", "5 of 6 rows", "prompt too long: 1", "desirable weight: 1.5"):
        assert expected in tables
    assert "_" not in tables
    assert "the weights of step 4 of 9" in text


def test_json_is_strict_versioned_and_holds_no_token(tmp_path):
    model = {"model_kwargs": {"token": "hf_secret"}, "clip": float("inf"), "path": tmp_path}
    write(tmp_path, make(), models=("a", "b"), splits={}, settings={"model": model}, curves={})
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (report["format"], report["verdict"]) == (1, "better")
    assert not [file for file in tmp_path.iterdir() if b"hf_secret" in file.read_bytes()]


def test_curves_skip_gaps_and_a_line_cut_short(tmp_path):
    (tmp_path / "metrics.csv").write_text("train/loss,step,val/loss\n0.5,0,\nnan,1,\n,1,0.4\n0.3")
    curves = read_curves(tmp_path / "metrics.csv")
    assert (curves["train/loss"].tolist(), curves["val/loss"].tolist()) == ([[0, 0.5]], [[1, 0.4]])
    assert read_curves(tmp_path / "absent.csv") == {}


@settings(max_examples=60)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=300))
def test_any_curve_lies_inside_its_chart(values):
    (chart,) = charts.curve_charts({"train/loss": np.array([*enumerate(values)])})
    x, y = chart.series[0].points.T
    assert len(x) <= charts.MAX_POINTS
    assert ((x >= charts.LEFT) & (x <= charts.RIGHT) & (y >= charts.TOP) & (y <= charts.BOTTOM)).all()
    assert 2 <= len(chart.y_ticks) <= 5
