"""Hashes of a row's text. Some are equal for near copies, which differ in spacing, letter case or a system turn."""

import json
import re
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import xxhash

from lit_align._core.identity import hash_of
from lit_align._data.formats.example import Example, Turn
from lit_align._data.tokens.sharing import common_length

_MOST_GREETINGS = 3  # rated turns in a row, with which different conversations may start alike
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MOMENT = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?|\b(mon|tues|wednes|thurs|fri|satur|sun)day\b"
    rf"|\b\d\d? {_MONTH}( \d{{4}})?|\b{_MONTH} \d\d?(, \d{{4}})?"
)


class _State(NamedTuple):
    """The hashes of a prompt's first turns."""

    exact: Any
    question: Any  # without system turns
    asked: bool  # whether `question` holds a turn
    system: tuple[str, ...]
    known: int  # how many of the prompt's earlier keys there are so far


class TextKeys:
    """Hashes a series of examples. Turns that a prompt shares with the one before are not hashed again."""

    def __init__(self) -> None:
        self._turns: list[Turn] = []
        self._states = [_State(blake2b(digest_size=7), xxhash.xxh3_64(), False, (), 0)]  # before each turn, and after
        self._earlier: list[int] = []  # the hash of the prompt as it stood before each of the assistant's turns
        self._groups: set[int] = set()

    def of(self, example: Example) -> dict[str, Any]:
        """Return the token cache's columns that are hashes of text."""
        chat = example.as_chat()
        shared = common_length(chat.prompt, self._turns)
        del self._states[shared + 1 :]
        del self._earlier[self._states[-1].known :]
        for turn in chat.prompt[shared:]:
            self._add(turn)
        self._turns, state = chat.prompt, self._states[-1]
        group, question = int.from_bytes(state.exact.digest()), state.question.intdigest() >> 8
        # Only the first few of them that are some row's prompt matter, so the list ends there.
        known = (at + 1 for at, key in enumerate(self._earlier) if key in self._groups)
        end = next(islice(known, _MOST_GREETINGS, None), None)
        self._groups.add(group)
        return {
            "group": group,
            "earlier": self._earlier[:end] if end else [*self._earlier, group],
            "alike": _hash([str(question), *state.system]),
            "question": question,
            "answers": [_hash([_content(turn) for turn in reply]) for reply in chat.completions],
            "text": int(hash_of([group, example.tools, example.template_kwargs, example.completions])[:14], 16),
        }

    def _add(self, turn: Turn) -> None:
        exact, question, asked, system, _ = self._states[-1]
        if turn["role"] == "assistant":
            self._earlier.append(int.from_bytes(exact.digest()))
        exact = exact.copy()
        exact.update(json.dumps({key: turn[key] for key in turn if key != "weight"}, sort_keys=True).encode())
        if turn["role"] in ("system", "developer"):
            system += (_MOMENT.sub("", turn["content"].casefold()),)
        else:
            question = question.copy()
            question.update(b"\0" * asked + _bare(_content(turn)))
            asked = True
        self._states.append(_State(exact, question, asked, system, len(self._earlier)))


def _content(turn: Turn) -> str:
    calls = [call["function"] for call in turn.get("tool_calls", ())]
    return turn["content"] + json.dumps(calls) if calls else turn["content"]


def _bare(text: str) -> bytes:
    return "".join(text.casefold().split()).encode(errors="replace")


def _hash(texts: list[str]) -> int:
    return xxhash.xxh3_64_intdigest(b"\0".join(map(_bare, texts))) >> 8
