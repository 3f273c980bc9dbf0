"""Which of a row's columns mean what."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._data.formats.cells import ArrowRow, TableRow, decoded, without_nulls
from lit_align._data.formats.example import BadRow, quote
from lit_align._data.formats.limits import Budget, checked
from lit_align._data.formats.turns import is_padded, looks_like_turns

# Our name for a column, and its other names, the likeliest first.
_NAMES = {
    "prompt": (),
    "completion": ("output", "response"),
    "label": ("kto_tag", "rating"),
    "chosen": ("chosen_messages", "chosen_response"),
    "rejected": ("rejected_messages", "rejected_response"),
    "messages": ("conversations", "conversation"),
    "completions": ("responses", "answers", "generations"),
    "scores": ("ratings", "rewards"),
    "output_a": ("response_a", "conversation_a"),
    "output_b": ("response_b", "conversation_b"),
    "a_wins": ("winner_model_a",),
    "b_wins": ("winner_model_b",),
    "images": ("image",),
    "videos": ("video",),
    "audios": ("audio",),
    **dict.fromkeys(("score", "ranks", "winner", "reward_a", "reward_b", "question"), ()),
    **dict.fromkeys(("system", "tools", "instruction", "input", "history", "chat_template_kwargs"), ()),
    **dict.fromkeys(("preferred_output", "non_preferred_output", "ended", "completion_ids"), ()),
}
MEDIA = ("images", "videos", "audios")
_VERDICTS = ("label", "score", "winner", "a_wins", "b_wins", "reward_a", "reward_b")
_LISTS = ("messages", "tools", "history", "completions", "scores", "ranks", "ended", "completion_ids", *MEDIA)
_OPTIONAL = (*_VERDICTS, "system", "tools", "input", "history", "chat_template_kwargs")
PAIRED = ("chosen", "rejected", "output_a", "output_b", "preferred_output", "non_preferred_output")
_RANK = re.compile(r"(.*_)?(rank|ranks|ranking|rankings)")
_ID = re.compile(r"(?i:(.*[\s_.-])?(id|uuid|uid))|.*[a-z]I[dD]")


class Seen(Counter[tuple[str, Any]]):
    """How often something was met in some rows, by its kind and its value. Those of two processes can be added."""

    def of(self, kind: str) -> dict[Any, int]:
        """Return the counts of one kind's values, in the order in which they were first met."""
        return {value: count for (its_kind, value), count in self.items() if its_kind == kind and count}


@lru_cache(maxsize=4096)
def normalized(name: object) -> str:
    """A name without its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", str(name).replace("\ufeff", "").strip().lower())


@lru_cache(maxsize=4096)
def is_id(name: object) -> bool:
    return bool(_ID.fullmatch(str(name).strip()))


def ids_of(row: object) -> str | None:
    """The columns by which the user knows a row, such as `id` or `conversationId`, as JSON."""
    ids = {}
    for name, value in row.items() if isinstance(row, Mapping) else ():
        if is_id(name) and value is not None and not isinstance(value, Mapping | list):
            number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
            ids[name] = value if number else str(value)[:1000]
    return json.dumps(ids, ensure_ascii=False).encode(errors="replace").decode() if ids else None


class _Path(NamedTuple):
    """Where a value lies in a row."""

    column: Any
    steps: list[str]  # into the column's value

    def __str__(self) -> str:
        return ".".join([str(self.column).strip(), *self.steps])


class Columns:
    """The map from a source's column names to ours. With `shared`, the map also serves sources with other columns."""

    def __init__(self, mapping: Mapping[str, str | None] | None, *, shared: bool = False) -> None:
        self.mapping = {normalized(ours): theirs for ours, theirs in (mapping or {}).items()}
        self.shared = shared
        if unknown := sorted(self.mapping.keys() - _NAMES.keys()):
            raise UserError(
                f"data.columns has the key {unknown[0]!r}. Its keys are among {', '.join(_NAMES)}, "
                "and its values are your columns, as in {prompt: question}."
            )
        _refuse_reversed(self.mapping)
        self._known = {name for names in _candidates({} if shared else self.mapping).values() for name in names}
        for theirs in filter(None, self.mapping.values()):
            steps = str(theirs).split(".")
            self._known |= {normalized(".".join(steps[:end])) for end in range(1, len(steps) + 1)}
        self._paths = lru_cache(maxsize=256)(self._find_paths)  # most rows of a source have the same columns

    def knows(self, name: str) -> bool:
        return normalized(name) in self._known

    def pick(self, row: Any, seen: Seen) -> "Fields":
        if not isinstance(row, Mapping):
            raise BadRow(f"expected a row with named columns, and found {quote(row)}")
        mapping, paths = self._paths(tuple(row))
        fields = Fields(row, paths, mapping, seen)
        for ours, theirs in mapping.items():
            if ours in fields or (paths[ours] and not paths[ours][0].steps):
                seen["found", theirs] += 1
            elif theirs is not None and ours not in _OPTIONAL:
                raise BadRow(f"data.columns names {theirs!r}, and the columns are {listed(row)}")
        for name, value in row.items():
            if not _is_blank(value):
                seen["column", str(name)[:80]] += 1
        return fields

    def _find_paths(self, columns: tuple[Any, ...]) -> tuple[dict[str, str | None], dict[str, list[_Path]]]:
        """The part of the map that holds for these columns, and where each of our names may lie."""
        known = [normalized(name) for name in columns if self.knows(name)]
        if twice := [name for name in known if known.count(name) > 1]:
            raise BadRow(f"two columns are named {twice[0]!r}")
        mapping = {
            ours: theirs
            for ours, theirs in self.mapping.items()
            if not self.shared or theirs is None or _locate(columns, str(theirs))
        }
        names = _candidates(mapping) | {ours: [str(theirs)] for ours, theirs in mapping.items() if theirs is not None}
        return mapping, {ours: [p for name in names[ours] if (p := _locate(columns, name))] for ours in names}


