"""A logged conversation whose retries and edits branch. A turn's context is its own ancestors."""

import re
from collections import Counter
from typing import Any

from lit_align._data.formats.columns import value_at
from lit_align._data.formats.dialects import Message, read_turn
from lit_align._data.formats.example import BadRow, Turn, quote
from lit_align._data.formats.turns import raw_turns
from lit_align._data.formats.unread import snake_case

_ID = re.compile(r"((message|msg|turn|node)?_?)(id|uuid|uid)")
_PARENT = re.compile(rf"(parent|prev|previous|(in_)?reply_to)_?({_ID.pattern})|parent(_message)?|(in_)?reply_to")
_RATINGS = ("rating", "label")


class Tree:
    """A conversation's turns, each with its parent. Without parents in the log, each turn follows the one before.

    `rated_by` is the dotted path of a turn's rating. `only_replies_linked` says that a question with a null
    parent starts no new branch, unless other questions have a parent.
    """

    def __init__(self, value: Any, rated_by: str | None = None, *, only_replies_linked: bool = False) -> None:
        self.raw = raw_turns(value)
        read = [read_turn(message) for message in self.raw]
        self.turns = [turn for turn, _ in read]
        self._rating_keys = (snake_case(rated_by),) if rated_by else _RATINGS
        self.unused_keys = {key for _, rest in read for key in rest}
        self.unused_keys -= {key.partition(".")[0] for key in self._rating_keys}
        self.links: Counter[str] = Counter()  # how many questions are "linked" to a turn, and how many are "loose"
        self.parents = list(range(-1, len(self.raw) - 1))
        named = [_parent_of(message) for message in self.raw]
        if any(named):
            self.unused_keys = {key for key in self.unused_keys if not (_ID.fullmatch(key) or _PARENT.fullmatch(key))}
            self._link(named, only_replies_linked)
        self._paths: dict[int, list[Turn]] = {-1: []}

    def _link(self, named: list[str | None], only_replies_linked: bool) -> None:
        """Set each turn's parent from the id that it names: None if it has no such key, and "" if that is null."""
        places = _places(self.raw, set(named))
        if not places and len(set(filter(None, named))) == 1:  # the id of the chat, and of no turn
            return
        spoken = [at for at, turn in enumerate(self.turns) if turn["role"] not in ("system", "developer")]
        questions = [at for at in spoken if self.turns[at]["role"] == "user"]
        self.links["linked"] = sum(named[at] in places for at in questions[1:])
        self.links["loose"] = sum(named[at] == "" for at in questions[1:])
        # Some products give the first turn a made-up parent.
        made_up = next((named[at] for at in spoken if named[at] not in places), None)
        for at, parent in enumerate(named):
            has_id = any(map(_ID.fullmatch, self.raw[at]))
            unsaid = parent is None or (parent == "" and only_replies_linked)
            if parent in places:
                self.parents[at] = places[parent]
            elif parent and parent != made_up and at in spoken:
                raise BadRow(f"a turn's parent, {quote(parent)}, is not in the conversation")
            elif parent or (has_id and (self.links["linked"] or not unsaid)):
                self.parents[at] = -1
        for at in sorted(set(range(len(named))) - set(spoken), reverse=True):
            if named[at] not in places:
                self._put_before_next(at)
        if len(self.depth_first()) < len(named):
            raise BadRow("some turns are their own ancestors")

    def _put_before_next(self, system: int) -> None:
        """Put a system turn that lies outside the tree before the next turn, and before that one's later retries."""
        later = range(system + 1, len(self.parents)) or range(system if self.parents[system] < 0 else 0)
        parent = self.parents[system + 1] if system + 1 < len(self.parents) else -1
        if parent == system:
            parent = self.parents[system]
        elif system in self.parents:
            return
        for at in later:
            if self.parents[at] == parent:
                self.parents[at] = system
        self.parents[system] = parent

    def named_by(self, message_id: Any) -> int | None:
        """Return the turn that has this id."""
        for at, message in enumerate(self.raw):
            if any(_ID.fullmatch(key) and str(value) == str(message_id) for key, value in message.items()):
                return at
        return None

    def rating(self, at: int) -> Any:
        """Return a turn's rating as the log has it. Only the assistant's turns have one."""
        if self.turns[at]["role"] != "assistant":
            return None
        ratings = (value_at(self.raw[at], key) for key in self._rating_keys)
        return next((rating for rating in ratings if rating is not None), None)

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
        children: dict[int, list[int]] = {}
        for at, parent in enumerate(self.parents):
            children.setdefault(parent, []).append(at)
        order, waiting = [], children.get(-1, [])[::-1]
        while waiting:
            order.append(waiting.pop())
            waiting += children.get(order[-1], [])[::-1]
        return order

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


def _parent_of(message: Message) -> str | None:
    names = [str(value) for key, value in message.items() if _PARENT.fullmatch(key)]
    return max(names, key=bool, default=None)


def _places(messages: list[Message], named: set[str | None]) -> dict[str | None, int]:
    """Return each turn's index by its id. Of several kinds of id, the one that most parents name counts."""
    keys = Counter(key for message in messages for key in message if _ID.fullmatch(key) and str(message[key]) in named)
    if not keys:
        return {}
    [(key, _)] = keys.most_common(1)
    ids = [(str(message[key]), at) for at, message in enumerate(messages) if key in message]
    if len(dict(ids)) < len(ids):
        raise BadRow("two turns have the same id")
    return dict(ids)
