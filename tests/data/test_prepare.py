import pickle
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.errors import UserError
from lit_align._data.tokens.build import Builder
from lit_align._data.tokens.split import choose_partners
from tests import tiny
from tests.data.helpers import bot, jsonl, row, scored, splits, tokenizer, train, trl, user, write


def test_validation_is_held_out_by_prompt_whatever_the_order():
    rows = [row(f"Q{i % 50}", f"A{i}", i % 3 == 0) for i in range(200)]
    found, backwards = (splits(source, val_fraction=0.2, chat_format="plain") for source in (rows, rows[::-1]))
    held = {r["prompt"] for r in trl(found["val"])}
    assert len(held) == 10
    assert trl(found["val"]) == trl(backwards["val"])[::-1] == [r for r in rows if r["prompt"] in held]
    assert trl(found["train"]) == [r for r in rows if r["prompt"] not in held]


def test_a_conversation_stays_on_one_side_even_over_several_rows():
    rows = []
    for i in range(20):
        turns = [user("Hi"), bot("Hello")]  # the greeting that all share must not join them
        for step in range(3):
            turns = [*turns, user(f"{i}"), bot(f"step {step}")]
            rows.append({"messages": turns, "label": step == 1})
    found = splits(rows, val_fraction=0.25)
    topics = [{r["prompt"][2]["content"] for r in trl(split)} for split in found.values()]
    assert [len(topic) for topic in topics] == [15, 5]
    assert not topics[0] & topics[1]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from("abcde"), st.booleans()), min_size=1, max_size=9), st.floats(0, 0.99))
def test_training_keeps_every_label_and_no_row_is_lost(rows, fraction):
    found = splits([row(prompt, "A", label) for prompt, label in rows], val_fraction=fraction)
    assert set(found["train"].desirable) == {label for _, label in rows}
    assert sum(map(len, found.values())) == len(rows) and all(map(len, found.values()))


def test_which_splits_there_are():
    rows = tiny.thumbs(10, 10)
    assert list(splits([row()], val_fraction=0.9)) == list(splits(rows)) == ["train"]
    assert list(splits(None, test=rows, val_fraction=0.1)) == ["test"]
    found = splits(rows, val=[row([user(rows[0]["prompt"])]), row()], val_fraction=0.1)
    assert (len(found["train"]), len(found["val"])) == (20, 2)
    assert splits(rows, val=[rows[0], row()])["val"].trained_on.tolist() == [True, False]


@pytest.mark.parametrize("wrong", [{"val_fraction": 1}, {"max_length": 1}, {"chat_format": "x"}, {"val": {"a": 1}}])
def test_wrong_settings_are_named(wrong):
    with pytest.raises(UserError, match=f"data.{next(iter(wrong))} must"):
        splits([row()], **wrong)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_partners_come_from_another_prompt(groups):
    partners = choose_partners(np.array(groups))
    if len(set(groups)) == 1:
        assert partners is None
        return
    assert all(groups[partner] != group for partner, group in zip(partners, groups, strict=True))
    if 2 * max(map(groups.count, groups)) <= len(groups):
        assert sorted(partners) == list(range(len(groups)))


def test_a_partner_is_from_the_same_split_and_is_cut_to_fit():
    rows = [row(letter * (i + 1), letter * 8, i % 2) for i, letter in enumerate("abcdefgh")]
    for split in splits(rows, val_fraction=0.5, max_length=10, chat_format="plain").values():
        letters = {r["prompt"][0] for r in trl(split)}
        for prepared in split:
            assert scored(prepared.partner)[0][0] in letters - {tokenizer().decode(prepared.prompt.ids[0])}
            assert len(prepared.prompt) + len(prepared.partner.ids) <= 10
    assert train([row(), row("Q", "B")])[0].partner is None
    assert train(tiny.pairs(3), paired=True)[0].partner is None


