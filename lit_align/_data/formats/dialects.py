"""One logged message, in any API's dialect, as our turn.

Each step takes the keys that it reads out of the message. If what is left carries content, the turn is marked as
unread, and every row that holds it is dropped and counted.
"""

from typing import Any

from lit_align._data.formats.cells import as_list, decoded
from lit_align._data.formats.example import UNREAD, BadRow, Turn, quote
from lit_align._data.formats.labels import as_number
from lit_align._data.formats.unread import snake_case, unread_key

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
_TEXT = ("content", "value", "text", "refusal")
_FILES = ("files", "attachments", "images", "experimental_attachments")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MASKS = ("weight", "loss", "train")
_TEXT_BLOCKS = ("text", "input_text", "output_text", "refusal")

Message = dict[str, Any]  # as the log has it, with its keys in snake case


def as_message(logged: dict[str, Any]) -> Message:
    """Return a message without its null keys, which Arrow adds. A null parent means a root, and stays as ""."""
    message = {snake_case(key): value for key, value in logged.items() if value is not None}
    message |= {snake_case(key): "" for key, value in logged.items() if value is None and "parent" in key.lower()}
    if isinstance(more := message.get("additional_kwargs"), dict):  # LangChain keeps the API's own keys there
        del message["additional_kwargs"]
        message |= {key: value for key, value in as_message(more).items() if not message.get(key)}
    return message


def read_turn(message: Message) -> tuple[Turn, Message]:
    """Return a message's turn, and the keys that it was not made from."""
    rest = dict(message)
    speaker = str(_take(rest, "role", "from")).strip().lower()
    if speaker not in ROLES:
        raise BadRow(f"a turn's role must be system, user, assistant or tool, in {quote(message)}")
    turn: Turn = {"role": ROLES[speaker], "content": ""}
    content, calls = _take(rest, *_TEXT), _take(rest, "tool_calls", "function_call")
    if speaker == "function_call":  # ShareGPT keeps the call where the text would be
        content, calls = None, content
    for key in _FILES:
        if turn["role"] != "assistant" and is_blocks(rest.get(key)):
            _add_content(turn, rest.pop(key))
    if content not in (None, []):
        _add_content(turn, content)
    for call in as_list(calls or []):
        _add_call(turn, call)
    turn |= {key: rest.pop(key) for key in ("name", "tool_call_id") if key in rest}
    turn |= {key: rest.pop(key) for key in _REASONING if isinstance(rest.get(key), str)}
    if turn["role"] == "assistant" and _is_masked(rest):
        turn["weight"] = 0
    _mark_unread(turn, {key: value for key, value in rest.items() if not _repeats(turn, key, value)})
    if content is None and not calls and UNREAD not in turn:
        raise BadRow(f"a turn of the {turn['role']} has no content")
    return turn, rest


def is_blocks(value: Any) -> bool:
    """Return whether the value is a list of content blocks."""
    if not value or not isinstance(value, list):
        return False
    return all(isinstance(item, dict) and "type" in item and not item.keys() & {"role", "from"} for item in value)


def read_text(value: Any) -> str:
    """Return the text of a string, a number or a list of text blocks."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:  # NaN is pandas' gap
        return str(value)
    if not is_blocks(value):
        raise BadRow(f"expected text, and found {quote(value)}")
    turn: Turn = {"content": ""}
    _add_content(turn, value)
    if turn.keys() != {"content"}:
        raise BadRow(f"expected plain text, and found {quote(value)}")
    return turn["content"]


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
    return value == turn["content"] or (key == "function_call" and "tool_calls" in turn)


def _add_content(turn: Turn, content: Any) -> None:
    if not is_blocks(content):
        turn["content"] += read_text(content)
        return
    for block in map(as_message, content):
        kind = block.pop("type", None)
        if kind in _TEXT_BLOCKS and isinstance(text := _take(block, "text", *_TEXT), str):
            turn["content"] += text
            _mark_unread(turn, block)
        else:
            turn.setdefault(UNREAD, f"unread block {str(kind)[:40]!r} in a turn")


def _add_call(turn: Turn, logged: Any) -> None:
    """Add a tool call. Templates expect its arguments as a mapping, and would quote OpenAI's string a second time."""
    rest = as_message(logged) if isinstance(logged, dict) else {}
    if isinstance(rest.get("function"), dict):
        rest |= as_message(rest.pop("function"))
    name = _take(rest, "name", "tool_name", "function")
    if not isinstance(name, str):
        raise BadRow(f"the tool call {quote(logged)} names no function")
    arguments = _take(rest, "arguments", "args", "input", "parameters", "params")
    function = {"name": name, "arguments": {} if arguments is None else decoded(arguments)}
    call = {"type": "function", "function": function}
    if call_id := _take(rest, "call_id", "tool_call_id", "id"):
        call["id"] = call_id
    turn.setdefault("tool_calls", []).append(call)
    if arguments is None and (others := [key for key in rest if key not in ("type", "index", "status", "id")]):
        turn.setdefault(UNREAD, f"unread key {others[0][:40]!r} in a tool call")  # it may hold the arguments
    _mark_unread(turn, rest)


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
