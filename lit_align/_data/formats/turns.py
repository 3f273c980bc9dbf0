"""Conversations in their many spellings, as lists of `role` and `content`."""

import re
import unicodedata
from collections.abc import Set
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from lit_align._data.formats.cells import decoded
from lit_align._data.formats.example import BadRow, Turn, quote
from lit_align._data.formats.limits import MAX_TURNS

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython", "tool_response"), "tool"),
}
_FOR_TEMPLATES = ("name", "tool_call_id", "reasoning_content", "reasoning", "thinking")
_MASKS = ("weight", "loss", "train")
TURN_KEYS = ("role", "from", "content", "value", "text", "tool_calls", *_FOR_TEMPLATES, *_MASKS)
_UNSPACED_PUNCTUATION = re.compile("[。？！：；，、」』）]")
# Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_OPENS_A_MAPPING = re.compile(r"""\s*+\[?\s*+["']?\{""")
_SPEAKER = re.compile(rf"""\b(role|from)\\?["']\s*:\s*\\?["']\s*({"|".join(_ROLES)})\s*\\?["']""", re.IGNORECASE)


def looks_like_turns(value: Any) -> bool:
    """Whether this is a string that plainly holds one turn or more."""
    return isinstance(value, str) and bool(_OPENS_A_MAPPING.match(value) and _SPEAKER.search(value))


def is_chat(value: Any) -> bool:
    """Return whether the value is a list of turns."""
    if not value or not isinstance(value, list):
        return False
    return all(isinstance(turn, dict) and _is_turn(turn.keys()) for turn in value)


def _is_turn(keys: Set[str]) -> bool:
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint({"content", "tool_calls"}))


def turns_or_text(value: Any, *, in_table: bool) -> Any:
    """Return the value's turns, or else its text. Only in a table's cell can a string stand for turns."""
    if in_table and looks_like_turns(value):
        with suppress(BadRow):
            return read_turns(value)
    return read_turns(value) if isinstance(value, list | dict) and not _is_blocks(value) else read_text(value)


def read_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:  # NaN is pandas' gap
        return str(value)
    if not _is_blocks(value):
        raise BadRow(f"expected text, and found {quote(value)}")
    texts = []
    for block in value:
        text = block.get("value") if block.get("text") is None else block["text"]
        if block["type"] not in ("text", "input_text", "output_text") or not isinstance(text, str):
            raise BadRow(f"a content block of type {quote(block['type'])} holds no plain text")
        texts.append(text)
    return "".join(texts)


def _is_blocks(value: Any) -> bool:
    if not value or not isinstance(value, list):
        return False
    return all(isinstance(item, dict) and "type" in item and not item.keys() & {"role", "from"} for item in value)


def _as_list(value: Any) -> list[Any]:
    value = decoded(value)
    return [decoded(item) for item in value] if isinstance(value, list) else [value]


def raw_turns(value: Any) -> list[dict[str, Any]]:
    """The turns with all their keys, in lower case. Arrow gives each turn every key, so null ones are left out."""
    turns = _as_list(value)
    if len(turns) > MAX_TURNS:
        raise BadRow(f"the conversation is longer than the limit of {MAX_TURNS:,} turns")
    for turn in turns:
        if not isinstance(turn, dict):
            raise BadRow(f"expected a turn with a role and content, and found {quote(turn)}")
    joined: list[dict[str, Any]] = []
    for turn in ({key.strip().lower(): item for key, item in turn.items() if item is not None} for turn in turns):
        if turn.get("role") == "tool_call":  # ms-swift gives each call a turn, after any text that goes with it
            speaking = joined.pop() if joined and joined[-1].get("role") == "assistant" else {}
            calls = [*_as_list(speaking.get("tool_calls", [])), turn.pop("content", None)]
            turn = speaking | turn | {"role": "assistant", "tool_calls": calls}
        joined.append(turn)
    return joined


def read_turns(value: Any) -> list[Turn]:
    return [_turn(raw) for raw in raw_turns(value)]


