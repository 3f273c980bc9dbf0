import json
from pathlib import Path

import numpy as np
import pytest

from lit_align._core.errors import UserError
from lit_align._data.formats.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_TURNS
from tests.data.helpers import bot, plain, row, system, tokenizer, train, trl, user, with_tools

Q, GOOD, BAD = user("Q"), bot("good"), bot("bad")
HUMAN = {"from": "human", "value": "Q"}


def gpt(text):
    return {"from": "gpt", "value": text}


def blocks(turn, key):
    return turn | {"content": [{"type": "text", key: letter} for letter in turn["content"]]}


SINGLES = [
    ("TRL plain", row("Q", "bad", False)),
    ("TRL plain", {" Prompt ": "Q", "RESPONSE": "bad", "Rating": -1, "id": 7}),
    ("TRL plain", row("Q", [BAD], False)),
    ("TRL conversational", row([Q], [BAD], False)),
    ("TRL conversational", row([Q], "bad", False)),
    ("TRL conversational", row(np.array([Q]), np.array([BAD]), np.False_)),
    ("messages", {"messages": [Q, BAD], "label": False}),
    ("messages", {"messages": [Q, BAD, user("thanks")], "label": False}),
    ("messages", {"messages": [Q, BAD], "response": "bad", "label": False}),
    ("messages", {"messages": [blocks(Q, "text"), blocks(BAD, "value")], "label": False}),
    ("ShareGPT", {"conversations": [HUMAN, gpt("bad")], "kto_tag": False}),
    ("Alpaca", {"instruction": "Q", "input": "", "output": "bad", "kto_tag": False}),
    ("HALOs", {"prompt": [Q], "output": [BAD], "label": 0, "reward": 0.0, "type": "binary_feedback"}),
    ("rated turns", {"messages": [Q, BAD | {"rating": "down"}]}),
    ("transcript", {"messages": "\n\nHuman: Q\n\nAssistant: bad", "label": "no"}),
]
PAIRS = [
    ("TRL plain", {"prompt": "Q", "chosen": "good", "rejected": "bad"}),
    ("TRL conversational", {"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}),
    ("TRL conversational", {"prompt": [Q], "chosen": [Q, GOOD], "rejected": [Q, BAD]}),
    ("TRL implicit", {"chosen": [Q, GOOD], "rejected": [Q, BAD]}),
    ("TRL implicit", {"chosen_messages": [Q, blocks(GOOD, "value")], "rejected_messages": [Q, BAD]}),
    ("TRL plain", {"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]}),
    ("ShareGPT", {"conversations": [HUMAN], "chosen": gpt("good"), "rejected": gpt("bad")}),
    ("Alpaca", {"instruction": "Q", "input": "", "output": "other", "chosen": "good", "rejected": "bad"}),
    ("HALOs", {"prompt": [Q], "output_A": [GOOD], "output_B": [BAD], "label": 1}),
    ("HALOs", {"prompt": [Q], "output_A": [BAD], "output_B": [GOOD], "label": 0, "reward_A": 0, "reward_B": 3}),
    ("OpenAI", {"input": {"messages": [Q], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}),
    ("transcript", {"chosen": "\n\nHuman: Q\n\nAssistant: good", "rejected": "\n\nHuman: Q\n\nAssistant: bad"}),
    ("TRL plain", {"prompt": "Human: Q\n\nAssistant:", "chosen": " good", "rejected": " bad"}),
]


@pytest.mark.parametrize(("name", "record"), SINGLES)
def test_every_unpaired_format_gives_the_same_example(name, record):
    split = train([record])
    assert trl(split) == [row([Q], [BAD], False)]
    assert name in split.read_report["format"]


@pytest.mark.parametrize(("name", "record"), PAIRS)
def test_every_paired_format_gives_the_same_pair(name, record):
    split = train([record], paired=True)
    assert trl(split) == [{"prompt": [Q], "chosen": [GOOD], "rejected": [BAD]}]
    assert name in split.read_report["format"]


def test_pairs_are_split_for_an_unpaired_loss():
    split = train([{"prompt": p, "chosen": "good", "rejected": "bad"} for p in "PQ"], chat_format="plain")
    assert trl(split) == [row("P", "good"), row("P", "bad", False), row("Q", "good"), row("Q", "bad", False)]
    assert split.origin(3) == {"file": "data.train", "line": 2, "record": 1, "side": "rejected"}


def test_unpaired_rows_for_a_paired_loss_point_to_kto():
    with pytest.raises(UserError, match=r"data.train:1: .*needs pairs.*KTO"):
        train([row()], paired=True, skip_bad_rows=True)


def test_a_chat_log_gives_one_example_for_each_rated_turn():
    log = [Q, bot("a", rating=1), user("R"), bot("b", rating=None), user("S"), bot("c", label="👎")]
    split = train([{"messages": [Q, GOOD]}, {"messages": log}])
    assert trl(split) == [row([Q], [bot("a")]), row([Q, bot("a"), user("R"), bot("b"), user("S")], [bot("c")], False)]
    assert split.origin(1) == {"file": "data.train", "line": 2, "record": 1, "turn": 5}
    assert split.read_report["dropped"] == {"unrated": {"unknown": 1}}


def test_alpaca_joins_system_history_and_input():
    record = {"system": "S", "history": [["H", "h"]], "instruction": "Q", "input": "I", "output": "A", "kto_tag": 1}
    assert trl(train([record])) == [row([system("S"), user("H"), bot("h"), user("Q\nI")], [bot("A")])]
    assert plain([record | {"history": []}]) == [row("S\n\nQ\nI", "A")]


def test_sharegpt_function_calls_become_tool_calls():
    call = {"name": "add", "arguments": {"a": 1}}
    turns = [HUMAN, {"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": "2"}]
    record = {"conversations": turns, "chosen": gpt("good"), "rejected": gpt("bad"), "tools": '[{"name": "add"}]'}
    with pytest.raises(UserError, match="leaves out tools"):
        train([record], paired=True)
    split = train([record], paired=True, tok=with_tools())
    called = bot("", tool_calls=[{"type": "function", "function": call}])
    assert trl(split)[0]["prompt"] == [Q, called, {"role": "tool", "content": "2"}]
    assert trl(split)[0]["tools"] == [{"name": "add"}]


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [
        ("Human: Hi\n\nAssistant: The cat", "Human: Hi\n\nAssistant: The car", "Human: Hi\n\nAssistant:"),
        ("The sky is blue", "The sky is black", "The sky is"),
        ("It is not", "It is", "It is"),
        ("问：雪是什么颜色？答：白色。", "问：雪是什么颜色？答：黑色。", "问：雪是什么颜色？答："),
        ("用 Python 打印该用什么？用print。", "用 Python 打印该用什么？用不了。", "用 Python 打印该用什么？"),
        ("雪是白的", "雪是黑的", "雪是"),
        ("It is", "It isn't", "It"),
    ],
)
def test_an_implicit_prompt_ends_at_a_turn_or_a_word(chosen, rejected, prompt):
    (pair,) = plain([{"chosen": chosen, "rejected": rejected}], paired=True)
    assert pair == {"prompt": prompt, "chosen": chosen[len(prompt) :], "rejected": rejected[len(prompt) :]}


def test_text_that_looks_like_turns_stays_text():
    rows = [row('[{"from": "Ann", "to": "Bo"}]', json.dumps([GOOD]))]
    assert plain(rows) == rows


def test_the_rule_for_plain_prompts_is_told_and_can_be_overridden():
    assert "chat_format: plain" in train([row()]).notes[1]
    assert tokenizer().decode(train([row()], chat_format="plain")[0].prompt.ids) == "Q"
    assert trl(train([row()], tok=tokenizer(None))) == [row()]
    for rows, rule in ([row()], "chat"), ([row([Q], [GOOD])], "auto"):
        with pytest.raises(UserError, match="model.chat_template"):
            train(rows, tok=tokenizer(None), chat_format=rule)


def test_columns_map_other_names():
    rows = [{"Question": "Q", "answer": "A", "vote": "up", "prompt": "other", "chosen": "x", "system": "iOS"}]
    names = {"prompt": "question", "completion": "answer", "label": "vote", "system": None}
    assert plain(rows, columns=names) == [row()]
    for columns, message in [
        (names | {"system": "sytem"}, "'sytem', which no row has. Did you mean system?"),
        ({"query": "prompt"}, "has the key 'query'"),
        (names | {"prompt": "query"}, "names 'query', and the columns are 'Question'"),
        (names | {"label": "thumb"}, "unrated: 1.*'vote'.*data.columns"),
    ]:
        with pytest.raises(UserError, match=message):
            train(rows, columns=columns)


def test_labels_are_read_by_meaning():
    good = [True, 1, 1.0, "1", "+1", " TRUE ", "Yes", "up", "Thumbs_Up", "good", "like", "👍", "👍🏽"]
    bad = [False, -1, "-1", "\N{MINUS SIGN}1", "false", "No", "down", "bad", "dislike", "👎\ufe0f"]
    split = train([row(label=label) for label in [*good, *bad, None, "", float("nan"), "n/a", "Tie", 0, 0.0, "0,0"]])
    assert split.desirable.tolist() == [True] * len(good) + [False] * len(bad)
    assert split.read_report["dropped"] == {"unrated": {"unknown": 4}, "tie": {"unknown": 4}}
    assert train([row(label=label) for label in (1, 0, "0,0")]).desirable.tolist() == [True, False, False]


def test_scores_need_a_threshold_even_when_bad_rows_are_skipped():
    rows = [row(label=score) for score in (1, 3.5, "4", 5)]
    with pytest.raises(UserError, match=r"data.train:2: .*3\.5.*data.label_threshold"):
        train(rows, skip_bad_rows=True)
    assert train(rows, label_threshold=4).desirable.tolist() == [False, False, True, True]


def test_ties_are_counted():
    sides = {"prompt": "Q", "output_A": "a", "output_B": "b"}
    ties = [sides | {"label": 0.5}, sides | {"label": "tie"}, sides | {"label": 0, "reward_A": 2, "reward_B": 2}]
    split = train([*ties, {"chosen": [Q, GOOD], "rejected": [Q, GOOD]}, sides | {"label": "B"}], paired=True)
    assert split.read_report["dropped"] == {"tie": {"unknown": 3, "pair": 1}}
    assert trl(split)[0]["chosen"] == [bot("b")]


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (7, "named columns"),
        ({"question": "Q", "answer": "A"}, "no completion.*'question', 'answer'.*data.columns"),
        ({"query": "Q", "chosen": "yes", "rejected": "no"}, "no prompt"),
        ({"prompt": "Q", "chosen": "A"}, "no rejected"),
        (row(completion=None), r"'completion' \(null\)"),
        (row(completion=[]), "no reply"),
        (row(completion=True), "expected text"),
        (row(label="maybe"), "label 'maybe'"),
        (row() | {"Label": False}, "two columns"),
        (row(completion="half \ud83d"), "not valid Unicode"),
        (row([{"role": "narrator", "content": "Q"}]), "role"),
        ({"messages": [Q], "label": True}, "no reply"),
        ({"chosen": [Q, GOOD], "rejected": [user("R"), BAD]}, "no common prompt"),
        (row(completion="a" * MAX_CHARACTERS), "4,000,000 characters"),
        (row() | {"tools": nested(MAX_DEPTH + 1)}, "64 levels"),
        (row([Q] * (MAX_TURNS + 1)), "4,000 turns"),
    ],
)
def test_a_malformed_row_is_named_or_skipped(record, cause):
    with pytest.raises(UserError, match=f"data.train:2: .*{cause}.*skip_bad_rows"):
        train([row(), record])
    split = train([row(), record, row("R")], skip_bad_rows=True)
    assert [split.origin(i)["record"] for i in range(len(split))] == [0, 2]
    assert split.read_report["dropped"] == {"malformed": {"unknown": 1}}
    assert "skipped data.train:2" in split.warnings[1]


def test_every_row_in_the_manual_is_read_as_it_says():
    manual = (Path(__file__).parents[2] / "docs" / "data.md").read_text(encoding="utf-8")
    records = [json.loads(line) for line in manual.splitlines() if line.startswith('{"')]
    good, bad = row([user("Hi")], [bot("Hello!")]), row([user("Hi")], [bot("What.")], False)
    assert trl(train(records[:-1])) == [good] * 6 + [good, bad] * 12
    assert trl(train(records[-1:], label_threshold=3)) == [good]
