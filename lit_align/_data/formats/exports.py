"""The exports of chat products and annotation tools, rewritten as rows of a format that we read."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from lit_align._data.formats.cells import decoded
from lit_align._data.formats.example import BadRow, quote

REPEATS_CHATS = "Open WebUI feedback"  # each rating has a row of its own, with the whole chat
_ARGILLA_STATUS = ".responses.status"
_SHOWN_REASONING = re.compile(r'<details type="reasoning".*?</summary>(.*?)</details>\s*', re.DOTALL)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_SHOWN_STEP = re.compile(r'<details\s+type="(\w+)"')
_ON_THE_PAGE = ("statusHistory", "lastSentence", "error", "output")  # shown to the user, or held in `content` too


def rewritten(row: Any) -> tuple[str | None, Any]:
    """Return the product whose export this row is, if any, and the row in one of our formats."""
    if not isinstance(row, dict):
        return None, row
    if chat := _at(row, "snapshot", "chat", "chat"):
        return REPEATS_CHATS, _replaced(row, ("snapshot", "meta", "data"), _open_webui_feedback(row, chat))
    if _at(row, "chat", "history", "messages"):
        return "Open WebUI", _replaced(row, ("chat",), _open_webui_chat(decoded(row["chat"])))
    for name in ("messagesTree", "messages"):
        messages = row.get(name)
        if messages and isinstance(messages, list) and _at(messages[0], "isCreatedByUser") is not None:
            turns = [_librechat_message(message) for message in _flattened(messages)]
            return "LibreChat", _replaced(row, (name,), {"messages": turns})
    if row.keys() >= {"conversation", "index", "value", "flag"} and _DATE.match(str(row["flag"])):
        return None, _replaced(row, (), {"flag": row["value"]})  # Gradio writes four cells under its five names
    if "messages" in row and not row.get("tools") and isinstance(functions := decoded(row.get("functions")), list):
        tools = [{"type": "function", "function": function} for function in functions]  # OpenAI's older spelling
        return None, _replaced(row, ("functions",), {"tools": tools})
    return None, _without_withdrawn_votes(row)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = decoded(value.get(key)) if isinstance(value, Mapping) else None
    return value


def _replaced(row: dict[str, Any], gone: tuple[str, ...], new: dict[str, Any]) -> dict[str, Any]:
    return type(row)({name: value for name, value in row.items() if name not in gone} | new)


def _open_webui_feedback(row: dict[str, Any], chat: Any) -> dict[str, Any]:
    """Return one rated reply behind its ancestors. Each other rating in the snapshot has a row of its own."""
    conversation = _open_webui_chat(chat)
    turns, rated = conversation["messages"], _at(row, "meta", "message_id")
    if rated is None or all(turn.get("id") != rated for turn in turns):
        raise BadRow(f"the rated message, {quote(rated)}, is not in the snapshot of its chat")
    rating = _at(row, "data", "rating")
    turns = [turn | {"rating": rating if turn.get("id") == rated else None} for turn in turns]
    return conversation | {"messages": turns, "label": None}


def _open_webui_chat(chat: Any) -> dict[str, Any]:
    """Return all branches. `messages` holds only the one that was on the screen."""
    history = _at(chat, "history", "messages")
    messages = list(history.values()) if isinstance(history, Mapping) else _at(chat, "messages")
    turns = []
    for message in _mappings(messages):
        turn = {key: value for key, value in message.items() if key not in _ON_THE_PAGE}
        if isinstance(history, Mapping):
            turn["parentId"] = turn.get("parentId") or "root"
        if message.get("error") or message.get("done") is False:  # the model did not write it, or did not end it
            turn["weight"] = 0
        turn["rating"] = _at(message, "annotation", "rating")
        is_reply = turn.get("role") == "assistant"
        if is_reply and (shown := _SHOWN_REASONING.match(str(turn.get("content")))):
            turn["reasoning_content"] = re.sub(r"(?m)^> ?", "", shown[1]).strip()
            turn["content"] = shown.string[shown.end() :]
        if is_reply and (shown := _SHOWN_STEP.search(f"{turn.get('content')} {turn.get('originalContent')}")):
            turn["content"] = [{"type": f"<details> of {shown[1]}"}]  # a block that nothing reads
        turns.append(turn)
    system = _at(chat, "params")
    return {"messages": turns, "system": system.get("system") if isinstance(system, Mapping) else None}


def _mappings(items: Any) -> list[Any]:
    items = [item for item in items if item is not None] if isinstance(items, list) else [items]
    if not all(isinstance(item, Mapping) for item in items):
        raise BadRow(f"expected a list of messages, and found {quote(items)}")
    return items


def _flattened(messages: list[Any]) -> Iterator[Mapping[str, Any]]:
    waiting = _mappings(messages)[::-1]
    while waiting:
        yield (message := waiting.pop())
        children = [child for child in message.get("children") or () if isinstance(child, Mapping)]
        waiting += [{"parentMessageId": message.get("messageId"), **child} for child in children[::-1]]


def _librechat_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message under the usual keys. One of an agent holds its tool calls and their results too."""
    parts = _mappings(message.get("content") or [{"type": "text", "text": message.get("text") or ""}])
    is_broken = message.get("error") or message.get("unfinished")  # the model did not write it, or did not end it
    return {key: message.get(key) for key in ("messageId", "parentMessageId", "createdAt", "files", "attachments")} | {
        "role": "user" if message.get("isCreatedByUser") else "assistant",
        "content": [part for part in parts if part.get("type") not in ("error", "agent_update")],
        "rating": _at(message, "feedback", "rating"),
        "weight": 0 if is_broken else None,
    }


def _without_withdrawn_votes(row: dict[str, Any]) -> dict[str, Any]:
    """Return the row without Label Studio's cancelled annotations, and Argilla's drafts and discarded responses."""
    changes = {}
    if isinstance(annotations := row.get("annotations"), list):
        changes["annotations"] = [each for each in annotations if not _at(each, "was_cancelled")]
    for name in (name for name in row if str(name).endswith(_ARGILLA_STATUS)):
        column = name.removesuffix(".status")
        votes, states = decoded(row.get(column)), decoded(row[name])
        if isinstance(votes, list) and isinstance(states, list) and len(votes) == len(states):
            changes[column] = [vote for vote, state in zip(votes, states, strict=True) if state == "submitted"]
    return _replaced(row, (), changes) if changes else row
