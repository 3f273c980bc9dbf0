"""A logged conversation whose retries and edits branch. A turn's context is its own ancestors."""

from typing import Any

from lit_align._data.formats import turns as chat
from lit_align._data.formats.example import BadRow, Turn, quote

_IDS = ("id", "message_id", "messageid", "uuid")
_PARENTS = ("parent_id", "parentid", "parent", "parent_message_id", "parentmessageid", "parent_uuid")
_RATINGS = ("rating", "label")


class Tree:
    """A conversation's turns, each with its parent. Without parents in the log, each turn follows the one before."""

    def __init__(self, value: Any) -> None:
        self.raw = chat.raw_turns(value)
        self.turns = chat.read_turns(self.raw)
        self._is_linked = any(_first(turn, _PARENTS) not in (None, "") for turn in self.raw)
        self.parents = _parents(self.raw, self.turns) if self._is_linked else list(range(-1, len(self.raw) - 1))
        self._paths: dict[int, list[Turn]] = {-1: []}

    def rating(self, at: int) -> Any:
        """Return a turn's rating as the log has it. Only the assistant's turns have one."""
        return _first(self.raw[at], _RATINGS) if self.turns[at]["role"] == "assistant" else None

    def path(self, at: int) -> list[Turn]:
        """Return a turn behind its ancestors."""
        unknown = []
        while at not in self._paths:
            unknown.append(at)
            at = self.parents[at]
        path = self._paths[at]
        for at in reversed(unknown):
            path = self._paths[at] = [*path, self.turns[at]]
        return path

    def depth_first(self) -> list[int]:
        """Return all turns in an order in which neighbours share most of their ancestors."""
        return _depth_first(self.parents)

    def leaves(self) -> list[int]:
        """Return the turns that end a branch."""
        inner = set(self.parents)
        return [at for at in self.depth_first() if at not in inner]

    def exchange_start(self, at: int, rated: set[int]) -> int:
        """Return the assistant's first turn since the user last spoke, or since a turn with its own rating."""
        start = at
        while (at := self.parents[at]) >= 0 and at not in rated and self.turns[at]["role"] in ("assistant", "tool"):
            if self.turns[at]["role"] == "assistant":
                start = at
        return start

    def unused_keys(self) -> set[str]:
        """Return the keys of turns that nothing was read from."""
        used = {*chat.TURN_KEYS, *_RATINGS, *((*_IDS, *_PARENTS) if self._is_linked else ())}
        return {key for turn in self.raw for key in turn} - used


def _first(turn: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((turn[key] for key in keys if key in turn), None)


def _parents(raw: list[dict[str, Any]], turns: list[Turn]) -> list[int]:
    """Return the index of each turn's parent, or -1."""
    ids = [_first(turn, _IDS) for turn in raw]
    places = {str(name): at for at, name in enumerate(ids) if name is not None}
    if len(places) < sum(name is not None for name in ids):
        raise BadRow("two turns have the same id")
    named = [str(name) if (name := _first(turn, _PARENTS)) not in (None, "") else None for turn in raw]
    # A system turn that was put before the log leads every branch. Some products give the first turn a made-up parent.
    lead = 0 if ids[0] is None and turns[0]["role"] == "system" else -1
    made_up = next((name for name in named if name not in places), None) if lead < 0 else named[1]
    parents = []
    for at, parent in enumerate(named):
        if parent in places:
            parents.append(places[parent])
        elif at == lead:
            parents.append(-1)
        elif parent is None and ids[at] is None:
            parents.append(at - 1)
        elif parent in (None, made_up):
            parents.append(lead)
        else:
            raise BadRow(f"a turn's parent, {quote(parent)}, is not in the conversation")
    if len(_depth_first(parents)) < len(parents):
        raise BadRow("some turns are their own ancestors")
    return parents


def _depth_first(parents: list[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for at, parent in enumerate(parents):
        children.setdefault(parent, []).append(at)
    order, waiting = [], children.get(-1, [])[::-1]
    while waiting:
        order.append(waiting.pop())
        waiting += children.get(order[-1], [])[::-1]
    return order
