"""A turn is read in full, whatever its dialect, or its row is dropped and counted."""

import csv
import json

import pytest

from lit_align._core.errors import UserError
from tests.data.helpers import bot, row, system, train, trl, user, with_tools

PORT = {"port": "Hull"}
CALL = {"type": "function", "function": {"name": "tide", "arguments": PORT}}
AS_TEXT = {"name": "tide", "arguments": json.dumps(PORT)}


def log(*turns, **columns):
    return {"messages": list(turns)} | columns


def read(*rows, **settings):
    return trl(train(list(rows), tok=with_tools(), **settings))


@pytest.mark.parametrize(
    "keys",
    [
        *({"tool_calls": [{"name": "tide", name: PORT, "type": "tool_call"}]} for name in ("args", "input", "params")),
        {"toolCalls": [{"toolName": "tide", "args": PORT}]},
        {"function_call": AS_TEXT},
        {"additional_kwargs": {"function_call": AS_TEXT, "refusal": None}},
        {"tool_calls": [], "additional_kwargs": {"tool_calls": [{"function": AS_TEXT}]}},
        {"tool_calls": [{"name": "tide", "args": PORT}], "additional_kwargs": {"tool_calls": [{"function": AS_TEXT}]}},
    ],
)
def test_a_call_keeps_its_arguments(keys):
    assert read(row([user("Q")], [bot(None, **keys)])) == [row([user("Q")], [bot("", tool_calls=[CALL])])]


def test_a_listed_reply_keeps_its_call_and_older_files_their_functions():
    replies = [{"content": "", "function_call": AS_TEXT, "score": 1}, {"content": "A", "score": 0}]
    [pair] = read(log(user("Q"), completions=replies, functions=[{"name": "tide"}]), paired=True)
    assert pair["chosen"] == [bot("", tool_calls=[CALL])]
    assert pair["tools"] == [{"type": "function", "function": {"name": "tide"}}]


@pytest.mark.parametrize(
    "keys",
    [
        {"files": [{"type": "file", "id": "f1"}]},
        {"attachments": ["times.pdf"]},
        {"file_ids": ["f1"]},
        {"sources": [{"document": ["Nine"]}]},
        {"tool_results": [{"value": 6}]},
        {"channel": "analysis"},
        {"userContext": "Ann"},
        {"scratch": {"a": ["The ferry leaves at nine."]}},
        {"extra": "渡轮九点出发"},
        {"metadata": {"attachments": [{"name": "times.pdf"}]}},
        {"additional_kwargs": {"audio": {"id": "a1"}}},
        {"tool_calls": [{"name": "tide", "payload": PORT}]},
        {"content": [{"type": "text", "text": "A"}, {"type": "hologram"}]},
        {"content": [{"type": "text", "text": "A", "citations": [{"cited_text": "Nine"}]}]},
    ],
)
@pytest.mark.parametrize("at", [0, 1])
def test_content_that_is_not_read_drops_its_row(keys, at):
    turns = [user("Q"), bot("A")]
    turns[at] |= keys
    split = train([log(*turns, label=False), row()], tok=with_tools())
    [(reason, counts)] = split.read_report["dropped"].items()
    assert len(split) == 1 and reason.startswith("unread") and counts == {"undesirable": 1}


def test_metadata_stops_nothing():
    keys = {"id": "m 1 2", "createdAt": "2 Jan 2026, 10:00", "model": "Our Big Model", "mood": "calm", "files": []}
    keys |= {"usage": {"output_tokens": 3}, "finish_reason": "stop", "context_length": 8, "refusal": None, "text": "A"}
    keys |= {"metadata": {"browser": "Firefox 140 on Linux"}, "comment": "It was too short.", "annotations": []}
    keys |= {"content_filter_results": {"hate": {"severity": "safe"}}, "childrenIds": ["b"], "weight": 0.5}
    keys |= {"moderation_results": ["all is fine"], "parent_id": "chat7", "channel": "web", "cost": {"output": 0.1}}
    split = train([log(user("Q"), bot("A") | keys, label=True)])
    assert trl(split) == [row([user("Q")], [bot("A")])] and "messages.weight" in split.read_report["unused"]


