"""Tells content, which the model saw or wrote, from metadata, among the keys of a turn that nothing reads."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

# Where a log keeps the user's own wording of a reply.
EDITED = ("edited_content", "edited_text", "edited", "user_edit", "corrected_content", "corrected_text", "correction")
# Names of metadata, whatever they hold.
_METADATA = re.compile(
    r"(.*_)?(ids?|uuid|time|timestamp|date|at|created|updated|tokens|usage|logprobs|models?|name|author|sender|agent"
    r"|status|reason|signature|hash|version|type|tags|topic|category|intent|title|location|device|children|parent"
    r"|user|browser|platform|provider|rating|label|annotation|comments?|reactions?|scores?|avatar|avatar_url|icon_url"
    r"|follow_ups|suggestions|artifact)"
)
# Names of what was said about a turn afterwards, even where they end as those of content do.
_AFTERWARDS = re.compile(r"(.*_)?(feedback|filter|safety|moderation|evaluation)(_.*)?|original_content")
# Names of content, even where they hold one word or an id.
_CONTENT = re.compile(
    r"(.*_)?((files?|attachments?|images?|audios?|videos?|documents?|docs)(_(ids?|urls?|paths?|names?))?"
    r"|sources|passages?|context|citations|references|memory|results?|outputs?|calls?|invocations|executions"
    r"|tools|functions|parts|blocks|text|content|system|history|prompt|instructions|thoughts?|reasoning|thinking)"
)
# Three words, an address, encoded bytes, or a run of a script that has no spaces.
_PROSE = re.compile(r"\S\s++\S++\s++\S|://|^data:|\S{100}|[\u0e00-\ud7ff]{5}")
# How the APIs say that a limit of tokens stopped a reply, as KEY=VALUE.
_AT_LIMIT = re.compile(r"(.*[._])?(finish|stop|done)_reasons?=(length|max_tokens)|reason=max_output_tokens")


@lru_cache(maxsize=4096)
def snake_case(key: str) -> str:
    """Return a key such as `parentId` or `Parent ID` as `parent_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", str(key).strip()).lower()


def was_stopped(value: object, key: str = "", depth: int = 8) -> bool:
    """Return whether a row, a response or a message says that a limit of tokens stopped its last reply."""
    if isinstance(value, Mapping) and depth:
        return any(was_stopped(item, name, depth - 1) for name, item in value.items())
    if isinstance(value, list) and value and depth:
        return was_stopped(value[-1], key, depth - 1)
    return isinstance(value, str) and bool(_AT_LIMIT.fullmatch(f"{snake_case(key)}={value[:20].lower()}"))


def unread_key(rest: Mapping[str, Any], within: str = "a turn") -> str | None:
    """Return why a turn cannot be trained, if one of the keys that were not read carries content."""
    for key, value in rest.items():
        if _carries_content(snake_case(key), value):
            return f"unread key {key[:40]!r} in {within}"
    return None


def _carries_content(key: str, value: Any) -> bool:
    if _AFTERWARDS.fullmatch(key) or key in EDITED:
        return False
    if _CONTENT.fullmatch(key):
        return not isinstance(value, int | float) and _is_filled(value)
    if key in ("channel", "recipient"):  # gpt-oss marks its reasoning and its calls so
        return str(value).startswith(("analysis", "commentary", "functions."))
    if key.endswith(("metadata", "meta", "info")) and isinstance(value, Mapping):
        return (
            unread_key({name: item for name, item in value.items() if _CONTENT.fullmatch(snake_case(name))}) is not None
        )
    if _METADATA.fullmatch(key):
        return False
    if isinstance(value, Mapping):
        return unread_key(value) is not None
    if isinstance(value, list):
        return any(_carries_content(key, item) for item in value)
    return isinstance(value, str) and bool(_PROSE.search(value))


def _is_filled(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_is_filled, value.values()))
    if isinstance(value, list):
        return any(map(_is_filled, value))
    return bool(value.strip() if isinstance(value, str) else value)
