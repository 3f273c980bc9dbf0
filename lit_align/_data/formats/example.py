"""The one shape that every format is read into."""

from typing import Any, NamedTuple

from lit_align._core.images import with_parts

Turn = dict[str, Any]
Text = Any  # a string, or a list of turns; one example never mixes the two
UNREAD = "unread"  # the key of a turn whose content we could not read in full. It holds the reason


class BadRow(Exception):
    """Why one row cannot be read. Whoever catches it knows the file and the line."""


class Missing(BadRow):
    """What a row lacks."""


class Dropped(NamedTuple):
    """A well-formed example with nothing to train on."""

    reason: str
    label: str = "unknown"


class Generated(NamedTuple):
    """How a model wrote a reply."""

    ids: list[int] | None  # with its end token, if it has one. A server gives none
    ended: bool


def is_scored(turn: Turn) -> bool:
    """Return whether a turn of a reply is learned from. Any other is context."""
    return turn["role"] == "assistant" and "weight" not in turn


class Example(NamedTuple):
    """One labelled reply, or one pair, as text."""

    prompt: Text
    completions: tuple[Text, ...]  # (completion,) or (chosen, rejected)
    desirable: bool = True
    tools: list[Any] | None = None
    turn: int | None = None  # in a chat log with ratings on single turns, the index of the rated one
    template_kwargs: dict[str, Any] | None = None  # for the chat template, over the run's own
    generated: dict[str, Generated] | None = None  # by the reply's text, for replies that `sample` wrote
    edited: bool = False  # the first completion is a user's own wording
    ended: bool = True  # if not, the log says that a limit of tokens stopped a reply

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt, str)

    @property
    def is_pair(self) -> bool:
        return len(self.completions) == 2

    @property
    def label(self) -> str:
        return "pair" if self.is_pair else "desirable" if self.desirable else "undesirable"

    @property
    def unread(self) -> str | None:
        """Return why some turn is not whole, or None if all are."""
        parts = (self.prompt, *self.completions) if self.is_chat else ()
        return next((turn[UNREAD] for turns in parts for turn in turns if UNREAD in turn), None)

    def as_chat(self) -> "Example":
        if self.is_chat:
            return self
        replies = tuple([{"role": "assistant", "content": text}] for text in self.completions)
        return self._replace(prompt=[{"role": "user", "content": self.prompt}], completions=replies)

    def without_masked_ends(self) -> "Example | None":
        """Return the example with each reply from its first scored turn to its last, or None if one has none."""
        if not self.is_chat or not any("weight" in turn for reply in self.completions for turn in reply):
            return self
        scored = [[at for at, turn in enumerate(reply) if is_scored(turn)] for reply in self.completions]
        if not all(scored):
            return None
        first, start = self.completions[0], min(places[0] for places in scored)
        if any(reply[:start] != first[:start] for reply in self.completions):
            start = 0
        replies = tuple(reply[start : places[-1] + 1] for reply, places in zip(self.completions, scored, strict=True))
        return self._replace(prompt=self.prompt + first[:start], completions=replies)

    def sides(self) -> list["Example"]:
        """A pair as its desirable and its undesirable reply."""
        return [self._replace(completions=(reply,), desirable=not at) for at, reply in enumerate(self.completions)]

    def to_trl(self, *, inline: bool = False) -> dict[str, Any]:
        """Return the example as a row of TRL. Its images are `inline`, or else paths in the cache."""
        prompt, *replies = (with_parts(text, inline=inline) for text in (self.prompt, *self.completions))
        if self.is_pair:
            row = {"prompt": prompt, "chosen": replies[0], "rejected": replies[1]}
        else:
            row = {"prompt": prompt, "completion": replies[0], "label": self.desirable}
        stop = None if self.ended else "length"
        extras = {"tools": self.tools, "chat_template_kwargs": self.template_kwargs, "finish_reason": stop}
        return row | {name: value for name, value in extras.items() if value}


class Scored(NamedTuple):
    """Replies to one prompt, of which pairs are still to be made."""

    examples: list[Example]  # of one reply each
    scores: list[float]  # higher is better
    complete: bool = True  # if not, other rows hold more replies to the prompt


Found = Example | Scored | Dropped  # what a row is read into


def quote(value: object) -> str:
    """A value as an error message shows it."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