def _refuse_reversed(mapping: Mapping[str, str | None]) -> None:
    """Refuse a column whose name says that it runs the other way than the key that it is mapped to."""
    for ours, theirs in mapping.items():
        name = normalized(str(theirs).rpartition(".")[2])
        is_score = name.removesuffix("s") in ("score", "rating", "reward")
        if (ours in ("scores", "score", "label") and _RANK.fullmatch(name)) or (ours == "ranks" and is_score):
            raise UserError(
                f"data.columns maps {ours} to {theirs!r}. A higher score is better, and a lower rank, so the direction "
                "would be a guess. Map a row's ranks as `ranks` and its scores as `scores`, or use data.transform."
            )


def _candidates(mapping: Mapping[str, str | None]) -> dict[str, list[str]]:
    """For each of our names that the user did not map, the columns that may stand for it."""
    taken = {normalized(theirs) for theirs in mapping.values() if theirs is not None}
    hidden = {*mapping, *(PAIRED if "completion" in mapping else ())}  # the user asks for single replies
    return {
        ours: [] if ours in hidden else [name for name in (ours, *others) if name not in taken]
        for ours, others in _NAMES.items()
    }


is_known = Columns(None).knows  # whether a column's name means something to us without a mapping


def _locate(keys: Iterable[Any], path: str) -> _Path | None:
    """The key with which a dotted path starts. A key may have dots of its own, so the longest wins."""
    steps, by_name = path.split("."), {normalized(key): key for key in keys}
    for end in range(len(steps), 0, -1):
        if (name := normalized(".".join(steps[:end]))) in by_name:
            return _Path(by_name[name], steps[end:])
    return None


def _follow(value: Any, steps: list[str]) -> Any:
    """The value at the end of a path, or None. In a list, a number takes one item, and a key is taken of each."""
    if not steps:
        return value
    value = decoded(value.tolist() if hasattr(value, "tolist") else value)
    if isinstance(value, list | tuple):
        if not re.fullmatch(r"-?\d+", steps[0]):
            return [_follow(item, steps[1:] if steps[0] == "*" else steps) for item in value]
        return _follow(value[int(steps[0])], steps[1:]) if -len(value) <= int(steps[0]) < len(value) else None
    path = _locate(value, ".".join(steps)) if isinstance(value, Mapping) else None
    return path and _follow(value[path.column], path.steps)


def value_at(row: Mapping[Any, Any], path: str) -> Any:
    """Return the value that a column's name or a dotted path leads to, or None."""
    found = _locate(row, path)
    return found and _follow(row[found.column], found.steps)


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


