"""Reads `data.feedback`: a table of scores that lie apart from the text that they rate."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from lit_align._core.errors import UserError
from lit_align._data.files.locate import open_source
from lit_align._data.files.reader import as_time
from lit_align._data.formats.cells import decoded
from lit_align._data.formats.columns import listed
from lit_align._data.formats.example import BadRow, quote
from lit_align._data.formats.feedback import EMPTY, KEYS, OWN_IDS, Feedback, Score, as_id, id_columns
from lit_align._data.formats.labels import as_number, word_meaning
from lit_align._data.formats.unread import snake_case
from lit_align._data.settings import DataSettings

# The columns of each meaning. The first that is filled counts.
_NAMES = ("gen_ai.evaluation.name", "annotation_name", "score_name", "name", "key", "metric")
_SOURCES = ("annotator_kind", "feedback_source.type", "feedback_source", "source")
_PEOPLE = ("author_user_id", "user_id", "feedback_source.user_id", "rater_id", "annotator_id", "user", "identifier")
_TIMES = ("updated_at", "modified_at", "timestamp", "created_at", "time_unix_nano", "time")
_VALUES = (
    "string_value",  # Langfuse's `value` of a category is only its index
    *("score", "value", "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label"),
    *("rating", "label", "vote", "thumb", "thumbs", "thumbs_up", "liked", "feedback", "stars"),
)
_WRAPPERS = ("attributes", "context", "result")  # their keys count as the row's columns

Row = dict[str, Any]  # a score's values by their dotted paths, in snake case


class _Vote(NamedTuple):
    """One row of the table."""

    value: Any
    time: Any
    place: str  # its file and line


def read_feedback(settings: DataSettings) -> Feedback | None:
    """Return the scores that the settings name. Of one person's scores for a reply, the latest counts."""
    if settings.feedback is None:
        return None
    source = open_source(settings.feedback, "feedback", settings.encoding)
    names = [name.strip() for name in (settings.feedback_name or "").split(",")]
    skipped = 0
    kinds: Counter[tuple[str, ...]] = Counter()  # of scores, by their name and source
    votes: defaultdict[tuple[str, str], dict[str, list[_Vote]]] = defaultdict(dict)  # by what is rated, and by whom
    for file, line, _, raw in source.records(_is_known):
        place = f"{source.files[file]}:{line}"
        try:
            for row in _scores_in(raw):
                kind, value = _kind_and_value(row, names[0])
                kinds[kind] += 1
                if any(_is_chosen(kind, name) for name in names):
                    key, its_id = _rated_by(row, settings.feedback_key)
                    people = votes[key, its_id or f"(none {kinds.total()})"]  # one with no id is counted all the same
                    people.setdefault(as_id(_first(row, _PEOPLE)), []).append(_Vote(value, _first(row, _TIMES), place))
        except BadRow as error:
            if not (settings.skip_bad_rows and isinstance(raw, BadRow)):
                raise UserError(f"data.feedback: {place}: {error}.") from None
            skipped += 1
    _require_named(kinds, names, source.name)
    scores = {}
    for rated, people in votes.items():
        scores[rated] = _agreed([_latest(own) for own in people.values()], settings.label_threshold)
    used = {key for key, _ in scores}
    return Feedback(scores, (*(key for key in KEYS if key in used), *sorted(used - set(KEYS))), skipped)


def _is_known(column: str) -> bool:
    return snake_case(column) in (*KEYS, *OWN_IDS, *_NAMES, *_SOURCES, *_PEOPLE, *_TIMES, *_VALUES)


def _scores_in(raw: Any) -> Iterator[Row]:
    """Yield a record's scores: itself, or the evaluations among a span's events."""
    if not isinstance(raw, Mapping):
        raise raw if isinstance(raw, BadRow) else BadRow(f"expected a row with named columns, and found {quote(raw)}")
    row = _flattened(raw)
    if "events" not in row:
        yield row
        return
    for event in decoded(row["events"]) or ():
        if isinstance(event, Mapping) and event.get("name") == "gen_ai.evaluation.result":
            yield row | _flattened(event)


