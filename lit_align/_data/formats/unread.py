"""Tells content, which the model saw or wrote, from metadata, among the keys of a turn that nothing reads."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

# Names of metadata, whatever they hold.
_METADATA = re.compile(
    r"(.*_)?(ids?|uuid|time|timestamp|date|at|created|updated|tokens|usage|logprobs|models?|name|author|sender|agent"
    r"|status|reason|signature|hash|version|type|tags|topic|category|intent|title|location|device|children|parent"
    r"|feedback|rating|label|annotation|comments?|reactions?|scores?|evaluation|moderation|filter_results|safety.*"
    r"|avatar|avatar_url|icon_url|follow_ups|suggestions|artifact|edited_content)"
)
# Names of content, even where they hold one word or an id.
_CONTENT = re.compile(
    r"(.*_)?((files?|attachments?|images?|audios?|videos?|documents?|docs)(_(ids?|urls?|paths?|names?))?"
    r"|sources|passages?|context|citations|references|memory|results?|outputs?|calls?|invocations|executions"
    r"|tools|functions|parts|blocks|text|content|prompt|instructions|thoughts?|reasoning|thinking)"
)
_NOT_CONTENT = ("content_filter_results", "prompt_filter_results", "edited_content", "feedback_text")
# Three words, an address, encoded bytes, or a run of a script that has no spaces.
_PROSE = re.compile(r"\S\s++\S++\s++\S|://|^data:|\S{100}|[\u0e00-\ud7ff]{5}")


@lru_cache(maxsize=4096)
def snake_case(key: str) -> str:
    """Return a key such as `parentId` or `Parent ID` as `parent_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", str(key).strip()).lower()


def unread_key(rest: Mapping[str, Any]) -> str | None:
    """Return why a turn cannot be trained, if one of the keys that were not read carries content."""
    for key, value in rest.items():
        if _carries_content(snake_case(key), value):
            return f"unread key {key[:40]!r} in a turn"
    return None


def _carries_content(key: str, value: Any) -> bool:
    if _CONTENT.fullmatch(key) and key not in _NOT_CONTENT:
        return _holds_text(value)
    if key.endswith(("metadata", "meta", "info")) and isinstance(value, Mapping):
        return any(
            _CONTENT.fullmatch(name := snake_case(inner)) and _carries_content(name, value[inner]) for inner in value
        )
    if _METADATA.fullmatch(key) or key in _NOT_CONTENT:
        return False
    if isinstance(value, Mapping):
        return unread_key(value) is not None
    if isinstance(value, list):
        return any(_carries_content(key, item) for item in value)
    return isinstance(value, str) and bool(_PROSE.search(value))


def _holds_text(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_text, value.values()))
    if isinstance(value, list):
        return any(map(_holds_text, value))
    return isinstance(value, str) and bool(value.strip())
