"""Makes examples of a chat log: of its rated turns, of its retries and edits, or of its branches."""

import re
from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

from lit_align._data.formats.assemble import read_tools, with_system
from lit_align._data.formats.columns import Fields, normalized
from lit_align._data.formats.example import BadRow, Dropped, Example, Turn, quote
from lit_align._data.formats.labels import as_number
from lit_align._data.formats.trees import Tree
from lit_align._data.formats.turns import split_turns
from lit_align._data.formats.unread import snake_case, was_stopped

Ratings = Mapping[int, bool | Dropped]  # of the messages that have one, by their places in the log


class Signal(NamedTuple):
    """The label that a retry or an edit gives to one of the model's replies."""

    kind: str  # as `data.signals` names it
    messages: list[int]  # of the reply: its tool calls and their results, and then its answer
    desirable: bool


def signals_in(tree: Tree) -> Iterator[Signal]:
    """Yield a signal for each edited reply, and then for each reply that was retried or is a retry."""
    yield from (Signal("edit", [at], False) for at in tree.replies if tree.edit(at))
    for siblings in tree.children.values():
        if len(siblings) < 2:
            continue
        tries = [_exchange(tree, at) for at in _oldest_first(tree, siblings) if tree.roles[at] == "assistant"]
        tries = [messages for messages in tries if messages]
        if len(tries) < 2:
            continue
        went_on = [any(tree.roles[at] == "user" for at in tree.children.get(each[-1], ())) for each in tries]
        if not any(went_on):  # nothing tells what the user made of the last try
            del tries[-1], went_on[-1]
        yield from map(Signal, ["retry"] * len(tries), tries, went_on)


def _exchange(tree: Tree, start: int) -> list[int]:
    """Return the messages from a reply's start to its answer. One that failed, or that branches, has none."""
    messages = [start]
    while following := [at for at in tree.children.get(messages[-1], ()) if tree.roles[at] in ("assistant", "tool")]:
        if len(following) > 1:
            return []
        messages += following
    is_answered = tree.roles[messages[-1]] == "assistant" and "weight" not in tree.said[messages[-1]][-1]
    return messages if is_answered else []


def _oldest_first(tree: Tree, siblings: list[int]) -> list[int]:
    """Return messages by their times, or else in the order of the log, which may run backwards."""
    for key in ("created_at", "timestamp", "create_time", "time"):
        times = {at: tree.raw[at].get(key) for at in siblings}
        if None not in times.values():
            return sorted(siblings, key=lambda at: (as_number(times[at]) or 0, str(times[at])))
    return sorted(siblings, reverse=tree.parents[siblings[0]] > siblings[-1])