def test_only_the_replies_behind_an_unread_turn_are_dropped():
    split = train([log(user("Q"), bot("A", rating=1), user("R") | {"files": ["a.pdf"]}, bot("B", rating=1))])
    assert trl(split) == [row([user("Q")], [bot("A")])]
    assert split.read_report["dropped"] == {"unread key 'files' in a turn": {"desirable": 1}}


@pytest.mark.parametrize(
    "keys",
    [
        {"sources": [{"document": ["Nine"]}]},
        {"content": 'I look.\n<details type="tool_calls" name="tide"><summary>Done</summary></details>\nAt six.'},
    ],
)
def test_open_webui_trains_no_reply_without_what_it_rests_on(keys):
    def exported(**keys):
        reply = bot("A", id="a", parentId="q", annotation={"rating": 1}, lastSentence="This is it.") | keys
        return {"chat": {"history": {"messages": {"q": user("Q") | {"id": "q", "parentId": None}, "a": reply}}}}

    split = train([exported(**keys), exported()])
    assert trl(split) == [row([user("Q")], [bot("A")])] and len(split.read_report["dropped"]) == 1


@pytest.mark.parametrize(
    ("own", "parent"), [("uuid", "parent_message_uuid"), ("msgId", "parentMsgId"), ("messageID", "in_reply_to")]
)
def test_a_retry_never_sees_the_reply_that_it_replaced(own, parent):
    turns = [user("Q"), bot("bad", rating=0), bot("good", rating=1)]
    linked = [turn | {"id": at, own: f"m{at}", parent: "m0" if at else "root"} for at, turn in enumerate(turns)]
    assert read(log(*linked)) == [row([user("Q")], [bot("bad")], False), row([user("Q")], [bot("good")])]


@pytest.mark.parametrize("unlinked", [{}, {"parent_id": None}])
def test_parents_on_replies_only_cut_no_context(unlinked):
    turns = [system("S"), user("Q"), bot("A"), user("R"), bot("B"), user("T"), bot("C")]
    links = [{"parent_id": at - 1} if turn["role"] == "assistant" else unlinked for at, turn in enumerate(turns)]
    logged = [turn | {"id": at} | links[at] for at, turn in enumerate(turns)]
    assert read(log(*logged, label=True)) == [row(turns[:-1], turns[-1:])]


@pytest.mark.parametrize("step", [1, -1])
def test_an_edited_first_question_starts_anew_behind_the_system_turn(step):
    turns = [system("S"), user("Q"), bot("A", rating=1), user("R"), bot("B", rating=1)]
    logged = [turn | {"id": at, "parent_id": {2: 1, 4: 3}.get(at)} for at, turn in enumerate(turns)]
    expected = [row([system("S"), user("Q")], [bot("A")]), row([system("S"), user("R")], [bot("B")])]
    assert read(log(*logged[::step])) == expected[::step]


CHAT = [user("Q"), bot("A"), user("R"), bot("B")]


def test_a_rows_label_goes_to_the_reply_that_it_names(tmp_path):
    with open(tmp_path / "log.csv", "w", newline="") as file:
        header = ["conversation", "index", "value", "flag", "timestamp"]
        csv.writer(file).writerows([header, [json.dumps(CHAT), 1, "Dislike", "2026-01-02 10:00:00"]])
    first = [row(CHAT[:1], CHAT[1:2], False)]
    assert trl(train(tmp_path / "log.csv", columns={"label": "flag"})) == first
    with_ids = [turn | {"id": f"m{at}"} for at, turn in enumerate(CHAT)]
    assert read(log(*with_ids, messageId="m1", label=False)) == first
    assert read(log(*CHAT, index=1, label=False)) == [row(CHAT[:3], CHAT[3:], False)]
    with pytest.raises(UserError, match="'message_index' holds 2"):
        read(log(*CHAT, message_index=2, label=False))


def test_sft_refuses_feedback_on_a_turn_with_a_remedy_that_works():
    rated = log(user("Q"), bot("A", userFeedback={"value": "up"}), user("R"), bot("B", userFeedback={"value": "down"}))
    with pytest.raises(UserError, match="data.columns: {label: messages.userFeedback.value}"):
        read(rated, sft=True)
    assert read(rated, sft=True, columns={"label": "messages.userFeedback.value"}) == [row(CHAT[:1], CHAT[1:2])]
