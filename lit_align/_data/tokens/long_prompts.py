"""Tokenizes rows whose long prompts have much in common, at the cost of what is new in each.

A row's tokens are worked out from those of the row before, by encoding a short stand-in for both. That holds only for a
template that writes each turn from its neighbours. So some rows are also encoded whole, and must come out the same.
"""

import json
from operator import attrgetter
from typing import Any

from lit_align._core.images import keys_in
from lit_align._data.formats.example import Example, Text
from lit_align._data.tokens.encoder import Encoder, ReplyTokens, Tokens
from lit_align._data.tokens.families import common_length

_MANY_TURNS = 12
_LONG_TEXT = 4000  # characters
_KEPT_ENDS = 200  # characters at each end of a long text, in its stand-in
_OF_PROMPT = {"text left out", "template kwargs unused"}  # flags that stay true as a conversation goes on
_SETTINGS = attrgetter("is_chat", "tools", "template_kwargs")  # of an example


class NoShortcut(Exception):
    """The template writes a turn from more than its neighbours. The record must be encoded again, row by row."""


class LongPrompts:
    """The encoder of one record's examples, in their order."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._last: tuple[Example, Tokens] | None = None
        self._checked_turns = 0  # in the longest prompt that was encoded whole
        self._short_prompt: list[int] | None = None  # the tokens of the last prompt's stand-in, if that is sound
        self._replies: dict[str, ReplyTokens | None] = {}  # behind it

    def tokens(self, example: Example, *, is_last: bool) -> Tokens | None:
        """Return a long example's tokens, or None for a short one."""
        many_turns = example.is_chat and len(example.prompt) > _MANY_TURNS
        if not (many_turns or _characters(example.prompt) > _LONG_TEXT) or (is_last and self._last is None):
            return None
        tokens = None
        if self._last and _SETTINGS(example) == _SETTINGS(self._last[0]):
            if not many_turns and example.prompt == self._last[0].prompt:
                return self._behind_same_prompt(example, *self._last)
            tokens = self._continued(example, *self._last) if many_turns else None
        if tokens is None or is_last or len(example.prompt) >= 2 * self._checked_turns:
            whole = self._encoder.encode(example)
            if tokens and tokens[:2] != whole[:2]:
                raise NoShortcut
            tokens = whole
            self._checked_turns = len(example.prompt)
        self._last = example, tokens
        self._replies = {}
        return tokens

    def _continued(self, example: Example, before: Example, known: Tokens) -> Tokens | None:
        """Return the tokens of a conversation that parts from the last one near its end."""
        prompt = example.prompt
        lead = next((at for at, turn in enumerate(prompt) if turn["role"] not in ("system", "developer")), 0)
        shared = common_length(prompt, before.prompt)
        start = next((at for at in range(shared - 1, lead, -1) if prompt[at]["role"] == "user"), None)
        if start is None:
            return None
        old, new = (
            self._encoder.encode(each._replace(prompt=prompt[:lead] + each.prompt[start:]))
            for each in (before, example)
        )
        same = common_length(old.prompt, new.prompt)
        kept = len(known.prompt) - (len(old.prompt) - same)
        if kept < 0 or known.prompt[kept:] != old.prompt[same:]:
            return None
        flags = new.flags | (known.flags & _OF_PROMPT)
        return Tokens(known.prompt[:kept] + new.prompt[same:], new.replies, flags, tuple(keys_in(prompt)))

    def _behind_same_prompt(self, example: Example, before: Example, known: Tokens) -> Tokens | None:
        """Return the tokens of other replies to the last prompt. Each reply is encoded once, behind a stand-in."""
        short = _shortened(example.prompt)
        if not self._replies:
            trial = self._encoder.encode(before._replace(prompt=short))
            self._short_prompt = trial.prompt if trial.replies == known.replies else None
        replies: list[Any] = []
        for reply in example.completions:
            key = json.dumps(reply)
            if key not in self._replies:
                alone = self._encoder.encode(example._replace(prompt=short, completions=(reply,)))
                is_usual = alone.prompt == self._short_prompt and alone.flags <= known.flags
                self._replies[key] = alone.replies[0] if is_usual else None
            replies.append(self._replies[key])
        return None if None in replies else known._replace(replies=replies)


def _characters(prompt: Text) -> int:
    return len(prompt) if isinstance(prompt, str) else sum(len(turn["content"]) for turn in prompt)


def _shortened(prompt: Text) -> Text:
    if not isinstance(prompt, str):
        return [turn | {"content": _shortened(turn["content"])} for turn in prompt]
    return prompt[:_KEPT_ENDS] + prompt[-_KEPT_ENDS:] if len(prompt) > 2 * _KEPT_ENDS else prompt
