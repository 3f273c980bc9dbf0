"""Conversations in their many spellings, as lists of `role` and `content`."""

import re
import unicodedata
from collections.abc import Set
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from lit_align._data.formats.cells import as_list, decoded
from lit_align._data.formats.dialects import ROLES, TEXT_BLOCKS, read_message, read_messages, read_text, with_plain_keys
from lit_align._data.formats.example import BadRow, Turn, quote

_UNSPACED_PUNCTUATION = re.compile("[。？！：；，、」』）]")
# Thai, Lao, Myanmar, Khmer, kana and Han.
_UNSPACED_LETTER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_OPENS_A_MAPPING = re.compile(r"""\s*+\[?\s*+["']?\{""")
_SPEAKER = re.compile(rf"""\b(role|from)\\?["']\s*:\s*\\?["']\s*({"|".join(ROLES)})\s*\\?["']""", re.IGNORECASE)


def looks_like_turns(value: object) -> bool:
    """Whether this is a string that plainly holds one turn or more."""
    return isinstance(value, str) and bool(_OPENS_A_MAPPING.match(value) and _SPEAKER.search(value))


def is_chat(value: object) -> bool:
    """Return whether the value is a list of turns."""
    if not value or not isinstance(value, list):
        return False
    return all(isinstance(turn, dict) and _is_turn(turn.keys()) for turn in value)


def _is_turn(keys: Set[str]) -> bool:
    said = {"content", "parts", "tool_calls", "function_call"}
    return keys >= {"from", "value"} or ("role" in keys and not keys.isdisjoint(said))


def turns_or_text(value: Any, *, in_table: bool) -> Any:
    """Return the value's turns, or else its text. Only in a table's cell can a string stand for turns."""
    if in_table and looks_like_turns(value):
        with suppress(BadRow):
            return read_turns(value)
    if not isinstance(value, list | dict):
        return read_text(value)
    with suppress(BadRow):
        if all(isinstance(block, dict) and block.get("type") in TEXT_BLOCKS for block in value):
            return read_text(value)
    return read_turns(value)


def read_turns(value: Any) -> list[Turn]:
    """Return a conversation as our turns."""
    return [turn for message in read_messages(value) for turn in read_message(message)[0]]


def read_tools(value: Any) -> list[Any] | None:
    if not value:
        return None
    tools = decoded(value)
    if not isinstance(tools, list) or not all(isinstance(decoded(tool), dict) for tool in tools):
        raise BadRow(f"tools must be a list of JSON schemas, not {quote(value)}")
    return [each for tool in tools for each in _as_functions(decoded(tool))] or None


def _as_functions(tool: dict[str, Any]) -> list[Any]:
    """Return a tool as OpenAI's chat API spells it, which templates expect. A bare schema stays as it is."""
    plain = with_plain_keys(tool, "tool", "tool_spec")
    if schema := plain.get("json_schema", plain.get("tool.json_schema")):  # OpenInference
        return read_tools([schema]) or []
    is_flat = "name" in plain and (plain.get("type") == "function" or "input_schema" in plain)
    functions = []
    for declared in as_list(plain.get("function_declarations", [plain] if is_flat else [])):
        function = with_plain_keys(declared) if isinstance(declared, dict) else {}
        schema = function.get("parameters", function.get("input_schema", function.get("parameters_json_schema")))
        if isinstance(schema, dict):
            function["parameters"] = schema.get("json", schema)
        function = {key: function[key] for key in ("name", "description", "parameters") if key in function}
        functions.append({"type": "function", "function": function})
    return functions or [tool]


def is_padded(tools: Any) -> bool:
    """Whether the row has been through Arrow, which gives each tool every tool's parameters. No schema is null."""
    for tool in as_list(tools):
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
    ends = [letter.end() for letter in _UNSPACED_LETTER.finditer(shared)]
    for end in reversed(ends):  # a letter stays with the marks that follow it
        if not any(unicodedata.category(side[end : end + 1] or " ").startswith("M") for side in sides):
            return end
    return 0