def _turn(raw: dict[str, Any]) -> Turn:
    speaker = str(raw.get("role", raw.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise BadRow(f"a turn's role must be system, user, assistant or tool, in {quote(raw)}")
    content, calls = raw.get("content", raw.get("value", raw.get("text"))), raw.get("tool_calls")
    if speaker == "function_call":  # ShareGPT keeps the call where the text would be
        content, calls = None, content
    if content is None and not calls:
        raise BadRow(f"a turn of the {_ROLES[speaker]} has no content")
    turn: Turn = {"role": _ROLES[speaker], "content": "" if content in (None, []) else read_text(content)}
    if calls:
        turn["tool_calls"] = [_tool_call(call) for call in _as_list(calls)]
    if turn["role"] == "assistant" and any(_masks(key, raw[key]) for key in _MASKS if key in raw):
        turn["weight"] = 0
    return turn | {key: raw[key] for key in _FOR_TEMPLATES if key in raw}


def _masks(key: str, value: Any) -> bool:
    """Return whether the value says that a turn is only context."""
    spelling = str(value).strip().lower()
    if spelling not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise BadRow(f"a turn's {key} must be 0 or 1, or false or true, and is {quote(value)}")
    return spelling in ("0", "0.0", "false")


def _tool_call(call: Any) -> dict[str, Any]:
    """Templates expect the arguments as a mapping, and would quote OpenAI's string a second time."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow(f"the tool call {quote(call)} names no function")
    function = {"name": function["name"], "arguments": decoded(function.get("arguments", {}))}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def read_tools(value: Any) -> list[Any] | None:
    if not value:
        return None
    tools = decoded(value)
    if not isinstance(tools, list) or not all(isinstance(decoded(tool), dict) for tool in tools):
        raise BadRow(f"tools must be a list of JSON schemas, not {quote(value)}")
    return [decoded(tool) for tool in tools] or None


def is_padded(tools: Any) -> bool:
    """Whether the row has been through Arrow, which gives each tool every tool's parameters. No schema is null."""
    for tool in _as_list(tools):
        for key in ("function", "parameters", "properties"):
            tool = tool.get(key, tool if key == "function" else None) if isinstance(tool, dict) else None
        if isinstance(tool, dict) and None in tool.values():
            return True
    return False


def split_turns(sides: list[list[Turn]], start: int | None = None) -> tuple[list[Turn], tuple[list[Turn], ...]]:
    """Whole conversations as one prompt and a reply each, from the assistant's first turn at or after `start`.

    With no `start`, a pair's replies begin where it first differs, and a single reply after the last question.
    """
    for side in sides:
        while side and side[-1]["role"] != "assistant":  # nothing after the last reply is scored
            side.pop()
    shortest = min(map(len, sides))
    if start is None and len(sides) == 1:
        start = max((i for i, turn in enumerate(sides[0]) if turn["role"] == "user"), default=0)
    elif start is None:
        start = next((i for i, (a, b) in enumerate(zip(*sides, strict=False)) if a != b), max(shortest - 1, 0))
    while start < shortest and all(side[start]["role"] != "assistant" for side in sides):
        start += 1
    if start >= shortest:
        raise BadRow("there is no reply of the assistant")
    if any(side[:start] != sides[0][:start] or side[start]["role"] != "assistant" for side in sides):
        raise BadRow("chosen and rejected differ before the assistant replies, so they have no common prompt")
    return sides[0][:start], tuple(side[start:] for side in sides)


def is_transcript(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "\nAssistant:" in text


def _speakers(text: str) -> list[re.Match[str]]:
    gap = "\n\n" if "\n\nAssistant:" in text else "\n"
    return list(re.finditer(rf"(?:\A\s*|{gap})(Human|Assistant):", text))


def transcript_turns(text: str) -> list[Turn]:
    marks = _speakers(text)
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    return read_turns(
        [{"role": mark[1], "content": text[mark.end() : end].strip()} for mark, end in zip(marks, ends, strict=True)]
    )


def split_text(sides: list[str]) -> tuple[str, tuple[str, ...]]:
    """Whole texts as one prompt and a reply each: at the last shared turn of a transcript, or the last shared word."""
    shared = commonprefix(sides)
    if is_transcript(shared):
        cut = max((mark.end() for mark in _speakers(shared) if mark[1] == "Assistant"), default=0)
    else:
        # The last place where a space follows a word on every side.
        gaps = (gap.start() for gap in re.finditer(r"(?<=\S)(\s|\Z)", shared))
        cut = max((at for at in gaps if all(not side[at : at + 1].strip() for side in sides)), default=0)
        cut += _unspaced_end(shared[cut:], [side[cut:] for side in sides])
    return shared[:cut], tuple(side[cut:] for side in sides)


def _unspaced_end(shared: str, sides: list[str]) -> int:
    """Return where the prompt ends in a script that has no spaces: at its last punctuation, or else its last letter."""
    if marks := list(_UNSPACED_PUNCTUATION.finditer(shared)):
        return marks[-1].end()
    ends = (letter.end() for letter in _UNSPACED_LETTER.finditer(shared))
    before_a_mark = {at for side in sides for at in range(len(shared) + 1) if _is_mark(side[at : at + 1])}
    return max((end for end in ends if end not in before_a_mark), default=0)


def _is_mark(character: str) -> bool:
    return bool(character) and unicodedata.category(character).startswith("M")
