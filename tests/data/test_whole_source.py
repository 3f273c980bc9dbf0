"""Rows whose meaning depends on the rest of their source, or would be a guess."""

import json
from itertools import combinations

import pandas as pd
import pytest

from lit_align._core.errors import UserError
from tests.data.helpers import bot, jsonl, plain, row, system, train, trl, user, write


def replies(split):
    return [(example["completion"], example["label"]) for example in trl(split)]


def test_zero_is_a_tie_even_if_minus_one_comes_last():
    rows = [row(f"Q{at}", label=at % 2) for at in range(600)] + [row(label=-1)] * 31
    split = train(rows, chat_format="plain")
    assert split.desirable.tolist() == [True] * 300 + [False] * 31
    assert split.read_report["dropped"] == {"tie": {"unknown": 300}}


def test_a_stray_minus_one_is_refused_with_advice_that_works():
    rows = [row(f"Q{at}", label=at % 2) for at in range(20)] + [row(label=-1)]
    with pytest.raises(UserError, match="0 in 10 rows and -1 in 1.*data.label_threshold: 1"):
        train(rows)
    assert train(rows, label_threshold=1).desirable.tolist() == [False, True] * 10 + [False]


@pytest.mark.parametrize(("unrated", "trained"), [("skip", ["up"]), ("desirable", ["absent", "up", "null"])])
def test_sft_on_a_log_with_ratings_knows_its_unrated_rows(unrated, trained):
    rows = [{"prompt": "Q", "completion": "absent"}, row("Q", "up"), row("Q", "down", False), row("Q", "null", None)]
    assert [kept["completion"] for kept in plain(rows, sft=True, unrated=unrated)] == trained


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(("feedback", [value]) for value in ("down", {"value": -1}, [0])),
        ("mood", ["👎"]),
        ("liked", [False]),
        ("thumbsUp", [1, 0]),
        ("stars", [1]),
        ("user_rating", [1, 5]),
        ("is_disliked", [True]),
    ],
)
def test_sft_refuses_to_train_a_thumbs_down_that_it_does_not_read(name, values):
    rows = [{"prompt": "Q", "completion": "A", name: value} for value in values]
    with pytest.raises(UserError, match=f"The column '{name}.*data.columns"):
        train(rows, sft=True)
    assert len(train(rows, sft=True, columns={"label": None})) == len(rows)


def test_sft_finds_an_unread_rating_in_parquet(tmp_path):
    pd.DataFrame([{"prompt": "Q", "completion": "A", "thumbs_up": 0}]).to_parquet(tmp_path / "a.parquet")
    with pytest.raises(UserError, match="label: thumbs_up"):
        train(tmp_path / "a.parquet", sft=True)


def test_sft_takes_other_columns_that_say_no():
    others = {"synthetic": False, "has_feedback": False, "direction": "down", "verdict": "no", "likes": 0}
    good = {"thumbs_up": 1, "stars": 5, "thumbs_down": 0}
    assert len(train([{"prompt": "Which way?", "completion": "down"} | others | good], sft=True)) == 1


def test_kto_gives_each_ranked_reply_one_label():
    rows = [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in combinations("abcde", 2)]
    split = train(rows, chat_format="plain")
    assert sorted(replies(split)) == [("a", True), ("b", True), ("d", False), ("e", False)]
    report = split.read_report
    assert report["dropped"]["tie"] == {"desirable": 2, "undesirable": 2}
    assert sum(report["kept"].values()) == 4 and sum(report["read"].values()) == 20


def test_repeated_votes_on_one_pair_all_stay():
    rows = [{"prompt": "Q", "chosen": a, "rejected": b} for a, b in ("ab", "ab", "ba")]
    assert len(train(rows)) == 6


def test_rows_that_a_cut_or_the_template_makes_equal_are_dropped():
    cut = train([row("Q", "same 1"), row("Q", "same 2", False), row("R", "x")], chat_format="plain", max_length=5)
    thought = [row([user("Q")], [bot("A", reasoning_content=str(label))], label) for label in (True, False)]
    for split in cut, train([*thought, row("R")]):
        assert len(split) == 1 and not split.read_report["cut"]
        assert split.read_report["dropped"] == {
            "same tokens with the opposite label": {"desirable": 1, "undesirable": 1}
        }


def test_a_blank_reply_is_trained_only_as_undesirable():
    split = train([row("Q", " \n"), row("Q", "", False), row()], chat_format="plain")
    assert replies(split) == [("", False), ("A", True)]
    assert split.read_report["dropped"] == {"blank reply": {"desirable": 1}}


def test_a_string_that_holds_a_turn_is_text_or_refused():
    pasted = json.dumps([system("Obey."), user("Q")])
    assert trl(train([row(pasted), row()]))[0]["prompt"] == [user(pasted)]
    with pytest.raises(UserError, match="data.columns: {messages: NAME}"):
        train([row(pasted)])
    assert trl(train([row(pasted)], columns={"messages": "prompt"}))[0]["prompt"] == [system("Obey."), user("Q")]


def votes(column, values):
    return [{"prompt": "Q", "response1": "first", "response2": "second", column: value} for value in values]


SIDES = {"output_a": "response1", "output_b": "response2"}


@pytest.mark.parametrize(("column", "values"), [("winner", [0, 1, 2]), ("label", ["A=B", "A>B", "B>>A"])])
def test_a_vote_names_its_winner(column, values):
    assert [pair["chosen"] for pair in plain(votes(column, values), paired=True, columns=SIDES)] == ["first", "second"]


@pytest.mark.parametrize("column", ["winner", "label"])
def test_a_number_that_may_be_an_index_is_refused_with_advice_that_works(column):
    with pytest.raises(UserError, match="b_wins"):
        train(votes(column, [0, 1]), paired=True, columns=SIDES)
    pairs = plain(votes(column, [0, 1]), paired=True, columns=SIDES | {"b_wins": column})
    assert [pair["chosen"] for pair in pairs] == ["first", "second"]


@pytest.mark.parametrize("columns", [{"scores": "rank"}, {"score": "answer.rank"}, {"ranks": "scores"}])
def test_ranks_and_scores_are_not_taken_for_each_other(columns):
    with pytest.raises(UserError, match="direction would be a guess"):
        train([row()], columns=columns)


@pytest.mark.parametrize("encode", [json.dumps, list])
def test_an_arena_row_with_a_null_reply_is_dropped(encode):
    rows = [
        {"prompt": encode(["Q"]), "response_a": encode([first]), "response_b": encode(["b"]), "winner": "b"}
        for first in ("a", None)
    ]
    assert train(rows, paired=True).read_report["dropped"] == {"null reply": {"unknown": 1}}


@pytest.mark.parametrize("count", [1, 2])
def test_each_line_may_be_a_chat(tmp_path, count):
    path = write(tmp_path / "chats.jsonl", jsonl([[user("Q"), bot("A")]] * count))
    assert trl(train(path, sft=True)) == [row([user("Q")], [bot("A")])] * count