def test_a_split_pickles_without_its_tokens():
    split = train([row(f"{i}", "long " * 100) for i in range(50)])
    fingerprint, saved = split.fingerprint, pickle.dumps(split)
    copy = pickle.loads(saved)
    assert len(saved) < 3000
    assert copy.fingerprint == fingerprint
    assert copy[7].partner.ids.tolist() == split[7].partner.ids.tolist()


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """Each time that a source is tokenized, into an empty cache."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    calls, build = [], Builder.build
    monkeypatch.setattr(Builder, "build", lambda *args: calls.append(1) or build(*args))
    return calls


def test_the_cache_follows_the_content_and_keeps_the_warnings(builds, tmp_path, capsys):
    text = jsonl(tiny.thumbs(2, 2)) + "oops\n"
    first, moved = (train(write(tmp_path / name, text), skip_bad_rows=True) for name in ("a.jsonl", "b.jsonl"))
    assert len(builds) == 1
    assert first.fingerprint == moved.fingerprint
    assert moved[0].source.endswith("b.jsonl:1")
    assert "b.jsonl:5" in moved.warnings[1]
    assert capsys.readouterr() == ("", "")
    with pytest.raises(UserError, match="a.jsonl:5"):
        train(tmp_path / "a.jsonl")


@pytest.mark.parametrize("kind", ["file", "list", "dataset"])
def test_a_changed_row_is_never_served_from_the_cache(builds, tmp_path, kind):
    make = {"file": lambda rows: write(tmp_path / "a.jsonl", jsonl(rows)), "list": list}
    for reply in "ABA":
        source = make.get(kind, datasets.Dataset.from_list)([row("Q", reply)])
        assert train(source).example(0).completions == ([bot(reply)],)
    assert len(builds) == (3 if kind == "file" else 2)  # a file's new content supersedes its old entry


def test_every_setting_that_changes_a_row_changes_the_cache_and_the_fingerprint(builds):
    rows = [row("Q", "red cat") | {"other": "B"}, row("R", "A", 0) | {"other": "C"}]
    grown, other_end = tiny.tokenizer(), tiny.tokenizer()
    grown.add_tokens(["cat"])
    other_end.eos_token = "<pad>"
    changes = [
        {},
        {"tok": grown},
        {"tok": tokenizer("S" + tiny.CHATML)},
        {"max_length": 24},
        {"max_positions": 25},
        {"chat_format": "plain"},
        {"chat_format": "plain", "tok": other_end},
        {"columns": {"completion": "other"}},
        {"label_threshold": 0},
    ]
    assert len({train(rows, **change).fingerprint for change in changes}) == len(builds) == len(changes)


@pytest.mark.parametrize("suffix", [".arrow", ".json"])
@pytest.mark.parametrize("damage", ["cut", "zeroed", "removed"])
def test_a_damaged_cache_is_rebuilt(builds, suffix, damage):
    split = train(tiny.thumbs(3, 3))
    expected, path = (split.fingerprint, trl(split)), split.table.paths[0].with_suffix(suffix)
    content = path.read_bytes()
    half = len(content) // 2
    path.unlink()
    if damage != "removed":
        path.write_bytes(content[:half] + (b"" if damage == "cut" else bytes(len(content) - half)))
    split = train(tiny.thumbs(3, 3))
    assert (split.fingerprint, trl(split)) == expected
    assert len(builds) == 2


def test_a_failed_build_leaves_no_cache(builds, tmp_path):
    with pytest.raises(UserError):
        train([row(), 7])
    assert {path.suffix for path in (tmp_path / "cache").rglob("*.*")} <= {".lock"}


def test_of_several_callers_one_builds(builds):
    rows = tiny.thumbs(1100, 1100)  # more than one chunk
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: train(rows, chat_format="plain"), range(3)))
    assert len(builds) == 1
    assert [split.example(2199).to_trl() for split in found] == [rows[-1]] * 3


def test_a_fraction_of_0_turns_a_configured_hold_out_off():
    rows = [row(f"Q{n}") | {"user": n % 5, "day": f"2026-01-0{n % 9 + 1}"} for n in range(20)]
    found = splits(rows, val_fraction=0, hold_out_by="user", hold_out_latest="day")
    assert list(found) == ["train"] and len(found["train"]) == 20
