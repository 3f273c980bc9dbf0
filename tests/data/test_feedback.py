"""Scores that lie apart from the log. The tables are written after each vendor's documented fields."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.errors import UserError
from tests.data.helpers import bot, jsonl, splits, train, user, write

IDS = ["5b8efff798038103", "67f6740bbe1ddc3f", "0af7651916cd43dd"]
EXPECTED = [("A0", True), ("A1", False)]


def log(key="id", **more):
    return [{key: id, "input": f"Q{at}", "output": f"A{at}", **more} for at, id in enumerate(IDS)]


def labels(source, feedback, **options):
    split = train(source, feedback=feedback, **options)
    examples = map(split.example, range(len(split)))
    return [(example.completions[0][-1]["content"], example.desirable) for example in examples]


def langfuse(id, up, **more):
    fields = {"id": f"s{id}", "traceId": id, "observationId": None, "name": "thumbs", "source": "API"}
    return fields | {"value": int(up), "stringValue": None, "authorUserId": None} | more


def evaluation(up):
    return {"gen_ai.evaluation.name": "thumbs", "gen_ai.evaluation.score.label": "thumbs_up" if up else "thumbs_down"}


# For each vendor, the log's id column, and the score of an id.
VENDORS = {
    "Langfuse": ("id", langfuse),
    "Langfuse, a category": ("id", lambda id, up: langfuse(id, not up, stringValue="good" if up else "bad")),
    "Langfuse, an observation": ("id", lambda id, up: langfuse("trace", up, observationId=id)),
    "LangSmith": (
        "id",
        lambda id, up: (
            {"id": "f", "run_id": id, "trace_id": "t", "session_id": "p", "key": "user_score", "score": float(up)}
            | {"value": None, "feedback_source": {"type": "api", "user_id": None}}
        ),
    ),
    "Phoenix": (
        "context.span_id",
        lambda id, up: (
            {"span_id": id, "name": "feedback", "annotator_kind": "HUMAN", "source": "API" if up else "APP"}
            | {"result": {"label": "anything", "score": int(up)}, "identifier": ""}
        ),
    ),
    "OpenTelemetry, a record": (
        "span_id",
        lambda id, up: {"name": "gen_ai.evaluation.result", "spanId": f"0x{id.upper()}", "attributes": evaluation(up)},
    ),
    "a product's own": ("answer_id", lambda id, up: {"answer_id": id, "user_id": 7, "vote": "👍" if up else "👎"}),
}


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet", "xlsx"])
def test_each_vendors_scores_find_their_text(tmp_path, vendor, suffix):
    key, score = VENDORS[vendor]
    scores, file = [score(IDS[1], False), score("f" * 16, True), score(IDS[0], True)], tmp_path / f"scores.{suffix}"
    missing = {"na_rep": "null"} if suffix == "csv" else {}
    if suffix == "jsonl":
        write(file, jsonl(scores))
    else:
        getattr(pd.json_normalize(scores), f"to_{suffix}".replace("xlsx", "excel"))(file, index=False, **missing)
    pd.DataFrame(log(key)).to_parquet(tmp_path / "log.parquet")
    assert labels(tmp_path / "log.parquet", file) == EXPECTED
    split = train(log(key), feedback=file)
    assert split.read_report["dropped"] == {"unrated": {"unknown": 1}}
    assert "data.feedback rates 3 ids: 2 are joined, and 1 have no text here" in split.notes


def test_evaluations_among_a_spans_events_are_scores():
    spans = [{"context": {"span_id": row.pop("id"), "trace_id": "t"}, "events": [], **row} for row in log()]
    for span, up in zip(spans, (True, False), strict=False):
        attributes = [{"key": key, "value": {"stringValue": value}} for key, value in evaluation(up).items()]
        span["events"] = [{"name": "exception"}, {"name": "gen_ai.evaluation.result", "attributes": attributes}]
    assert labels(spans, spans) == EXPECTED


def test_names_and_sources_are_never_mixed_silently():
    scores = [langfuse(IDS[0], True), langfuse(IDS[1], False, source="ANNOTATION")]
    scores += [langfuse(IDS[0], False, source="EVAL"), langfuse(IDS[2], True, name="toxicity", value=0.2)]
    for name in (None, "thumbs", "thumb"):
        with pytest.raises(UserError, match=r"'thumbs/API' \(1\), .*'toxicity/API' \(1\). Set data.feedback_name"):
            labels(log(), scores, feedback_name=name)
    assert labels(log(), scores, feedback_name="thumbs/api") == EXPECTED[:1]
    assert labels(log(), scores, feedback_name="thumbs/API, thumbs/ANNOTATION") == EXPECTED
    assert labels(log(), scores, feedback_name="toxicity", label_threshold=0.5) == [("A2", False)]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([1, 0, None])), max_size=6), st.randoms())
def test_each_persons_latest_score_counts_in_any_order(votes, random):
    scores = [
        langfuse(IDS[1], True, value=value, authorUserId=person, timestamp=f"2026-01-{day:02}T09:00:00.000Z")
        for day, (person, value) in enumerate(votes, 1)
    ]
    random.shuffle(scores)
    latest = list(dict(votes).values())
    margin = latest.count(1) - latest.count(0)
    assert labels(log(), [*scores, langfuse(IDS[0], True)]) == [("A0", True), *[("A1", margin > 0)] * bool(margin)]


def test_turns_are_rated_by_their_own_ids_and_chats_by_theirs():
    chats = [
        {"id": 1, "messages": [user("Q"), bot("A0", id=2), user("R"), bot("A1", id=3), user("S"), bot("A2", id=4)]},
        {"id": 2, "messages": json.dumps([user("T"), bot("B", id=1)])},
    ]
    assert labels(chats, [{"message_id": 2.0, "rating": 1}, {"message_id": "3", "rating": -1}]) == EXPECTED
    assert labels(chats, [{"conversation_id": 2, "rating": 1}]) == [("B", True)]


def test_a_key_or_a_score_of_another_name_is_asked_for():
    scores = [{"id": at, "target_id": id, "ref": id, "ok": at == 0} for at, id in enumerate(IDS[:2])]
    with pytest.raises(UserError, match="Name its column as data.feedback_name"):
        labels(log(), scores)
    with pytest.raises(UserError, match="as data.feedback_key"):
        labels(log(), scores, feedback_name="ok")
    for key, column in (("target_id", "id"), ("ref", "ref")):
        assert labels(log(column), scores, feedback_name="ok", feedback_key=key) == EXPECTED


@pytest.mark.parametrize("more", [{}, {"label": True}])
def test_a_join_that_matches_nothing_names_what_it_tried(more):
    with pytest.raises(UserError, match="compared its 'trace_id' with 'id'.*first trace_id is 'other'"):
        labels(log(**more), [langfuse("other", True)])


def test_a_score_that_fits_several_replies_is_refused():
    with pytest.raises(UserError, match="several replies have the trace_id 't'"):
        labels(log(traceId="t"), [langfuse("t", True)])
    assert labels(log()[:1] * 2, [langfuse(IDS[0], True)]) == EXPECTED[:1] * 2


def test_other_losses_and_sources_beside_the_join():
    scores = [langfuse(IDS[0], True), langfuse(IDS[1], False)]
    assert labels(log(scores=["s1"]), scores, sft=True) == EXPECTED[:1]
    pair = train([row | {"input": "Q"} for row in log()], feedback=scores, paired=True).example(0)
    assert pair.completions == ([bot("A0")], [bot("A1")])
    both = splits(log(label=False), feedback=scores, val=[{"id": 1, "prompt": "V", "completion": "W", "label": 1}])
    assert both["train"].desirable.tolist() == [True, False, False] and not both["val"].warnings
    assert "1 replies have no score in data.feedback" in both["train"].warnings[0]


def test_a_score_never_lands_on_another_sources_row_of_the_same_id():
    rows = [{"id": n, "prompt": f"Q{n}", "completion": f"A{n}"} for n in range(4)]
    scores = [{"message_id": n, "score": n % 2} for n in range(4)]
    with pytest.raises(UserError, match="data.train and data.test: several replies have the message_id '0'"):
        splits(rows, feedback=scores, test=[{"id": 0, "prompt": "T", "completion": "B", "label": True}])
    assert splits(rows, feedback=scores, test=rows[:2])["test"].desirable.tolist() == [False, True]
