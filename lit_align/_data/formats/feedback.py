"""Joins the scores of `data.feedback` to a log's rows and turns, by their ids."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of
from lit_align._data.formats.columns import Fields, Seen, is_id, value_at
from lit_align._data.formats.example import quote
from lit_align._data.formats.trees import Tree
from lit_align._data.formats.unread import snake_case

# The columns in which a score names what it rates, the most exact first.
_OF_A_TURN = ("message_id", "turn_id")
_OF_A_CALL = ("observation_id", "span_id", "run_id", "response_id", "completion_id", "generation_id", "request_id")
_OF_A_WHOLE = ("trace_id", "conversation_id", "chat_id", "thread_id")
KEYS = (*_OF_A_TURN, *_OF_A_CALL, *_OF_A_WHOLE)
OWN_IDS = ("id", "uuid", "uid", "_id")
_OF_SOMETHING_ELSE = re.compile(r"(.*_)?(parent|user|author|rater|annotator|session|project|model|config|queue)_.*")
EMPTY = ("", "null", "NULL", "None", "nan", "\\N")  # as tools write a missing value into a table
_HEX = re.compile(r"(0x)?[0-9a-f-]{16,}")

Score = bool | float | str | None  # a thumb, a number, "tie" where people differ, or None for a withdrawn one
Join = tuple[Sequence[str], str]  # a score's column and id, and a hash of the text that it found


def as_id(value: object) -> str:
    """Return an id as text, so that 7 and 7.0 are the same, and so are the spellings of a UUID. "" is no id."""
    if isinstance(value, float):
        value = int(value) if value.is_integer() else None
    if value is None:
        return ""
    text = value.hex() if isinstance(value, bytes) else str(value).strip()
    if text in EMPTY:
        return ""
    return text.lower().removeprefix("0x").replace("-", "") if _HEX.fullmatch(text.lower()) else text


def id_columns(columns: Iterable[str]) -> list[str]:
    """Return the columns that may hold the id of a reply, and not that of a person or of another row."""
    return [name for name in columns if is_id(name) and not _OF_SOMETHING_ELSE.fullmatch(snake_case(name))]


@dataclass(frozen=True)
class Feedback:
    """The scores of `data.feedback`, one for each thing that is rated."""

    scores: dict[tuple[str, str], Score]  # by the column of the id, and the id
    keys: tuple[str, ...]  # those columns, the most exact first
    skipped: int  # malformed rows of the table

    def of_turns(self, tree: Tree, seen: Seen) -> dict[int, Score]:
        """Return the scores of a conversation's replies, by their places."""
        found: dict[int, Score] = {}
        for at in tree.replies:
            paths = _paths(tuple(tree.raw[at]), self.keys, _OF_A_WHOLE)
            for _, score in self._matches(tree.raw[at], paths, tree.said[at], seen)[:1]:
                found[at] = score
            seen["own label", None] += at not in found and tree.rating(at) is not None
        return found

    def leaves_unrated(self, fields: Fields) -> bool:
        """Return whether a row has an id with no score, and no rating or second reply of its own."""
        if any(map(fields.filled, ("label", "score", "rejected", "ranks"))):
            return False
        paths = _paths(tuple(fields.row), self.keys, ())
        return bool(paths) and not self._matches(fields.row, paths, None, Seen())

    def label(self, fields: Fields, tree: Tree | None = None) -> None:
        """Make a row's score its label. With an id and no score, the row is unrated, unless it has a label."""
        turns_have_ids = tree is not None and any(name in turn for turn in tree.raw for name in OWN_IDS)
        paths = _paths(tuple(fields.row), self.keys, _OF_A_TURN if turns_have_ids else ())
        texts = [fields.unchecked(name) for name in ("prompt", "input", "completion", "messages") if name in fields]
        found = self._matches(fields.row, paths, texts, fields.seen)
        if not found and (fields.filled("label") or fields.filled("score")):
            fields.seen["own label", None] += 1
        elif paths:
            column, score = found[0] if found else (paths[0][1], None)
            for name in ("label", "score"):
                fields.adopt(name, column, score)

    def _matches(
        self, row: Mapping[str, Any], paths: list[tuple[str, str]], text: object, seen: Seen
    ) -> list[tuple[str, Score]]:
        """Return a row's or a turn's scores, each behind the column that it was joined by."""
        found = []
        for key, path in paths:
            rated = key, as_id(row[path] if path in row else value_at(row, path))
            if rated in self.scores:
                seen["joined", (rated, hash_of(repr(text)))] += 1
                found.append((path, self.scores[rated]))
        return found

    def describe(self, joined: int) -> str:
        """Return the note on a source in which so many scores found their text."""
        note = f"data.feedback rates {len(self.scores):,} ids: {joined:,} are joined, and "
        note += f"{len(self.scores) - joined:,} have no text here"
        return f"{note}; {self.skipped:,} malformed rows of it are skipped" if self.skipped else note

    def no_match(self, columns: Iterable[str]) -> UserError:
        """Return the error for data with these columns, in which no score finds its text."""
        columns = tuple(columns)
        tried = [f"its {key!r} with {path!r}" for key, path in _paths(columns, self.keys, ())]
        tried.append(f"its {' and '.join(map(repr, self.keys))} with the ids of turns")
        key, example = next(iter(self.scores))
        return UserError(
            f"No score of data.feedback belongs to a reply in the data. The join compared {', and '.join(tried)}. "
            f"Its first {key} is {quote(example)}, and the data's columns are {', '.join(map(repr, columns[:40]))}. "
            "data.feedback_key names the scores' column. The data's must have the same name, or be `id`."
        )


@lru_cache(maxsize=256)  # most rows of a source have the same columns
def _paths(columns: tuple[str, ...], keys: tuple[str, ...], only_by_name: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return for each key the column of a row that it is compared with: that of the same name, or the row's own id."""
    by_name = {snake_case(name): name for name in columns}
    own = [by_name[name] for name in OWN_IDS if name in by_name]
    others = id_columns(columns)
    if not own and len(others) == 1 and snake_case(others[0]) not in (*_OF_A_WHOLE[1:], *keys):
        own = others
    paths = []
    for key in keys:
        if same := by_name.get(key) or by_name.get(f"context.{key}"):
            paths.append((key, same))
        elif "context" in by_name and key in ("span_id", "trace_id"):  # as in OpenTelemetry's spans
            paths.append((key, f"context.{key}"))
        if not same and own and key not in only_by_name:
            paths.append((key, own[0]))
    return paths


def count_joined(joins: Iterable[Join], source: str) -> int:
    """Return how many scores found their text. A score that fits several texts is refused."""
    joined: dict[tuple[str, ...], str] = {}
    for rated, text in joins:
        if joined.setdefault(tuple(rated), text) != text:
            raise UserError(
                f"{source}: several replies have the {rated[0]} {quote(rated[1])}, so it is not clear which one its "
                "score in data.feedback rates. Set data.feedback_key to the id of one reply, or keep only the reply "
                "that the user saw, or remove ids that no score is meant for: in the export, or with data.transform."
            )
    return len(joined)