def _flattened(raw: Mapping[Any, Any], start: str = "") -> Row:
    row: Row = {}
    for key, value in raw.items():
        name = start + snake_case(key)
        if name in (*_WRAPPERS, "feedback_source"):
            value = decoded(value)
        if name == "attributes" and isinstance(value, list):  # OTLP lists them as keys with typed values
            pairs = [item for item in value if isinstance(item, Mapping) and isinstance(item.get("value"), Mapping)]
            value = {item.get("key"): _first(item["value"], tuple(item["value"])) for item in pairs}
        if isinstance(value, Mapping) and name.count(".") < 4:
            row |= _flattened(value, f"{name}.")
        else:
            wrapper, _, rest = name.partition(".")
            row[rest if rest and wrapper in _WRAPPERS else name] = value
    return row


def _first(row: Mapping[str, Any], columns: tuple[str, ...]) -> Any:
    for column in columns:
        value = row.get(column)
        if str(value).strip() not in (*EMPTY, "NaT"):
            return value
    return None


def _kind_and_value(row: Row, name: str) -> tuple[tuple[str, ...], Any]:
    """Return a score's name and source, and its value. In a table with a column for each name, `name` picks one."""
    source = _first(row, _SOURCES)
    if name and (column := snake_case(name.partition("/")[0])) in row and column not in _VALUES:
        own_name, value = name.partition("/")[0], _first(row, (column,))
    elif any(column in row for column in _VALUES):
        own_name, value = _first(row, _NAMES), _first(row, _VALUES)
    elif _first(row, _NAMES):  # a comment alone
        own_name, value = _first(row, _NAMES), None
    else:
        raise BadRow(f"there is no score; the columns are {listed(row)}. Name its column as data.feedback_name")
    return tuple(str(part).strip() for part in (own_name, source) if part is not None), value


def _is_chosen(kind: tuple[str, ...], name: str) -> bool:
    spellings = ["/".join(kind), *kind[:1]]
    return not name or name.casefold() in map(str.casefold, spellings)


def _rated_by(row: Row, key: str | None) -> tuple[str, str]:
    """Return the column in which a score names what it rates, and the id there."""
    if key is not None:
        columns = [name for name in row if name == snake_case(key) or snake_case(key).endswith(f".{name}")]
        if not columns and not any(name in row for name in KEYS):
            raise BadRow(f"data.feedback_key names {key!r}, and the columns are {listed(row)}")
        columns = columns or [snake_case(key)]
    else:
        columns = [name for name in KEYS if name in row] or id_columns(row)
        if len(columns) != 1 and not set(columns) & set(KEYS):
            raise BadRow(f"name the column with the rated reply's id as data.feedback_key. There are {listed(row)}")
    column = next((name for name in columns if as_id(row.get(name))), columns[-1])
    return column, as_id(row.get(column))


def _require_named(kinds: Counter[tuple[str, ...]], names: list[str], source: str) -> None:
    """Refuse to mix names or sources that the user has not listed: people's scores and a model's share one table."""
    if not kinds:
        raise UserError(f"data.feedback: {source} has no scores.")
    if all(sum(_is_chosen(kind, name) for kind in kinds) == 1 for name in names):
        return
    found = ", ".join(f"{quote('/'.join(kind))} ({count:,})" for kind, count in kinds.most_common(20))
    raise UserError(
        f"data.feedback: {source} holds scores of these names and sources: {found}. "
        "Set data.feedback_name to the one that holds people's ratings, or to several with commas between them."
    )


def _latest(votes: list[_Vote]) -> Score:
    """Return the score of one person's last vote: by its time, or else by the order of the table."""
    last = votes[-1]
    try:
        if len({str(vote.value) for vote in votes}) > 1 and all(vote.time is not None for vote in votes):
            last = max(reversed(votes), key=lambda vote: as_time(vote.time, "a changed score") or 0)
    except BadRow as error:
        raise UserError(f"data.feedback: {last.place}: {error}.") from None
    value = last.value
    if value is None or isinstance(value, bool):
        return value
    if (number := as_number(str(value))) is not None:
        return number
    meaning = word_meaning(str(value))
    if meaning is None:
        raise UserError(
            f"data.feedback: {last.place}: the score {quote(value)} is no number, and not one of true/false, yes/no, "
            "up/down or good/bad. Rewrite it as one of those, or choose other scores with data.feedback_name."
        )
    return meaning if isinstance(meaning, bool) else None


def _agreed(scores: list[Score], threshold: float | None) -> Score:
    """Return the majority's score. Where half of the people are for a reply and half against, it is a tie."""
    given = [score for score in scores if isinstance(score, bool | int | float)]
    if not given:
        return None
    low, high = statistics.median_low(given), statistics.median_high(given)
    is_agreed = low == high or (threshold is not None and (low >= threshold) == (high >= threshold))
    return low if is_agreed else "tie"
