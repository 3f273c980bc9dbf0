"""Takes the turns out of a trace's request and response.

Only a whole shape that we know is unwrapped, and only in the columns of a trace. All else stays text, so a reply that
really is JSON is trained as it was written.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lit_align._data.formats.cells import decoded
from lit_align._data.formats.columns import Fields, normalized, value_at
from lit_align._data.formats.dialects import KNOWN_BLOCKS, ROLES, Message, as_message, speaker_of, with_plain_keys
from lit_align._data.formats.example import BadRow, Dropped
from lit_align._data.formats.labels import UNRATED
from lit_align._data.formats.limits import MAX_DEPTH, TOO_DEEP
from lit_align._data.formats.turns import looks_like_turns
from lit_align._data.formats.unread import snake_case, unread_key, was_stopped

# A trace's two columns, or a span's two attributes.
_SIDES = {
    "input": "output",
    "inputs": "outputs",
    "request": "response",
    "request_body": "response_body",
    "gen_ai.input.messages": "gen_ai.output.messages",
    "llm.input_messages": "llm.output_messages",
    "input.value": "output.value",
}
# What else the model saw, by our name for it. It may lie in the row, in the request or in the response.
_BESIDE = {
    "system": ("system", "instructions", "system_instruction", "gen_ai.system_instructions"),
    "tools": ("tools", "functions", "gen_ai.tool.definitions", "llm.tools", "extra.invocation_params.tools"),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
_IN_REQUEST = ("messages", "contents", "input", "prompt", "new_message", "args", "kwargs", "body", "request")
_IN_RESPONSE = ("choices", "candidates", "generations", "message", "messages", "output", "content", "body", "response")
# Settings and records of a call, which look like content and which the model never saw.
_SETTINGS = {
    "text",
    "reasoning",
    "thinking",
    "response_format",
    "stop",
    "stop_sequences",
    "extra_headers",
    "llm_output",
}
_SETTINGS |= {"generation_config", "http_options", "response_schema", "tool_choice", "function_call", "include"}
_ON_THE_SERVER = ("previous_response_id", "conversation", "cached_content")  # earlier turns that the log lacks
_NO_MODEL = ("tool", "retriever", "reranker", "embedding", "parser", "prompt", "event", "guardrail", "evaluator")
_TRACE_IDS = ("trace_id", "span_id", "context.span_id")
# Tells a response or an error of an API, even one that was cut short, streamed or printed by Python.
_RESPONSE = re.compile(
    r"""(ChatCompletion|ModelResponse|AIMessage|Message|Response)\((id|content)=|(data: )?["\[{].*?("""
    r"""object\W+(chat\.completion|text_completion|response)\b|(finish|stop)_?[rR]eason\W*:"""
    r"""|error\W+:\s*\{(?=.*\Wmessage\W)(?=.*\Wtype\W).*\Wcode\W)""",
    re.DOTALL,
)

Attributes = dict[str, tuple[str, Any]]  # a row's columns and a span's attributes by name, each with its column


def may_lack_text(fields: Fields) -> bool:
    """Return whether a row is a trace or a span, of which many record no request or no response."""
    is_blank = fields.has_column("input") and fields.has_column("completion") and "instruction" not in fields
    return is_blank or any(snake_case(name) in _TRACE_IDS for name in fields.row)


def unwrap(fields: Fields, *, is_unrated: bool = False) -> Dropped | None:
    """Put a trace's turns, system turn and tools into `fields`. Return why it has nothing to train on, if so.

    A trace that `is_unrated` is not opened, since most are.
    """
    if "instruction" in fields or "preferred_output" in fields:
        return None
    is_named = any(name in fields for name in ("prompt", "question", "messages"))
    attributes = {} if is_named and not fields.is_mapped("prompt") else _attributes(fields.row)
    if not is_named:
        _find_sides(fields, attributes)
    asked = "prompt" if is_named else "input"
    is_trace = asked in fields and (not is_named or snake_case(fields.name(asked)).endswith(tuple(_SIDES)))
    if is_trace and _is_no_model(attributes):
        return Dropped("no call of a model")
    if is_trace and is_unrated and "completion" in fields:
        fields.seen["turns", "replies"] += 1
        return UNRATED
    envelope = _Envelope(is_trace=is_trace, is_quoted=is_trace and _is_quoted(fields.unchecked(asked)))
    prompt = reply = None
    if asked in fields and (is_trace or fields.is_mapped(asked)):
        prompt = envelope.opened(fields, asked, _IN_REQUEST)
    if "completion" in fields and normalized(fields.name("completion")) != "completion":
        reply = envelope.opened(fields, "completion", _IN_RESPONSE)
    if envelope.unread:
        return Dropped(envelope.unread)
    if isinstance(reply, list) and _role(reply[0]) not in (None, "assistant"):
        prompt, reply = _parted(prompt, reply)
    for ours, value in ((asked, prompt), ("completion", reply)):
        if value is not None:
            fields.adopt(ours, fields.name(ours), value)
    if prompt is not None or reply is not None or "messages" in fields:
        _adopt_beside(fields, envelope.beside | attributes)
    return None


def _attributes(row: Mapping[str, Any]) -> Attributes:
    """Return a row's filled columns and its span's attributes, which OTLP lists as keys with typed values."""
    inner = decoded(row.get("attributes"))
    if isinstance(inner, list) and all(isinstance(item, dict) for item in inner):
        inner = {str(item.get("key")): value_at(item, "value.stringValue") for item in inner}
    named = {name: ("attributes", value) for name, value in inner.items()} if isinstance(inner, dict) else {}
    named |= {name: (name, value) for name, value in row.items()}
    found: Attributes = {}
    for name, (column, value) in named.items():
        if value is not None and not (isinstance(value, str) and not value):
            found[snake_case(name).removeprefix("attributes.")] = column, value
    for name in (*_SIDES, *_SIDES.values(), *_BESIDE["system"], *_BESIDE["tools"]):  # some exports nest dotted names
        start, _, path = name.partition(".")
        if path and start in found and isinstance(nested := decoded(found[start][1]), dict):
            found.setdefault(name, (found[start][0], value_at(nested, path)))
    return {name: (column, value) for name, (column, value) in found.items() if value is not None}


def _find_sides(fields: Fields, attributes: Attributes) -> None:
    """Give `fields` the request and the response, where it does not know them by their names."""
    asked = next((name for name in _SIDES if name in attributes), None)
    if "attributes" in attributes:  # there, `input` is only the start of `input.value`
        asked = next((name for name in _SIDES if "." in name and name in attributes), asked)
    names = {"input": asked, "completion": _SIDES[asked]} if asked else {"messages": "contents"}  # as Gemini tunes
    for ours, name in names.items():
        if name in attributes and fields.lacks(ours) and (asked or isinstance(attributes[name][1], list)):
            fields.adopt(ours, *attributes[name])


def _is_no_model(attributes: Attributes) -> bool:
    """Return whether a trace's step is that of a tool, or the like. Langfuse writes its `type` in capitals."""
    kinds = {name: str(value) for name, (_, value) in attributes.items() if name.endswith(("type", "kind"))}
    named = [kinds.get(name, "").lower() for name in ("run_type", "span_kind", "openinference.span.kind")]
    return any(kind in _NO_MODEL for kind in (*named, kinds.get("type", "").swapcase()))


def _adopt_beside(fields: Fields, attributes: Attributes) -> None:
    for ours, names in _BESIDE.items():
        for name in names:
            if name in attributes and fields.lacks(ours):
                column, value = attributes[name]
                parsed = _with_lists(decoded(value))
                if isinstance(parsed, dict) and "parts" in parsed:
                    value = parsed["parts"]
                elif isinstance(parsed, list) and name == "functions":
                    value = [{"type": "function", "function": function} for function in parsed]
                elif name.startswith("gen_ai"):
                    value = parsed
                fields.adopt(ours, column, value)


class _Envelope:
    """The wrappings of one row's request and response. With `is_quoted`, a trace has even its texts as JSON."""

    def __init__(self, *, is_trace: bool, is_quoted: bool) -> None:
        self.beside: Attributes = {}  # what else the model saw
        self.unread: str | None = None
        self._is_trace = is_trace
        self._is_quoted = is_quoted
        self._column = ""

    def opened(self, fields: Fields, ours: str, keys: tuple[str, ...]) -> Any:
        """Return the turns or the text that `keys` lead to in a column, or None if it has no shape that we know."""
        self._column, value = fields.name(ours), fields.unchecked(ours)
        text = json.loads(value) if _is_quoted(value) else value
        parsed = _with_lists(decoded(text))
        is_response = keys == _IN_RESPONSE and isinstance(value, str) and bool(_RESPONSE.match(value[:2000]))
        if not (self._is_trace or is_response) and (isinstance(value, str) or _turns(parsed, keys)):
            return None
        # A string may be a reply in JSON, but LangSmith's columns always hold a mapping.
        is_mapping = isinstance(parsed, dict) and (isinstance(value, dict) or self._column in ("inputs", "outputs"))
        takes_text = is_mapping and ("generations" in parsed or sum(map(bool, parsed.values())) == 1)
        if found := self._inside(parsed, keys, takes_text=takes_text):
            if keys == _IN_RESPONSE and was_stopped(parsed):
                fields.adopt("stopped", self._column, True)
            return found
        if self._is_trace and (is_response or (looks_like_turns(parsed) and keys == _IN_RESPONSE)):
            self.unread = "unread response"
        if is_mapping:
            return parsed  # which is then refused, with the remedy
        return text if self._is_quoted and _is_quoted(value) else None

    def _inside(self, value: Any, keys: tuple[str, ...], *, takes_text: bool) -> Any:
        """Return the turns that `keys` lead to. A plain text counts only where its wrapping is known to be one."""
        if keys == _IN_RESPONSE and isinstance(value, list) and len(value) > 1 and all(map(_is_choice, value)):
            self.unread = "several replies in one response"
        if turns := _turns(value, keys):
            return self._without_tools([as_message(item) or item for item in turns])
        if isinstance(value, list) and len(value) == 1:
            return self._inside(value[0], keys, takes_text=takes_text)
        if not isinstance(value, dict):
            return value if takes_text and isinstance(value, str) else None
        rest = with_plain_keys(value, "config", "tool_config", "extra_body")
        takes_text |= "model" in rest and ("object" in rest or keys == _IN_REQUEST)
        for key in (*keys, "text"):
            if key in rest and (found := self._inside(rest.get(key), keys, takes_text=takes_text)):
                del rest[key]
                self._take_beside(rest)
                return found
        return None

    def _take_beside(self, rest: Message) -> None:
        """Keep what else the model saw among a wrapping's other keys. Any further content is unread."""
        for name in sum(_BESIDE.values(), ()):
            if value := rest.pop(name, None):
                self.beside.setdefault(name, (self._column, value))
        if reason := unread_key({key: value for key, value in rest.items() if key not in _SETTINGS}, "a trace"):
            self.unread = reason
        if any(map(rest.get, _ON_THE_SERVER)):
            self.unread = "earlier turns that only the server has"

    def _without_tools(self, turns: list[Message]) -> list[Message]:
        """Return the turns without the tools' definitions, which Langfuse's callback for LangChain puts among them."""
        tools = [turn for turn in turns if turn.get("role") == "tool" and value_at(turn, "content.type") == "function"]
        if tools:
            self.beside["tools"] = self._column, [turn["content"] for turn in tools]
        return [turn for turn in turns if turn not in tools]


def _is_choice(item: object) -> bool:
    keys = set(map(snake_case, item)) if isinstance(item, dict) else set()
    return "finish_reason" in keys or "generation_info" in keys


def _turns(value: Any, keys: tuple[str, ...]) -> list[Any] | None:
    """Return a message, or a list of messages or blocks, as a list. A response must end with the assistant."""
    items = value if isinstance(value, list) else [value]
    roles = [_role(item) for item in items]
    kinds = [item.get("type") if isinstance(item, dict) else None for item in items]
    if not all(role or kind for role, kind in zip(roles, kinds, strict=True)):
        return None
    if not any(roles) and not (isinstance(value, list) and any(kind in KNOWN_BLOCKS for kind in kinds)):
        return None
    return items if keys == _IN_REQUEST or roles[-1] in (None, "assistant") else None


def _role(item: Any) -> str | None:
    message = as_message(item)
    return ROLES.get(speaker_of(message)) if message else None


def _parted(prompt: Any, whole: list[Any]) -> tuple[Any, list[Any]]:
    """Return the prompt and the reply of an output that holds the whole conversation, as an agent's state does."""
    asked = [as_message(item) or {} for item in prompt] if isinstance(prompt, list) else [{"content": prompt}]
    ends = [
        at + 1 for at, item in enumerate(whole) if (as_message(item) or {}).get("content") == asked[-1].get("content")
    ]
    if not ends:
        return prompt, whole
    system = [item for item in asked[:1] if _role(item) == "system" and _role(whole[0]) != "system"]
    return [*system, *whole[: ends[-1]]], whole[ends[-1] :]


def _with_lists(value: Any, depth: int = 1) -> Any:
    """Return the value with lists for numpy's arrays, which pandas gives."""
    if depth > MAX_DEPTH:
        raise BadRow(TOO_DEEP)
    if isinstance(value, dict):
        return {key: _with_lists(item, depth + 1) for key, item in value.items()}
    return [_with_lists(item, depth + 1) for item in value] if isinstance(value, list | np.ndarray) else value


def _is_quoted(value: object) -> bool:
    """Return whether the value is a text that was saved as JSON."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return isinstance(json.loads(value), str)
    return False
