"""What a user's retries and edits say about the replies in a chat."""

from collections.abc import Iterator
from typing import NamedTuple

from lit_align._data.formats.labels import as_number
from lit_align._data.formats.trees import Tree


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
