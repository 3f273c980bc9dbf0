"""Logged messages, in any API's dialect, as our turns.

Each step takes the keys that it reads out of the message. If what is left carries content, the turn is marked as
unread, and every row that holds it is dropped and counted.
"""

import json
import re
from copy import deepcopy
from typing import Any

from lit_align._data.formats.cells import as_list, decoded
from lit_align._data.formats.example import UNREAD, BadRow, Turn, quote
from lit_align._data.formats.labels import as_number
from lit_align._data.formats.limits import MAX_TURNS
from lit_align._data.formats.unread import snake_case, unread_key

Message = dict[str, Any]  # as the log has it, with its keys in snake case

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
# LangChain names the speaker in a message's type or class.
_SPEAKING_TYPE = re.compile(r"(human|user|ai|assistant|system|tool)(message(chunk)?)?")
_OPENINFERENCE_PREFIXES = ("message.", "message_content.", "tool_call.function.", "tool_call.")
_TEXT = ("content", "value", "text", "refusal")
_FILES = ("files", "attachments", "images", "experimental_attachments")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "id")
_MASKS = ("weight", "loss", "train")
# The types of block, by what they hold. Gemini and Bedrock give a block no type, and name its one key so.
TEXT_BLOCKS = ("text", "input_text", "output_text", "refusal")
_REASONING_BLOCKS = (*_REASONING, "think")
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call")
_RESULT_BLOCKS = ("tool_result", "tool_call_response", "function_call_output", "function_response")
_EMPTY_BLOCKS = ("cache_point", "step_start")
KNOWN_BLOCKS = (*TEXT_BLOCKS, *_REASONING_BLOCKS, *_CALL_BLOCKS, *_RESULT_BLOCKS, *_EMPTY_BLOCKS)


def with_plain_keys(logged: dict[str, Any], *wrappers: str) -> Message:
    """Return a mapping with its keys in snake case, and with those of any of the `wrappers` in it moved up.

    Null keys, which Arrow adds, are left out. A null parent means a root, and stays as "".
    """
    plain: Message = {}
    for key, value in logged.items():
        name = snake_case(key)
        if name.startswith(_OPENINFERENCE_PREFIXES):
            name = name.rpartition(".")[2]
        if value is not None or "parent" in name:
            plain[name] = "" if value is None else value
    for wrapper in wrappers:
        if isinstance(plain.get(wrapper), dict):
            inner = with_plain_keys(plain.pop(wrapper))
            plain |= {key: value for key, value in inner.items() if key == "type" or not plain.get(key)}
    return plain


