"""The page's tables of data and settings, in plain words."""

from collections.abc import Iterator
from typing import Any

from lit_align._data.tokens.read_report import by_label, by_reason

Table = list[tuple[str, str]]

_SPLITS = {"train": "Training", "val": "Validation", "test": "Test"}
_SECTIONS = {"model": "Model", "run": "Run", "report": "This report"}


def data_tables(data: dict[str, dict[str, Any]]) -> dict[str, Table]:
    tables = {}
    for name, facts in data.items():
        role, _, part = name.partition("/")
        tables[_SPLITS.get(role, role.capitalize()) + f": {part}" * bool(part)] = list(_data_rows(facts))
    return tables


def _data_rows(facts: dict[str, Any]) -> Iterator[tuple[str, str]]:
    source = facts["from_source"]
    labels = {key: count for key, count in facts.items() if key in ("desirable", "undesirable")}
    yield "Source", facts["source"]
    yield "Format", source["format"]
    yield ("Replies", by_label(labels)) if labels else ("Pairs", f"{facts['rows']:,}")
    yield "Different prompts", f"{facts['prompts']:,}"
    yield "Kept of the whole source", f"{sum(source['kept'].values()):,} of {sum(source['read'].values()):,} rows"
    yield "Longest row allowed", f"{source['max_length']:,} tokens"
    yield "Shortened", by_reason(source["cut"]) or "none"
    yield "Left out", by_reason(source["dropped"]) or "none"
    if facts["warnings"]:
        yield "Warnings", "\n".join(facts["warnings"])


def settings_tables(settings: dict[str, dict[str, Any]]) -> dict[str, Table]:
    return {
        _SECTIONS[section]: [
            (key.replace("_", " ").capitalize(), _in_words(value))
            for key, value in values.items()
            if value not in (None, {}, [])
        ]
        for section, values in settings.items()
    }


def _in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_in_words, value))
    if not isinstance(value, dict):
        return str(value)
    if "class_path" in value:
        arguments = _in_words(value.get("init_args") or {})
        return value["class_path"].rpartition(".")[2] + f" ({arguments})" * bool(arguments)
    return ", ".join(f"{key.replace('_', ' ')}: {_in_words(item)}" for key, item in value.items() if item is not None)
