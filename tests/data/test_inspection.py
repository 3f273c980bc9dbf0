import json
import random
import shlex

import pytest
from sklearn.metrics import roc_auc_score

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._data import inspection
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from tests import tiny
from tests.data.helpers import bot, jsonl, row, tokenizer, train, user, write
from tests.ranks import run_arguments

ROWS = [
    row("Q", "a" * 30),
    row("Q", "a" * 30),
    row("Q", "a" * 30, False),
    row("R", "b" * 50),
    row("S", "c" * 20, False),
]


@pytest.fixture
def inspect():
    def run(source, *, paired=False, as_json=False, dump=None, **settings):
        spec = BatchSpec(tokenizer(), paired, not paired)
        splits = prepare(DataSettings(source, **{"val_fraction": 0} | settings), spec)
        found = inspection.Inspection(splits, spec, None, held_out="val" not in settings)
        if dump:
            inspection.dump(splits, str(dump))
        return found["splits"]["train"] if as_json else str(found)

    return run


def test_the_figures(inspect):
    report = inspect(ROWS, as_json=True, chat_format="plain")
    assert report["rows"] == {"desirable": 3, "undesirable": 2}
    assert (report["prompts"], report["duplicates"], report["contradictions"]) == (3, 1, 3)
    assert report["lengths"]["reply"] == {"min": 21, "p50": 31, "p90": 51, "p99": 51, "max": 51}
    expected = roc_auc_score([r["label"] for r in ROWS], [len(r["completion"]) for r in ROWS])
    assert report["length_auroc"] == pytest.approx(expected)
    assert inspect([row()], as_json=True)["length_auroc"] is None


def test_the_figures_of_pairs(inspect):
    sides = [("long", "s"), ("long", "s"), ("s", "long"), ("a", "b")]
    report = inspect([{"prompt": "Q", "chosen": a, "rejected": b} for a, b in sides], paired=True, as_json=True)
    assert (report["duplicates"], report["contradictions"], report["longer_wins"]) == (1, 3, 2.5 / 4)
    assert report["examples"][0]["replies"]["rejected"][0] == {"text": "s<|im_end|>", "scored": True}


def test_the_text(inspect):
    rows = [row("Q", "\x1b[2J"), *ROWS, row(label=None), row("long" * 20, "A", False), 7]
    printed = " ".join(inspect(rows, max_length=60, skip_bad_rows=True).split())
    for part in [
        "format TRL plain rows with labels",
        "read 9 (4 desirable, 3 undesirable, 2 unknown)",
        "kept 6 (4 desirable, 2 undesirable)",
        "reply cut 1 (1 desirable)",
        "dropped 3 (1 undesirable, 2 unknown)",
        "prompt too long 1 (1 undesirable)",
        "data.train:9: expected a row",
        r"<|im_start|>assistant\n desirable [[\x1b[2J<|im_end|>]]\n",
        "undesirable [[aaa",
    ]:
        assert part in printed
    assert "2 of 20 rows held out" in inspect(tiny.thumbs(10, 10), val_fraction=0.1)


def test_the_dump_is_uncut_and_reads_back_the_same(inspect, tmp_path):
    dump = tmp_path / "out" / "dump.jsonl"
    inspect([row(label=None), *ROWS], dump=str(dump), max_length=30)
    expected = [row([user(r["prompt"])], [bot(r["completion"])], r["label"]) for r in ROWS]
    assert [json.loads(line) for line in dump.read_text().splitlines()] == expected
    assert train(dump).fingerprint == train(ROWS).fingerprint


def test_the_dump_does_not_write_over_the_data(inspect, tmp_path):
    file = write(tmp_path / "a.jsonl", jsonl(ROWS))
    with pytest.raises(UserError, match="would write over"):
        inspect(file, dump=file)
    assert (tmp_path / "a.jsonl").read_text() == jsonl(ROWS)


@pytest.mark.parametrize("follows_topic", [True, False])
def test_thumbs_that_follow_the_prompt_are_told(inspect, follows_topic):
    rng = random.Random(0)
    topics = [rng.choice(["zzz", "www"]) for _ in range(300)]
    rows = [row(f"{topic} {at}", "A", rng.random() < 0.5) | {"topic": topic} for at, topic in enumerate(topics)]
    if follows_topic:
        rows = [each | {"label": (each["topic"] == "zzz") == (rng.random() < 0.8)} for each in rows]
    report = inspect([*rows, *[row(label=None)] * 100], as_json=True, slice_by="topic")
    by_topic = roc_auc_score([each["label"] for each in rows], [topic == "zzz" for topic in topics])
    assert report["prompt_auroc"] == pytest.approx(by_topic, abs=0.08)
    of_zzz = [each["label"] for each in rows if each["topic"] == "zzz"]
    assert report["slices"]["zzz"] == {"rows": len(of_zzz), "desirable": pytest.approx(sum(of_zzz) / len(of_zzz))}
    assert report["account"]["turns"] == {"replies": 400, "rated": 300}


def test_inspect_tells_of_retries_and_ends_with_the_next_command(llama, tmp_path):
    def chat(number):
        tries = [bot("A", id=2, parent_id=1, rating=number < 4), bot("B", id=3, parent_id=1)]
        return {"messages": [user(f"Q{number}") | {"id": 1}, *tries]}

    file = write(tmp_path / "my log.jsonl", jsonl(map(chat, range(20))))
    flags = ["--model.policy", llama, "--data.train", str(file), "--model.model_kwargs"]
    printed = run_arguments(tmp_path, ["inspect", *flags, "{token: hush}", f"--dump={tmp_path}/dump.jsonl"]).printed
    assert "20 of 40 replies (50.0%)" in printed
    assert "20; they agree with 16 of the 20 thumbs on the same replies (80%)" in printed
    assert shlex.split(printed.splitlines()[-1]) == ["lit-align", "fit", *flags, "SECRET", "--data.signals", "[retry]"]
