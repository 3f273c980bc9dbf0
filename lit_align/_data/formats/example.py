"""The one shape that every format is read into."""

import json
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

Turn = dict[str, Any]
Text = Any  # a string, or a list of turns; one example never mixes the two


class BadRow(Exception):
    """Why one row cannot be read. Whoever catches it knows the file and the line."""


class Missing(BadRow):
    """What a row lacks."""


class Dropped(NamedTuple):
    """A well-formed example with nothing to train on."""

    reason: str
    label: str = "unknown"


class Example(NamedTuple):
    """One labelled reply, or one pair, as text."""

    prompt: Text
    completions: tuple[Text, ...]  # (completion,) or (chosen, rejected)
    desirable: bool = True
    tools: list[Any] | None = None
    turn: int | None = None  # in a chat log with ratings on single turns, the index of the rated one
    template_kwargs: dict[str, Any] | None = None  # for the chat template, over the run's own

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def is_pair(self) -> bool:
        return len(self.completions) == 2

    def as_chat(self) -> "Example":
        if self.is_chat:
            return self
        replies = tuple([{"role": "assistant", "content": text}] for text in self.completions)
        return self._replace(prompt=[{"role": "user", "content": self.prompt}], completions=replies)

    def sides(self) -> list["Example"]:
        """A pair as its desirable and its undesirable reply."""
        return [self._replace(completions=(reply,), desirable=not at) for at, reply in enumerate(self.completions)]

    def to_trl(self) -> dict[str, Any]:
        if self.is_pair:
            row = {"prompt": self.prompt, "chosen": self.completions[0], "rejected": self.completions[1]}
        else:
            row = {"prompt": self.prompt, "completion": self.completions[0], "label": self.desirable}
        extras = {"tools": self.tools, "chat_template_kwargs": self.template_kwargs}
        return row | {name: value for name, value in extras.items() if value}

    def prompt_keys(self) -> list[int]:
        """A hash of the prompt as it stood before each assistant turn in it, and last, of all of it."""
        keys, state = [], blake2b(digest_size=7)
        for turn in self.as_chat().prompt:
            if turn["role"] == "assistant":
                keys.append(int.from_bytes(state.digest()))
            simple = len(turn) == 2 and len(turn["content"]) < 10_000
            state.update(_simple_turn(turn["role"], turn["content"]) if simple else _serialized(turn))
        return [*keys, int.from_bytes(state.digest())]


class Scored(NamedTuple):
    """Replies to one prompt, of which pairs are still to be made."""

    examples: list[Example]  # of one reply each
    scores: list[float]  # higher is better
    complete: bool = True  # if not, other rows hold more replies to the prompt


def _serialized(turn: Turn) -> bytes:
    return json.dumps(turn, sort_keys=True).encode()


@lru_cache(maxsize=1024)
def _simple_turn(role: str, content: str) -> bytes:
    """Remembered, since each rated turn of a chat is a row that holds all the turns before it."""
    return _serialized({"role": role, "content": content})


def quote(value: Any) -> str:
    """A value as an error message shows it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
