"""A logged conversation whose retries and edits branch. A turn's context is its own ancestors."""

import re
from collections import Counter
from collections.abc import Container
from typing import Any

from lit_align._data.formats.columns import value_at
from lit_align._data.formats.dialects import Message, read_message, read_messages
from lit_align._data.formats.example import BadRow, Turn, quote
from lit_align._data.formats.unread import EDITED, snake_case

_ID = re.compile(r"((message|msg|turn|node)?_?)(id|uuid|uid)")
_PARENT = re.compile(rf"(parent|prev|previous|(in_)?reply_to)_?({_ID.pattern})|parent(_message)?|(in_)?reply_to")
_RATINGS = ("rating", "label")


class Tree:
    """A conversation's messages, each with its parent. Without parents in the log, each follows the one before.

    `rated_by` is the dotted path of a turn's rating. `only_replies_linked` says that a question with a null
    parent starts no new branch, unless other questions have a parent.
    """

    def __init__(self, value: Any, rated_by: str | None = None, *, only_replies_linked: bool = False) -> None:
        self.raw = read_messages(value)
        read = [read_message(message) for message in self.raw]
        self.said = [turns for turns, _ in read]  # a message may hold tool results, which are turns of their own
        self.roles = ["assistant" if turns[0]["role"] == "assistant" else turns[-1]["role"] for turns in self.said]
        self._rating_keys = (snake_case(rated_by),) if rated_by else _RATINGS
        self.unused_keys = {key for _, rest in read for key in rest}
        self.unused_keys -= {key.partition(".")[0] for key in self._rating_keys}
        self.links: Counter[str] = Counter()  # how many questions are "linked" to a turn, and how many are "loose"
        self.parents = list(range(-1, len(self.raw) - 1))
        named = [_parent_of(message) for message in self.raw]
        if any(named):
            self.unused_keys = {key for key in self.unused_keys if not (_ID.fullmatch(key) or _PARENT.fullmatch(key))}
            self._link(named, only_replies_linked)
        self.children: dict[int, list[int]] = {}
        for at, parent in enumerate(self.parents):
            self.children.setdefault(parent, []).append(at)
        self._order = self._depth_first()
        if len(self._order) < len(named):
            raise BadRow("some turns are their own ancestors")
        self.replies = [at for at in self._order if self.roles[at] == "assistant"]
        self._paths: dict[int, list[Turn]] = {-1: []}

    def _link(self, named: list[str | None], only_replies_linked: bool) -> None:
        """Set each turn's parent from the id that it names: None if it has no such key, and "" if that is null."""
        places = _places(self.raw, set(named))
        if not places and len(set(filter(None, named))) == 1:  # the id of the chat, and of no turn
            return
        spoken = [at for at, role in enumerate(self.roles) if role not in ("system", "developer")]
        questions = [at for at in spoken if self.roles[at] == "user"]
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
        """Return a reply's rating as the log has it."""
        ratings = (value_at(self.raw[at], key) for key in self._rating_keys)
        return next((rating for rating in ratings if rating is not None), None)

    def edit(self, at: int) -> str | None:
        """Return the user's own wording of a reply, if it differs from the model's."""
        texts = [self.raw[at].get(key) for key in EDITED]
        if "original_content" in self.raw[at]:
            texts.append(self.said[at][-1]["content"])
        written = self._written(at)[-1]["content"].strip()
        return next((text for text in texts if isinstance(text, str) and text.strip() not in ("", written)), None)

    def _written(self, at: int) -> list[Turn]:
        """Return a reply as the model wrote it. Open WebUI keeps that aside once the user has edited it."""
        *before, last = self.said[at]
        original = self.raw[at].get("original_content")
        return [*before, last | {"content": original}] if isinstance(original, str) else self.said[at]

    def reply(self, at: int, start: int | None = None) -> tuple[list[Turn], list[Turn]]:
        """Return a reply's prompt, and its turns from the message `start` on. By default that is its last turn."""
        turns = self.path(self.parents[at]) + self._written(at)
        while turns[-1]["role"] != "assistant":
            turns.pop()
        first = len(turns) - 1 if start is None else len(self.path(self.parents[start]))
        return turns[:first], turns[first:]

    def path(self, at: int) -> list[Turn]:
        """Return a turn behind its ancestors."""
        unknown = []
        while at not in self._paths:
            unknown.append(at)
            at = self.parents[at]
        path = self._paths[at]
        for at in reversed(unknown):
            path = self._paths[at] = path + self.said[at]
        return path

    def _depth_first(self) -> list[int]:
        """Return all messages in an order in which neighbours share most of their ancestors."""
        order, waiting = [], self.children.get(-1, [])[::-1]
        while waiting:
            order.append(waiting.pop())
            waiting += self.children.get(order[-1], [])[::-1]
        return order

    def leaves(self) -> list[int]:
        """Return the turns that end a branch."""
        return [at for at in self._order if at not in self.children]

    def exchange_start(self, at: int, rated: Container[int]) -> int:
        """Return the assistant's first turn since the user last spoke, or since a turn with its own rating."""
        start = at
        while (at := self.parents[at]) >= 0 and at not in rated and self.roles[at] in ("assistant", "tool"):
            if self.roles[at] == "assistant":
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