class ChatLog:
    """The conversation in a row's `messages`. `only_replies_linked` is as for a `Tree`."""

    def __init__(self, fields: Fields, *, only_replies_linked: bool) -> None:
        self._fields = fields
        rated_by = _turns_label(fields)
        is_one_chat = fields.filled("label") and not rated_by
        with fields.reading("messages") as value:
            self.tree = Tree(value, rated_by, only_replies_linked=is_one_chat or only_replies_linked)
        fields.seen.update(("column", f"{fields.name('messages')}.{key}"[:80]) for key in self.tree.unused_keys)
        fields.seen.update({("question", kind): count for kind, count in self.tree.links.items()})

    def rated(self, ratings: Ratings, *, covers_exchange: bool) -> Iterator[Example]:
        """Yield an example for each message that is rated up or down."""
        for at, label in ratings.items():
            if isinstance(label, bool):
                start = self.tree.exchange_start(at, ratings) if covers_exchange else None
                prompt, reply = self.tree.reply(at, start)
                yield self._example(prompt, reply, at)._replace(desirable=label, turn=at)

    def signalled(self, ratings: Ratings, wanted: Sequence[str]) -> Iterator[Example]:
        """Yield an example for each of the `wanted` signals, and count them all. A rating outranks a signal."""
        seen, labelled = self._fields.seen, set(ratings)
        seen.update({("turns", "replies"): len(self.tree.replies), ("turns", "rated"): len(ratings)})
        for kind, messages, desirable in signals_in(self.tree):
            at = messages[-1]
            rating = ratings.get(at)
            seen["turns", kind] += not desirable
            if isinstance(rating, bool):
                seen["turns", f"{kind} agrees" if rating == desirable else f"{kind} disagrees"] += 1
            if kind not in wanted:
                continue
            prompt, reply = self.tree.reply(at, messages[0] if kind == "retry" else None)
            example = self._example(prompt, reply, at)._replace(desirable=desirable, turn=at)
            if labelled.isdisjoint(messages):
                yield example
            if kind == "edit" and rating in (None, False):
                edited = [*reply[:-1], reply[-1] | {"content": self.tree.edit(at)}]
                yield example._replace(completions=(edited,), desirable=True, edited=True, ended=True)
            labelled.add(at)

    def labelled_end(self) -> int:
        """Return the message that the row's own label is for: the one that another column names, or the last."""
        if (named := _named_reply(self._fields, self.tree)) is not None:
            return named
        end, *others = self.tree.leaves() or [-1]
        if others:
            raise BadRow("the conversation branches, so it is not clear which reply its label rates; rate the turns")
        while end >= 0 and self.tree.roles[end] != "assistant":
            end = self.tree.parents[end]
        return end

    def branches(self, ends: list[int], *, as_prompts: bool = False, whole: bool = False) -> Iterator[Example]:
        """Yield each branch's last reply. For SFT on a `whole` chat, yield all replies that no earlier branch had."""
        earlier: list[Turn] = []
        for end in ends or [-1]:
            turns, start = list(self.tree.path(end)), None
            if as_prompts and turns and turns[-1]["role"] != "assistant":
                start, turns = len(turns), [*turns, {"role": "assistant", "content": ""}]
            elif whole:
                shared = sum(mine is theirs for mine, theirs in zip(turns, earlier, strict=False))
                start = max(shared, next((at for at, turn in enumerate(turns) if turn["role"] == "user"), 0))
                if earlier and all(turn["role"] != "assistant" for turn in turns[start:]):
                    continue
                earlier = list(turns)
            prompt, (reply,) = split_turns([turns], start)
            yield self._example(prompt, reply, end)

    def _example(self, prompt: list[Turn], reply: list[Turn], end: int) -> Example:
        """Return the example of a reply that ends in this message. The row's own columns speak of the last one."""
        fields, is_last = self._fields, end == len(self.tree.raw) - 1
        stopped = was_stopped(self.tree.raw[end]) or (is_last and was_stopped(fields.row))
        return Example(with_system(fields, prompt), (reply,), tools=read_tools(fields), ended=not stopped)


def _turns_label(fields: Fields) -> str | None:
    """Return the key that rates each turn, where the label is mapped to one, as in `messages.feedback`."""
    label, column = fields.name("label") if "label" in fields else "", fields.name("messages") + "."
    if not label.startswith(column) or re.match(r"-?\d+(\.|$)", key := label.removeprefix(column)):
        return None
    return key.removeprefix("*.")


def _named_reply(fields: Fields, tree: Tree) -> int | None:
    """Return the turn that a row's label is for, where another column names it by its id or its place."""
    columns = {
        snake_case(name): value for name, value in fields.row.items() if isinstance(value, str | Real) and value != ""
    }
    for name in ("rated_message_id", "message_id", "reply_id", "response_id", "turn_id"):
        at = tree.named_by(columns[name]) if name in columns else None
        if at is not None and at in tree.replies:
            return at
    # Gradio's log has `index` beside `flag`. In another table, `index` numbers the rows.
    for name in ("message_index", "message_idx", *(["index"] if "flag" in map(normalized, fields.row) else [])):
        if name in columns:
            if (place := as_number(columns[name])) not in tree.replies:
                raise BadRow(f"the column {name!r} holds {quote(columns[name])}, and that turn, from 0, is no reply")
            return int(place)
    return None