def as_message(item: object) -> Message | None:
    """Return an item as a message with a `role` or a `from`, or None if it names no speaker."""
    if isinstance(item, list) and len(item) == 2 and str(item[0]) in ROLES:
        return {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        return None
    message = with_plain_keys(item, "additional_kwargs")
    if "role" in message or "from" in message:
        return message
    message = with_plain_keys(item, "message", "kwargs", "data", "additional_kwargs")
    kind = as_list(message.get("id"))[-1:] if message.get("type") == "constructor" else [message.get("type")]
    if speaker := _SPEAKING_TYPE.fullmatch("".join(map(str, kind)).lower()):
        return {"role": speaker[1]} | message
    return message if "role" in message else None


def speaker_of(message: Message) -> str:
    """Return a message's speaker as the log spells it, which should be a key of `ROLES`."""
    return str(message.get("role", message.get("from"))).strip().lower()


def read_messages(value: Any) -> list[Message]:
    """Return a conversation's messages, each with a role and all its keys, whichever API or framework wrote it.

    OpenAI's Responses API and ms-swift log calls and reasoning as items of their own. Those join the assistant's turn.
    """
    logged = as_list(value)
    if len(logged) > MAX_TURNS:
        raise BadRow(f"the conversation is longer than the limit of {MAX_TURNS:,} turns")
    messages: list[Message] = []
    after_item = False
    for item in logged:
        message = as_message(item)
        is_item = message is None
        if message is None and not (isinstance(item, dict) and "type" in item):
            raise BadRow(f"expected a turn with a role and content, and found {quote(item)}")
        if message is None:
            message = {"role": "tool" if item["type"] == "function_call_output" else "assistant", "content": [item]}
        elif message.get("role") == "tool_call":
            is_item = True
            message |= {"role": "assistant", "content": [], "tool_calls": [message.get("content")]}
        if (is_item or after_item) and messages and messages[-1].get("role") == message.get("role") == "assistant":
            message = _joined(messages.pop(), message)
        messages.append(message)
        after_item = is_item
    return messages


def _joined(first: Message, second: Message) -> Message:
    content: list[Any] = []
    for part in filter(None, (first.get("content"), second.get("content"))):
        content += part if isinstance(part, list) else [part]
    calls = [*as_list(first.get("tool_calls", [])), *as_list(second.get("tool_calls", []))]
    return first | second | {"content": content, "tool_calls": calls}


def read_message(message: Message) -> tuple[list[Turn], Message]:
    """Return a message's turns, and the keys that they were not made from. Each tool result in it gets a turn."""
    speaker = speaker_of(message)
    if speaker not in ROLES:
        raise BadRow(f"a turn's role must be system, user, assistant or tool, in {quote(message)}")
    rest = {key: value for key, value in message.items() if key not in ("role", "from")}
    content, calls = _take(rest, "parts", "contents", *_TEXT), _take(rest, "tool_calls", "function_call")
    if speaker == "function_call":  # ShareGPT keeps the call where the text would be
        content, calls = None, content
    said = _Said(ROLES[speaker], lists_calls=bool(calls))
    for key in _FILES:
        if said.role != "assistant" and _is_blocks(rest.get(key)):
            said.add_content(rest.pop(key))
    said.add_content(content)
    for call in as_list(calls or []):
        said.add_call(call)
    turns = said.turns or [said.open_turn()]
    turns[0] |= {key: rest.pop(key) for key in _REASONING if isinstance(rest.get(key), str)}
    turns[-1] |= {key: rest.pop(key) for key in ("name", "tool_call_id") if key in rest}
    if said.role == "assistant" and _is_masked(rest):
        turns = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
    _mark_unread(turns[0], {key: value for key, value in rest.items() if not _repeats(turns[0], key, value)})
    if content is None and not calls and UNREAD not in turns[0]:
        raise BadRow(f"a turn of the {said.role} has no content")
    return turns, rest


def read_text(value: object) -> str:
    """Return the text of a string, a number or a list of text blocks."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:  # NaN is pandas' gap
        return str(value)
    if _is_blocks(value):
        (turn, *others), _ = read_message({"role": "user", "content": value})
        if not others and turn.keys() == {"role", "content"}:
            return turn["content"]
    raise BadRow(f"expected text, and found {quote(value)}")


class _Said:
    """The turns of one message so far. With `lists_calls`, its blocks of calls only repeat its list of them."""

    def __init__(self, role: str, *, lists_calls: bool = False) -> None:
        self.role = role
        self.turns: list[Turn] = []
        self._lists_calls = lists_calls
        self._is_open = False  # whether the last turn is the speaker's, and no tool result

    def open_turn(self) -> Turn:
        """Return the turn to which the speaker's next block belongs."""
        if not self._is_open:
            self.turns.append({"role": self.role, "content": ""})
            self._is_open = True
        return self.turns[-1]

    def add_content(self, content: Any) -> None:
        if self.role == "tool" and isinstance(content, dict | list | bool) and not _is_blocks(content):
            content = json.dumps(content, ensure_ascii=False)
        for block in content if isinstance(content, list) else [content]:
            if isinstance(block, dict):
                self._add_block(_typed(block))
            elif block is not None:
                self.open_turn()["content"] += read_text(block)

    def _add_block(self, block: Message) -> None:
        kind = block.pop("type")
        if kind in _CALL_BLOCKS:
            if not self._lists_calls:
                self.add_call(block)
        elif kind in _RESULT_BLOCKS:
            self._add_result(block, kind)
        elif kind in _REASONING_BLOCKS or (kind == "text" and block.get("thought") is True):
            if reasoning := _reasoning_in(block):
                turn = self.open_turn()
                turn["reasoning_content"] = "\n\n".join(filter(None, (turn.get("reasoning_content"), reasoning)))
            _mark_unread(self.open_turn(), block)
        elif kind in TEXT_BLOCKS and isinstance(text := _take(block, "text", *_TEXT), str):
            self.open_turn()["content"] += text
            _mark_unread(self.open_turn(), block)
        elif kind == "json" and self.role == "tool":
            self.open_turn()["content"] += json.dumps(block.get("json", block.get("value")), ensure_ascii=False)
        elif kind not in _EMPTY_BLOCKS:
            self.open_turn().setdefault(UNREAD, f"unread block {kind[:40]!r} in a turn")

    def add_call(self, logged: Any) -> None:
        """Add a tool call. Templates expect its arguments as a mapping, and would quote OpenAI's string again."""
        rest = with_plain_keys(logged, "tool_call", "function") if isinstance(logged, dict) else {}
        name = _take(rest, "name", "tool_name", "function")
        if not isinstance(name, str):
            raise BadRow(f"the tool call {quote(logged)} names no function")
        arguments = _take(rest, "arguments", "args", "input", "parameters", "params")
        function = {"name": name, "arguments": {} if arguments is None else decoded(arguments)}
        call = {"type": "function", "function": function}
        if call_id := _take(rest, *_CALL_IDS):
            call["id"] = call_id
        turn = self.open_turn()
        turn.setdefault("tool_calls", []).append(call)
        if "output" in rest:  # LibreChat keeps the result with the call
            self._add_result({"id": call_id, "output": rest.pop("output")}, "tool_result")
        if arguments is None and (others := [key for key in rest if key not in ("type", "index", "status", "id")]):
            turn.setdefault(UNREAD, f"unread key {others[0][:40]!r} in a tool call")  # it may hold the arguments
        _mark_unread(turn, rest)

    def _add_result(self, block: Message, kind: str) -> None:
        result = _take(block, "content", "output", "response", "result")
        if isinstance(result, dict) and kind == "function_response" and list(result) in (["result"], ["output"]):
            [result] = result.values()  # Gemini takes only a mapping
        elif isinstance(result, dict) and result.keys() == {"type", "value"}:  # Vercel's AI SDK
            result = result["value"]
        said = _Said("tool")
        said.add_content(result)
        turn = said.open_turn()
        named = {"tool_call_id": _take(block, *_CALL_IDS), "name": _take(block, "name", "tool_name")}
        turn |= {key: value for key, value in named.items() if value}
        _mark_unread(turn, block)
        self.turns += said.turns
        self._is_open = False


def _is_blocks(value: object) -> bool:
    if not value or not isinstance(value, list):
        return False
    return all(
        isinstance(item, dict) and ("type" in item or list(item) in (["text"], ["json"], ["image"])) for item in value
    )


def _typed(logged: dict[str, Any]) -> Message:
    """Return a block with a `type`, and with the keys that some dialects nest under the type's name."""
    block = with_plain_keys(logged, "message_content")
    untyped = min(block, key=lambda key: key not in KNOWN_BLOCKS, default="cache_point")
    kind = snake_case(str(block.get("type", untyped)))
    block = with_plain_keys(block | {"type": kind}, *([] if kind == "json" else [kind]))
    return block | {"type": kind if kind in KNOWN_BLOCKS else str(block["type"])}


def _reasoning_in(value: Any) -> str:
    """Remove and return a block's reasoning. Its summary serves where the API gives no more."""
    if isinstance(value, list):
        return "\n\n".join(map(_reasoning_in, value))
    if not isinstance(value, dict):
        return str(value or "")
    summary = value.pop("summary", None)
    text = _take(value, *_REASONING_BLOCKS, "reasoning_text", "text", "content") or summary
    return _reasoning_in(deepcopy(text))


def _take(rest: Message, *keys: str) -> Any:
    """Remove and return the first of these keys' values that is not empty, or else the first."""
    present = [key for key in keys if key in rest]
    filled = [key for key in present if rest[key] not in ("", [], {})]
    return rest.pop((filled or present)[0]) if present else None


def _mark_unread(turn: Turn, rest: Message) -> None:
    if reason := unread_key(rest):
        turn.setdefault(UNREAD, reason)


def _repeats(turn: Turn, key: str, value: Any) -> bool:
    """Return whether a key only holds again what was read, as gateways give reasoning and calls in two forms."""
    if key in ("reasoning_details", "thinking_blocks", "provider_specific_fields"):
        return any(map(turn.get, _REASONING))
    return value == turn["content"] or (key in ("function_call", "tool_call_chunks") and "tool_calls" in turn)


def _is_masked(rest: Message) -> bool:
    """Return whether a turn is only context. A weight other than 0 or 1 has no effect, and stays among the rest."""
    weights = []
    for key in filter(rest.__contains__, _MASKS):
        weight = {"true": 1, "false": 0}.get(str(rest[key]).strip().lower(), as_number(rest[key]))
        if weight is None or not weight >= 0:
            raise BadRow(f"a turn's {key} must be 0 or 1, or false or true, and is {quote(rest[key])}")
        if weight in (0, 1):
            del rest[key]
        weights.append(weight)
    return 0 in weights
