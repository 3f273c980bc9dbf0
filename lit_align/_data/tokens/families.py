"""Which rows belong together: copies of a prompt, the turns of a conversation, and the rows of one user."""

import json
import re
from collections.abc import Sequence
from hashlib import blake2b
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from lit_align._core.identity import hash_of
from lit_align._data.formats.example import Example, Turn

_MOST_GREETINGS = 3  # rated turns in a row, with which different conversations may start alike
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_MOMENT = re.compile(
    r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?|\b(mon|tues|wednes|thurs|fri|satur|sun)day\b"
    rf"|\b\d\d? {_MONTH}( \d{{4}})?|\b{_MONTH} \d\d?(, \d{{4}})?"
)
_FIXED_QUESTION = 0.2  # a question that a larger share of the rows asks is a task, and its system turn is the input
_OVERSIZED = 0.1  # a family with a larger share of the rows may be held together by a greeting alone
_MOST_BRANCHES = 4  # a question after which conversations go on in more ways is a greeting
_NO_FAMILY = np.iinfo(np.int64).max

Link = tuple[np.ndarray, np.ndarray]  # keys, and the row of each. Rows that share a key belong together


class _State(NamedTuple):
    """The hashes of a prompt's first turns."""

    exact: Any
    question: Any  # without system turns
    asked: bool  # whether `question` holds a turn
    system: tuple[str, ...]
    known: int  # how many of the prompt's earlier keys there are so far


class TextKeys:
    """Hashes a series of examples. Turns that a prompt shares with the one before are not hashed again.

    Some hashes are equal for near copies, which differ in spacing, letter case or a system turn.
    """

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


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the number of items at the start of two lists that are equal."""
    limit = min(len(first), len(second))
    if first is second:
        return limit
    at = 0
    for size in (512, 16, 1):  # whole slices are compared much faster than their items
        while at + size <= limit and first[at : at + size] == second[at : at + size]:
            at += size
    return at


class Keys:
    """The token cache's hashes of text, for the rows of one or more sets."""

    COLUMNS = ["group", "earlier", "alike", "question", "answers", "desirable", "side_values", "record"]

    def __init__(self, sets: Sequence[pa.Table]) -> None:
        self._table = pa.concat_tables(sets)
        self.set = np.repeat(np.arange(len(sets)), [len(table) for table in sets])
        self.rows = np.arange(len(self._table))

    def __getitem__(self, column: str) -> np.ndarray:
        return self._table[column].to_numpy()

    def items(self, column: str) -> Link:
        """Return all items of a column of lists, and the row that holds each."""
        lists = self._table[column]
        return pc.list_flatten(lists).to_numpy(), np.repeat(self.rows, pc.list_value_length(lists).to_numpy())

    def side_values(self, setting: str) -> list[Any]:
        """Return each row's value in the column that a setting such as `slice_by` names, or None."""
        return [cell and json.loads(cell)[setting] for cell in self._table["side_values"].to_pylist()]


def conversations(keys: Keys, greetings: np.ndarray | None = None) -> np.ndarray:
    """Return for each row the first prompt of its conversation that is some row's prompt too, and no greeting."""
    roots = keys["group"].copy()
    earlier, owners = keys.items("earlier")
    known = np.isin(earlier, roots if greetings is None else roots[~greetings])
    rows, first = np.unique(owners[known], return_index=True)
    roots[rows] = earlier[known][first]
    return roots


def copies(keys: Keys) -> np.ndarray:
    """Return a number for each row, which near copies of a prompt share."""
    return _lowest(keys["group"], _copy_links(keys))


def families(keys: Keys, starts: np.ndarray) -> np.ndarray:
    """Return a number for each row, which copies, a user's rows and those with equal `starts` share."""
    return _lowest(starts, [(starts, keys.rows), *_copy_links(keys), owners_of(keys)])


def parted_at_greetings(keys: Keys, family: np.ndarray) -> np.ndarray:
    """Return the families, with each oversized one parted where only a greeting holds it together.

    A greeting's rows go with their own user or record. Those that have neither come last, and are never held out.
    """
    _, member, sizes = np.unique(family, return_inverse=True, return_counts=True)
    greets = _greetings(keys) & (sizes[member] > _OVERSIZED * len(family))
    if not greets.any():
        return family
    owners, owned = owners_of(keys)
    own = np.full(len(family), _NO_FAMILY)
    own[owned] = owners
    starts = np.where(greets, own, conversations(keys, greets))
    links = [(key[~greets[rows]], rows[~greets[rows]]) for key, rows in [(starts, keys.rows), *_copy_links(keys)]]
    record = (keys.set << 40) + keys["record"]
    greeted = np.flatnonzero(np.isin(record, record[greets]))
    return _lowest(starts, [*links, (owners, owned), (record[greeted], greeted)])


def _greetings(keys: Keys) -> np.ndarray:
    """Return which rows ask what several users ask, or lead to a prompt that conversations go on from in many ways."""
    question, (owners, owned) = keys["question"], owners_of(keys)
    earlier, rows = keys.items("earlier")
    goes_on = np.flatnonzero(rows[:-1] == rows[1:])
    question_of = dict(zip(keys["group"].tolist(), question.tolist(), strict=True))
    asked = np.array([question_of.get(prompt, -1) for prompt in earlier[goes_on].tolist()], np.int64)
    branches = np.isin(question, _with_more_values(asked, earlier[goes_on + 1], _MOST_BRANCHES))
    leads_there = np.isin(keys["group"], earlier[branches[rows]])
    return branches | leads_there | np.isin(question, _with_more_values(question[owned], owners, 1))


def _copy_links(keys: Keys) -> list[Link]:
    """Return the links between near copies of a prompt, and between equal replies to one question."""
    return [(keys["alike"], keys.rows), *reply_links(keys)]


def reply_links(keys: Keys) -> list[Link]:
    """Return the links between equal replies: to near copies of a prompt, and to one question under any system turn."""
    alike, question = keys["alike"], keys["question"]
    answers, rows = keys.items("answers")
    _, which, counts = np.unique(question, return_inverse=True, return_counts=True)
    is_rare = (counts[which] <= _FIXED_QUESTION * len(question))[rows]
    return [(3 * alike[rows] + answers, rows), ((3 * question[rows] + answers)[is_rare], rows[is_rare])]


def _lowest(numbers: np.ndarray, links: list[Link]) -> np.ndarray:
    """Return for each row the lowest number that it is linked to, through any number of other rows."""
    numbers = numbers.copy()
    links = [(np.unique(keys, return_inverse=True)[1], rows) for keys, rows in links]
    while True:
        before = numbers.copy()
        for key, rows in links:
            lowest = np.full(len(key), _NO_FAMILY)
            np.minimum.at(lowest, key, numbers[rows])
            np.minimum.at(numbers, rows, lowest[key])
        if np.array_equal(before, numbers):
            return numbers


def owners_of(keys: Keys) -> Link:
    """Return the links between rows with one value in `data.hold_out_by`."""
    owners = keys.side_values("hold_out_by")
    named = [row for row, owner in enumerate(owners) if owner is not None]
    return np.array([int(hash_of(owners[row])[:14], 16) for row in named], np.int64), np.array(named, np.int64)


def _with_more_values(keys: np.ndarray, values: np.ndarray, most: int) -> np.ndarray:
    """Return the keys that come with more than `most` different values."""
    pairs = np.unique(np.stack([keys, values], 1), axis=0)
    distinct, counts = np.unique(pairs[:, 0], return_counts=True)
    return distinct[counts > most]
