"""One conversation gives the same tokens in every dialect and envelope, and nothing else is unwrapped."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.errors import UserError
from tests.data.helpers import bot, jsonl, row, scored, system, train, trl, user, with_tools, write
from tests.data.test_any_file import changed

PORT = {"port": "Hull"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "Tides.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": json.dumps(PORT)}}
ASKED = [
    system("S"),
    user("Q"),
    bot("I look.", tool_calls=[CALL]),
    {"role": "tool", "tool_call_id": "c1", "content": "six"},
]
ANSWER = bot("At six.", reasoning_content="Hm.")
COMPLETION = {"id": "r", "object": "chat.completion", "choices": [{"message": ANSWER, "finish_reason": "stop"}]}


def text(words, kind="text", key="text"):
    return {"type": kind, key: words}


def parts(role, *blocks):
    return {"role": role, "parts": list(blocks)}


def serialized(name, **kwargs):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", name], "kwargs": kwargs}


LANGCHAIN = [
    {"type": "system", "content": "S", "additional_kwargs": {}},
    {"type": "human", "content": "Q", "example": False},
    {"type": "ai", "content": "I look.", "tool_calls": [{"name": "tide", "args": PORT, "id": "c1"}]},
    {"type": "tool", "content": "six", "tool_call_id": "c1", "status": "success"},
    {"type": "ai", "content": [text("Hm.", "reasoning", "reasoning"), text("At six.")], "invalid_tool_calls": []},
]
LANGSMITH = [serialized(f"{turn['type']}Message", **turn) for turn in LANGCHAIN]
OTEL = {
    "gen_ai.system_instructions": [text("S", key="content")],
    "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
    "gen_ai.input.messages": [
        parts("user", text("Q", key="content")),
        parts("assistant", text("I look.", key="content"), {"type": "tool_call", "name": "tide", "arguments": PORT}),
        parts("tool", {"type": "tool_call_response", "id": "c1", "response": "six"}),
    ],
    "gen_ai.output.messages": [
        parts("assistant", text("Hm.", "reasoning", "content"), text("At six.", key="content"))
        | {"finish_reason": "stop"}
    ],
}
TRACES = {
    "chat completions": {
        "input": {"model": "m", "messages": ASKED, "tools": TOOLS, "stop": ["a b c"]},
        "output": COMPLETION,
    },
    "Helicone": {"request_body": {"messages": ASKED, "functions": [FUNCTION]}, "response_body": COMPLETION},
    "a decorated function": {"input": {"args": [], "kwargs": {"messages": ASKED, "tools": TOOLS}}, "output": ANSWER},
    "Anthropic": {
        "request": {
            "system": [text("S") | {"cache_control": {"type": "ephemeral"}}],
            "tools": [{"name": "tide", "description": "Tides.", "input_schema": SCHEMA}],
            "messages": [
                user("Q"),
                bot([text("I look."), {"type": "tool_use", "id": "c1", "name": "tide", "input": PORT}]),
                user([{"type": "tool_result", "tool_use_id": "c1", "content": [text("six")]}]),
            ],
        },
        "response": bot(
            [text("Hm.", "thinking", "thinking") | {"signature": "x" * 200}, text("At six.")], type="message"
        ),
    },
    "Responses": {
        "input": [
            user([text("Q", "input_text")]),
            bot([text("I look.", "output_text")], type="message"),
            {"type": "function_call", "id": "f1", "call_id": "c1", **CALL["function"]},
            {"type": "function_call_output", "call_id": "c1", "output": "six"},
        ],
        "output": {
            "object": "response",
            "instructions": "S",
            "tools": [{"type": "function", "strict": True, **FUNCTION}],
            "text": {"format": {"type": "text"}},
            "output": [
                {"type": "reasoning", "id": "r1", "summary": [text("Hm.", "summary_text")]},
                bot([text("At six.", "output_text") | {"annotations": []}], type="message", status="completed"),
            ],
        },
    },
    "Gemini": {
        "input": {
            "config": {
                "systemInstruction": {"parts": [{"text": "S"}]},
                "tools": [{"functionDeclarations": [FUNCTION]}],
            },
            "contents": [
                parts("user", {"text": "Q"}),
                parts("model", {"text": "I look."}, {"functionCall": {"name": "tide", "args": PORT}}),
                parts("user", {"functionResponse": {"name": "tide", "response": {"result": "six"}}}),
            ],
        },
        "output": {"candidates": [{"content": parts("model", {"text": "Hm.", "thought": True}, {"text": "At six."})}]},
    },
    "Bedrock": {
        "input": {
            "system": [{"text": "S"}],
            "toolConfig": {
                "tools": [{"toolSpec": {"name": "tide", "description": "Tides.", "inputSchema": {"json": SCHEMA}}}]
            },
            "messages": [
                user([{"text": "Q"}]),
                bot([{"text": "I look."}, {"toolUse": {"toolUseId": "c1", "name": "tide", "input": PORT}}]),
                user([{"toolResult": {"toolUseId": "c1", "content": [{"text": "six"}]}}]),
            ],
        },
        "output": {
            "output": {"message": bot([{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "At six."}])}
        },
    },
    "Vercel": {
        "input": {
            "system": "S",
            "tools": TOOLS,
            "messages": [
                user("Q"),
                bot([text("I look."), {"type": "tool-call", "toolCallId": "c1", "toolName": "tide", "input": PORT}]),
                {
                    "role": "tool",
                    "content": [{"type": "tool-result", "toolCallId": "c1", "output": text("six", key="value")}],
                },
            ],
        },
        "output": [text("Hm.", "reasoning"), text("At six.")],
    },
    "LangChain in Langfuse": {
        "input": [*ASKED, {"role": "tool", "content": TOOLS[0]}],
        "output": ANSWER,
        "type": "GENERATION",
    },
    "LangGraph": {"input": {"messages": LANGCHAIN[:-1], "tools": TOOLS}, "output": {"messages": LANGCHAIN}},
    "LangSmith": {
        "inputs": {"messages": [LANGSMITH[:-1]]},
        "outputs": {
            "generations": [[{"text": "At six.", "message": LANGSMITH[-1]}]],
            "llm_output": {"model_name": "m"},
        },
        "extra": {"invocation_params": {"tools": TOOLS}},
        "run_type": "llm",
    },
    "OpenTelemetry": OTEL,
    "a span": {"spanId": "s", "attributes": {name: json.dumps(value) for name, value in OTEL.items()}},
    "OTLP": {
        "attributes": [{"key": name, "value": {"stringValue": json.dumps(value)}} for name, value in OTEL.items()]
    },
    "Phoenix": {
        "attributes.llm.tools": [{"tool.json_schema": json.dumps(TOOLS[0])}],
        "attributes.llm.input_messages": [
            {"message.role": "system", "message.content": "S"},
            {
                "message.role": "user",
                "message.contents": [{"message_content.type": "text", "message_content.text": "Q"}],
            },
            {
                "message.role": "assistant",
                "message.content": "I look.",
                "message.tool_calls": [{f"tool_call.function.{key}": value for key, value in CALL["function"].items()}],
            },
            {"message.role": "tool", "message.content": "six"},
        ],
        "attributes.llm.output_messages": [{f"message.{key}": value for key, value in ANSWER.items()}],
    },
}


def tokens(source, **settings):
    [prepared] = train(source, tok=with_tools(), **settings)
    return with_tools().decode(prepared.prompt.ids), prepared.reply.ids.tolist(), prepared.reply.scored.tolist()


@pytest.mark.parametrize("name", TRACES)
def test_every_dialect_gives_the_same_tokens(name, tmp_path):
    expected = tokens([row(ASKED, [ANSWER]) | {"tools": TOOLS}])
    assert all(word in expected[0] for word in ("Tides.", "Hull", "six"))
    as_strings = {key: value if isinstance(value, str) else json.dumps(value) for key, value in TRACES[name].items()}
    frame = pd.DataFrame([as_strings | {"label": 1}])
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(tmp_path / "a.parquet")
    for source in [TRACES[name] | {"label": 1}], frame, tmp_path / "a.csv", tmp_path / "a.parquet":
        assert tokens(source) == expected
    if "input" in as_strings:
        assert tokens(frame, columns={"prompt": "input"}) == expected


def test_a_trace_whose_lists_are_arrays(tmp_path):
    pd.DataFrame([TRACES["chat completions"] | {"label": 1}]).to_parquet(tmp_path / "a.parquet")
    expected = tokens([TRACES["chat completions"] | {"label": 1}])[1:]
    assert tokens(pd.read_parquet(tmp_path / "a.parquet"))[1:] == tokens(tmp_path / "a.parquet")[1:] == expected


@settings(max_examples=8)
@given(st.tuples(*(changed(trace) for trace in TRACES.values())))
def test_a_damaged_trace_is_kept_or_counted(traces):
    rows = [trace | {"label": 1} for trace in traces if isinstance(trace, dict)]
    split = train([row(), *rows], tok=with_tools(), skip_bad_rows=True)
    assert sum(split.read_report["read"].values()) > len(rows)


def test_a_rating_finds_its_turn_behind_a_message_of_several_turns():
    results = [{"type": "tool_result", "tool_use_id": name, "content": name} for name in "ab"]
    calls = [{"type": "tool_use", "id": name, "name": "tide", "input": {}} for name in "ab"]
    messages = [user("Q"), bot(calls), user(results), bot("A"), user("R"), bot("B")]
    [example] = trl(train([{"messages": messages, "message_index": 3, "label": 0}], tok=with_tools()))
    assert [turn["content"] for turn in example["completion"]] == ["", "a", "b", "A"]


@pytest.mark.parametrize(
    "reply",
    [
        '{"answer": 4}',
        '{"output": "4"}',
        '{"choices": [{"text": "a"}]}',
        '[{"type": "cat"}]',
        '"Four"',
        '{"role": "cook"}',
    ],
)
def test_a_reply_in_json_is_trained_as_it_was_written(reply):
    assert trl(train([{"input": [user("Q")], "output": reply, "label": 1}])) == [row([user("Q")], [bot(reply)])]


def test_only_a_traces_columns_are_unwrapped():
    body = json.dumps(COMPLETION)
    rows = [
        row("Q", body),
        {"instruction": "Q", "output": body, "label": 1},
        {"prompt": "Q", "response": body, "label": 1},
    ]
    rows.append({"messages": [user("Q")], "response": body, "label": 1})
    assert [each["completion"] for each in trl(train(rows))] == [[bot(body)], [bot(body)], [ANSWER], [ANSWER]]


def test_values_that_were_saved_as_json_twice():
    twice = {"input": json.dumps(json.dumps({"messages": [user("Q")]})), "output": json.dumps("A"), "label": 1}
    assert trl(train([twice])) == [row([user("Q")], [bot("A")])]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"output": json.dumps(COMPLETION)[:-9]}, "unread response"),
        ({"output": "ChatCompletion(id='r', choices=[])"}, "unread response"),
        ({"output": json.dumps({"error": {"message": "Busy", "type": "rate_limit", "code": 429}})}, "unread response"),
        ({"output": COMPLETION | {"choices": COMPLETION["choices"] * 2}}, "several replies in one response"),
        ({"output": [{"type": "web_search_call"}, bot("A")]}, "unread block 'web_search_call' in a turn"),
        ({"input": {"messages": [user("Q")], "documents": ["Nine"]}}, "unread key 'documents' in a trace"),
        (
            {"input": {"model": "m", "input": "Q", "previous_response_id": "r"}},
            "earlier turns that only the server has",
        ),
        ({"output": None}, "trace with no text"),
        ({"type": "TOOL"}, "no call of a model"),
    ],
)
def test_a_trace_that_cannot_be_read_in_full_is_counted(change, reason):
    trace = {"input": "Q", "output": "A", "label": 1}
    split = train([trace | change, trace | {"type": "tool"}])
    assert len(split) == 1 and list(split.read_report["dropped"]) == [reason]


@pytest.mark.parametrize(
    ("rating", "path"),
    [
        ({"user-feedback": [0]}, "user-feedback"),
        ({"scores": {"thumb": 0}}, "scores.thumb"),
        ({"assessments": [{"assessment_id": "1", "feedback": {"value": False}}]}, "assessments.feedback.value"),
    ],
)
def test_the_refusal_gives_the_line_to_paste(rating, path, tmp_path):
    file = write(tmp_path / "a.jsonl", jsonl([{"input": "Q", "output": "A"} | rating]))
    with pytest.raises(UserError, match=f"set data.columns: {{label: {path}}}"):
        train(file)
    assert trl(train(file, columns={"label": path})) == [row([user("Q")], [bot("A")], False)]


def stopped_by(reason):
    """One reply in several shapes, each of which says why it stopped."""
    anthropic = {"stop": "end_turn", "length": "max_tokens"}[reason]
    choice = {"message": bot("A"), "finish_reason": reason}
    return [
        row() | {"finish_reason": reason},
        {"input": "Q", "output": json.dumps(COMPLETION | {"choices": [choice]}), "label": 1},
        {"input": "Q", "output": bot([text("A")], stop_reason=anthropic), "label": 1},
        {"messages": [user("Q"), bot("A")], "finishReason": anthropic.upper(), "label": 1},
        {"messages": [user("Q"), bot("A", rating=1, response_metadata={"finish_reason": reason}), user("R"), bot("B")]},
    ]


@pytest.mark.parametrize(("reason", "expected"), [("stop", "A<|im_end|>"), ("length", "A")])
def test_a_reply_that_a_limit_stopped_has_no_end_token(reason, expected):
    split = train(stopped_by(reason))
    assert [scored(each.reply) for each in split] == [[expected]] * 5
    assert train(trl(split)).fingerprint == split.fingerprint
    rows = [row("Q", "B") | {"score": 2}, row() | {"score": 1, "finish_reason": reason}]
    [pair] = train(rows, paired=True)
    assert (scored(pair.reply), scored(pair.rejected)) == ([expected.replace("A", "B")], [expected])


def test_an_earlier_reply_that_was_stopped_takes_no_later_end_token():
    turns = [user("Q"), bot("B", finish_reason="length"), user("R"), bot("A")]
    rows = [{"messages": turns, "label": 1}, {"input": turns[:3], "output": turns[3], "label": 1}]
    assert [scored(each.reply) for each in train(rows)] == [["A<|im_end|>"]] * 2
