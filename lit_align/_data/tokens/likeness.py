"""Hashes that are equal for near copies: rows that differ only in spacing, letter case, or a system turn."""

import json
import re
from typing import Any

import xxhash

from lit_align._data.formats.example import Example, Turn

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MOMENT = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?|\b(mon|tues|wednes|thurs|fri|satur|sun)day\b"
    rf"|\b\d\d? {_MONTH}( \d{{4}})?|\b{_MONTH} \d\d?(, \d{{4}})?"
)


def likeness_keys(example: Example) -> dict[str, Any]:
    """Return the hashes of the prompt without its times, of the prompt without its system turns, and of each reply."""
    chat = example.as_chat()
    system = [_MOMENT.sub("", turn["content"].casefold()) for turn in chat.prompt if _is_system(turn)]
    question = _hash([_content(turn) for turn in chat.prompt if not _is_system(turn)])
    return {
        "alike": _hash([str(question), *system]),
        "question": question,
        "answers": [_hash([_content(turn) for turn in reply]) for reply in chat.completions],
    }


def _is_system(turn: Turn) -> bool:
    return turn["role"] in ("system", "developer")


def _content(turn: Turn) -> str:
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return turn["content"] + json.dumps(calls) if calls else turn["content"]


def _hash(texts: list[str]) -> int:
    bare = "\0".join("".join(text.casefold().split()) for text in texts)
    return xxhash.xxh3_64_intdigest(bare.encode(errors="replace")) >> 8
