"""Retries and edits as labels."""

import pytest

from lit_align._core.errors import UserError
from lit_align._rater.thumbs import thumbs_of
from tests.data.helpers import bot, tokenizer, train, trl, user, with_tools
from tests.data.test_conversations import linked
from tests.data.test_templates import calls, result

BOTH = ["retry", "edit"]


def retried(first=None, second=None, *, goes_on_from="b"):
    turns = [("q", None, user("Q")), ("a", "q", bot("one", **first or {})), ("b", "q", bot("two", **second or {}))]
    return {"messages": linked(*turns, *([("r", goes_on_from, user("R"))] if goes_on_from else []))}


def labels(*rows, signals=BOTH, **settings):
    rated = {"messages": [user("Other"), bot("rated", rating=1)]}
    examples = trl(train([*rows, rated], signals=signals, **settings))[:-1]
    return sorted((example["completion"][-1]["content"], example["label"]) for example in examples)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (retried(), [("one", False), ("two", True)]),
        (retried(goes_on_from="a"), [("one", True), ("two", False)]),
        (retried(goes_on_from=None), [("one", False)]),
        ({"messages": retried(goes_on_from=None)["messages"][::-1]}, [("one", False)]),
        (retried({"createdAt": 10}, {"createdAt": 9}, goes_on_from=None), [("two", False)]),
        (retried({"rating": "up"}, {"rating": "tie"}), [("one", True)]),
        (retried({"weight": 0}), []),
        (retried(None, {"edited_content": "mine"}), [("mine", True), ("one", False), ("two", False)]),
        ({"messages": [user("Q"), bot("one", editedText="mine")]}, [("mine", True), ("one", False)]),
        ({"messages": [user("Q"), bot("mine", originalContent="one")]}, [("mine", True), ("one", False)]),
        ({"messages": [user("Q"), bot("one", edited_content="mine", rating=1)]}, [("one", True)]),
        ({"messages": [user("Q"), bot("one", edited_content="mine", rating=0)]}, [("mine", True), ("one", False)]),
        ({"messages": [user("Q"), bot("one", edited_content="mine")], "label": True}, [("one", True)]),
        ({"messages": [user("Q"), bot("one", edited_content="one ", edited=True)]}, []),
    ],
)
def test_what_a_user_did_gives_these_labels(row, expected):
    assert labels(row) == expected


def test_each_signal_counts_only_where_it_is_asked_for():
    row = retried(None, {"edited_content": "mine"})
    assert labels(row, signals=None) == []
    assert labels(row, signals=["retry"]) == [("one", False), ("two", True)]
    assert labels(row, signals=["edit"]) == [("mine", True), ("two", False)]
    with pytest.raises(UserError, match="data.signals"):
        labels(row, signals=["retries"])


def test_signals_make_pairs_of_whole_exchanges():
    turns = [("q", None, user("Q")), ("c", "q", calls("Hull")), ("t", "c", result("noon")), ("a", "t", bot("one"))]
    row = {"messages": linked(*turns, ("b", "q", bot("two")), ("r", "b", user("R")))}
    edited = {"messages": [user("E"), bot("one", edited_content="mine")]}
    retry, edit = trl(train([row, edited], signals=BOTH, paired=True, tok=with_tools()))
    assert (retry["prompt"], retry["chosen"], len(retry["rejected"])) == ([user("Q")], [bot("two")], 3)
    assert edit == {"prompt": [user("E")], "chosen": [bot("mine")], "rejected": [bot("one")]}


def test_signals_are_counted_beside_the_ratings_though_they_are_not_used():
    rows = [retried({"rating": 0}, {"rating": 0}), retried({"edited_content": "mine"})]
    counts = {"replies": 4, "rated": 2, "retry": 2, "retry agrees": 1, "retry disagrees": 1, "edit": 1}
    assert train(rows).read_report["turns"] == counts


@pytest.mark.parametrize("paired", [False, True])
def test_the_rater_learns_only_from_what_the_model_wrote(paired):
    rows = [retried(), {"messages": [user("E"), bot("three", edited_content="mine")]}]
    thumbs = thumbs_of([train(rows, signals=BOTH, paired=paired)], model=None, rows=8)
    texts = [tokenizer().decode(reply.ids, skip_special_tokens=True).strip() for _, reply in thumbs.requests]
    assert dict(zip(texts, thumbs.liked, strict=True)) == {"one": False, "two": True, "three": False}
