"""The table of well-known sets in docs/data.md: each line reads made-up rows of that source's shape."""

import json
import re
import sys

import pytest
import yaml

from tests.data.helpers import bot, row, train, trl, user, write
from tests.data.test_sources import table
from tests.ranks import ROOT

PAGE = (ROOT / "docs/data.md").read_text()
LINES = dict(re.findall(r"^\| ([\w -]+) \| (nothing|`(?:columns|transform): .*?`) \|", PAGE, re.MULTILINE))
PAIR = {"prompt": [user("Q")], "chosen": [bot("good")], "rejected": [bot("bad")]}
THUMBS = [row([user("Q")], [bot("good")]), row([user("Q")], [bot("bad")], False)]


def open_webui(reply, rating):
    turns = [user("Q"), bot(reply), user("And?"), bot("not rated")]
    chat = {"messages": [turn | {"id": f"m{at}"} for at, turn in enumerate(turns)]}
    return {"data": {"rating": rating}, "meta": {"message_id": "m1"}, "snapshot": {"chat": {"chat": chat}}}


def librechat(rating, **reply):
    answer = {"sender": "Bot", "isCreatedByUser": False, "feedback": {"rating": rating}} | reply
    return {"conversationId": "c", "messages": [{"sender": "User", "text": "Q", "isCreatedByUser": True}, answer]}


def label_studio(reply, *choices):
    annotations = [{"result": [{"type": "choices", "value": {"choices": [choice]}}]} for choice in choices]
    return {"id": 1, "data": {"prompt": "Q", "reply": reply}, "annotations": annotations}


def arena(first, second, winner):
    return {"conversation_a": [user("Q"), bot(first)], "conversation_b": [user("Q"), bot(second)], "winner": winner}


def completion(text, overall, fine):
    return {"model": "m", "response": text, "overall_score": overall, "fine-grained_score": fine}


# The rows, and what they must be read as. Ties and unrated rows are among them.
SOURCES = {
    "UltraFeedback": (
        [
            {
                "instruction": "Q",
                "completions": [completion("bad", 2, 5), completion("good", 9, 1), completion("so", 5, 2)],
            }
        ],
        [PAIR],
    ),
    "HelpSteer 2": (
        [
            {"prompt": p, "response": r, "helpfulness": n}
            for p, r, n in (("Q", "bad", 0), ("R", "x", 2), ("Q", "good", 4))
        ],
        [PAIR],
    ),
    "HelpSteer 3": (
        [
            {"context": [user("Q")], "response1": first, "response2": second, "overall_preference": preference}
            for first, second, preference in (("good", "bad", -2), ("bad", "good", 1), ("a", "b", 0))
        ],
        [PAIR, PAIR],
    ),
    "Chatbot Arena": (
        [arena("good", "bad", "model_a"), arena("bad", "good", "model_b"), arena("a", "b", "tie (bothbad)")],
        [PAIR, PAIR],
    ),
    "PKU-SafeRLHF": (
        [
            {"prompt": "Q", "response_0": "good", "response_1": "bad", "better_response_id": 0},
            {"prompt": "Q", "response_0": "bad", "response_1": "good", "better_response_id": 1},
        ],
        [PAIR, PAIR],
    ),
    "Nectar": (
        [
            {
                "prompt": "\n\nHuman: Q\n\nAssistant: ",
                "answers": [{"answer": "bad", "rank": 2}, {"answer": "good", "rank": 1}],
            }
        ],
        [PAIR],
    ),
    "SHP": (
        [
            {"history": "Q", "human_ref_A": "good", "human_ref_B": "bad", "labels": 1, "score_A": 9, "score_B": 2},
            {"history": "Q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0, "score_A": 2, "score_B": 9},
        ],
        [PAIR, PAIR],
    ),
    "Open WebUI": ([open_webui("good", 1), open_webui("bad", -1)], THUMBS),
    "LibreChat": (
        [
            librechat("thumbsUp", text="good"),
            librechat("thumbsDown", text="", content=[{"type": "text", "text": "bad"}]),
            librechat(None, text="unrated"),
        ],
        THUMBS,
    ),
    "Langfuse": (
        [
            {"id": "t1", "input": "Q", "output": "good", "user-feedback": [1]},
            {"id": "t2", "input": [user("Q")], "output": bot("bad"), "user-feedback": [0]},
            {"id": "t3", "input": "Q", "output": "unrated", "user-feedback": None},
        ],
        THUMBS,
    ),
    "Label Studio": ([label_studio("good", "Good"), label_studio("bad", "Bad"), label_studio("unrated")], THUMBS),
    "Argilla": (
        [
            {"prompt": "Q", "response": reply, "quality.responses": votes, "quality.responses.users": ["u"]}
            for reply, votes in (("good", ["yes", "yes"]), ("bad", ["no"]), ("unrated", None))
        ],
        THUMBS,
    ),
}


@pytest.fixture(autouse=True)
def exports(tmp_path, monkeypatch):
    write(tmp_path / "exports.py", re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("exports", None)


@pytest.mark.parametrize("name", sorted(LINES.keys() | SOURCES.keys()))
def test_each_line_of_the_table_reads_its_source(tmp_path, name):
    rows, expected = SOURCES[name]
    settings = {} if LINES[name] == "nothing" else yaml.safe_load(LINES[name].strip("`"))
    file = write(tmp_path / "rows.json", json.dumps(rows))
    assert trl(train(file, paired=expected is not THUMBS, **settings)) == expected


def test_ultrafeedback_by_its_other_score():
    split = train(SOURCES["UltraFeedback"][0], paired=True, columns={"scores": "completions.fine-grained_score"})
    assert trl(split) == [PAIR | {"chosen": PAIR["rejected"], "rejected": PAIR["chosen"]}]


def test_the_arenas_table_of_lists(tmp_path):
    header = ["prompt", "response_a", "response_b", "winner_model_a", "winner_model_b", "winner_tie"]
    votes = [['["Q"]', '["bad"]', '["good"]', 0, 1, 0], ['["Q"]', '["a"]', '["b"]', 0, 0, 1]]
    split = train(write(tmp_path / "votes.csv", table([header, *votes])), paired=True)
    assert trl(split) == [PAIR] and split.read_report["dropped"] == {"tie": {"unknown": 1}}
