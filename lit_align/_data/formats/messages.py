"""A logged conversation as a list of messages, each with a role, whichever API or framework wrote it."""

import re
from typing import Any

from lit_align._data.formats.cells import as_list
from lit_align._data.formats.example import BadRow, quote
from lit_align._data.formats.limits import MAX_TURNS
from lit_align._data.formats.unread import snake_case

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


def as_message(item: Any) -> Message | None:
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
    """Return a conversation's messages with all their keys.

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