class Fields:
    """One row's columns under our names, without the null ones.

    A value is checked, and its column counts as used, only once it is read. So any other column may hold anything.
    """

    def __init__(
        self, row: Mapping[Any, Any], paths: dict[str, list[_Path]], mapping: dict[str, str | None], seen: Seen
    ) -> None:
        self.row, self.in_table = row, isinstance(row, TableRow)
        self._paths, self._mapping, self.seen = paths, mapping, seen
        self.has_serialized_turns = False  # in a string that is trained as text
        self._found: dict[str, tuple[_Path, Any]] = {}
        self._read: dict[str, Any] = {}
        self._budget = Budget()
        for ours, candidates in paths.items():
            for path in candidates:
                value = _follow(row[path.column], path.steps)
                if value is not None and (ours not in self._found or (self.in_table and not self.filled(ours))):
                    self._found[ours] = path, value
        self._padded = isinstance(row, ArrowRow)
        if not self._padded and self.filled("tools"):
            self._padded = is_padded(checked(self._found["tools"][1]))

    def __contains__(self, ours: str) -> bool:
        return ours in self._found

    def __getitem__(self, ours: str) -> Any:
        if ours not in self._read:
            path, value = self._found[ours]
            self.seen["used", str(path.column)[:80]] += 1
            value = self._budget.checked(value)
            if self._padded:  # a JSON string among the values keeps its own nulls
                is_saved = self.in_table and (ours == "tools" or looks_like_turns(value))
                value = without_nulls(decoded(value) if is_saved else value)
            self._read[ours] = value if ours in _LISTS else _single(value, verdict=ours in _VERDICTS)
        return self._read[ours]

    def get(self, ours: str, default: Any = None) -> Any:
        return self[ours] if ours in self._found else default

    def filled(self, ours: str) -> bool:
        return ours in self._found and not _is_blank(self._found[ours][1])

    def holds_something(self, ours: str) -> bool:
        """Whether the value is neither blank nor an empty list. It may be of any type."""
        if not self.filled(ours):
            return False
        value = decoded(self._found[ours][1])
        return len(value) > 0 if isinstance(value, Sized) else bool(value) and value == value

    def has_column(self, ours: str) -> bool:
        """Whether the row has such a column, even a null one, or the user says that it should."""
        return bool(self._paths[ours]) or self.is_mapped(ours)

    def is_mapped(self, ours: str) -> bool:
        return self._mapping.get(ours) is not None

    def name(self, ours: str) -> str:
        """What the user calls the column."""
        return str(self._found[ours][0])

    def put(self, ours: str, value: Any, like: str) -> None:
        """From now on that name means `value`, which was taken out of the column `like`."""
        self._found[ours], self._read[ours] = self._found[like], value

    def adopt(self, ours: str, column: str, value: Any) -> None:
        """From now on that name means `value`, which lies in `column`, and is still to be checked."""
        self._found[ours] = _Path(column, []), value

    def lacks(self, ours: str) -> bool:
        """Return whether the row has no such value, and the user neither named nor hid its column."""
        return not self.filled(ours) and ours not in self._mapping

    def unchecked(self, ours: str) -> Any:
        return self._found[ours][1]

    def take_unchecked(self, ours: str) -> Any:
        """Return a value that may be no text, and hide its column."""
        path, value = self._found.pop(ours)
        self.seen["used", str(path.column)[:80]] += 1
        return value

    def rewrite(self, ours: str, change: Callable[[Any], Any]) -> None:
        """Change a value before it is read, if the row has it."""
        if ours in self._found:
            path, value = self._found[ours]
            self._found[ours] = path, change(value)

    def hide(self, *names: str) -> None:
        for ours in names:
            self._found.pop(ours, None)

    def note_serialized_turns(self, *, ambiguous: bool) -> None:
        """Note that a string which looks like turns is trained as text."""
        self.has_serialized_turns |= ambiguous
        self.remark("some text looks like a serialized turn, and is trained as text")

    def remark(self, text: str) -> None:
        """Something that the user should check, which is told once for the whole source."""
        self.seen["remark", text] += 1

    @contextmanager
    def reading(self, ours: str) -> Iterator[Any]:
        """Gives the value. An error in it names the column, which may be one that was not meant for us."""
        value = self[ours]
        try:
            yield value
        except BadRow as error:
            raise BadRow(
                f"in the column {self.name(ours)!r}, {error}. If that column is not the row's {ours}, hide it with "
                f"data.columns: {{{ours}: null}}. data.transform can rewrite it"
            ) from None


def _single(value: Any, *, verdict: bool) -> Any:
    """A list of one value is that value, as annotation tools export a single answer."""
    value = decoded(value) if verdict else value
    while isinstance(value, list):
        items = [item for item in value if item is not None] if verdict else value
        if verdict and not items:
            return None
        if len(items) != 1 or isinstance(items[0], dict) or looks_like_turns(items[0]):
            break
        value = items[0]
    return value


def listed(row: Mapping[Any, Any]) -> str:
    return ", ".join(quote(name) + " (null)" * (value is None) for name, value in list(row.items())[:40]) or "none"
