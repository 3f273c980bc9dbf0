"""A chat template, and what trial conversations show of it: how it wants its turns, and how it ends them."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix
from typing import Any

import jinja2

from lit_align._chat.control_tokens import TAG, THINK_NAME, Tags, with_guards_restored
from lit_align._core import images
from lit_align._core.images import Vision

Turn = dict[str, Any]

# Stands in for text, to see where the template puts it. Private-use characters start and end no real text.
MARK = "\ue000\ue001"
REASONING = ("reasoning_content", "reasoning", "thinking")  # the names under which templates look for it
KEEP_INDENT = "\ufdd2\ufdd3"  # stands before an indent, where it stops a template's `trim`. It is removed afterwards
OPEN_BLOCK = re.compile(rf"<({THINK_NAME})>(\s*)\Z")

_ASKS = {"role": "user", "content": "Hi"}
_REPLIES = {"role": "assistant", "content": MARK}
_RESULT = {"role": "tool", "name": "f", "tool_call_id": "call00000", "content": "\ue002"}


class TemplateError(Exception):
    """The template refuses a conversation."""


class Template:
    """A tokenizer's chat template. `day` is the date that it writes, and `options` are its own variables."""

    def __init__(
        self,
        tokenizer: Any,
        day: str | None = None,
        options: Mapping[str, Any] | None = None,
        vision: Vision | None = None,
    ) -> None:
        self.tokenizer, self.options = tokenizer, dict(options or {})
        self._vision = vision
        self._preamble = _clock_set_to(day, str(tokenizer.chat_template)) if day else ""
        self._special = {
            token for token in (*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()) if token.strip()
        }
        self._in_blocks = False
        if MARK not in self._trial([_ASKS, _REPLIES]):  # some templates of vision models read only lists of blocks
            self._in_blocks = True
            self._in_blocks = MARK in self._trial([_ASKS, _REPLIES])

        after, within = (self.text([_ASKS, _REPLIES, *more]).partition(MARK)[2] for more in ([], [_ASKS]))
        reasoned = self._trial([_ASKS, _REPLIES | dict.fromkeys(REASONING, "\ue002")])
        # A token that also closes the reasoning cannot be where generation stops.
        self._inside = reasoned.partition("\ue002")[2].rpartition(MARK)[0]
        eos = tokenizer.eos_token
        if eos and eos in commonprefix([after, within]):
            written = self.history_end = eos
        else:
            written = self._first_token(after, but=self._inside)
            self.history_end = self._first_token(within.partition(_ASKS["content"])[0])  # once more turns follow
        # GLM's template closes no turn: the model stops by opening the next one.
        self._next_role_ends = not written and bool(self.history_end) and within.lstrip().startswith(self.history_end)
        self.end: str = written or (self.history_end if self._next_role_ends else eos)
        self._after_reply = after
        self.tail = after.partition(written)[2] if written else ""  # follows the end token, and is not scored

    def text(
        self,
        turns: list[Turn],
        tools: list[Any] | None = None,
        options: Mapping[str, Any] | None = None,
        *,
        opening: bool = False,
    ) -> str:
        """The conversation as text. With `opening`, the generation prompt."""
        if any("tool_calls" in turn for turn in turns):
            turns = [_spelled(turn, *self._call_spelling) for turn in turns]
        return self._apply(turns, self.options | dict(options or {}) | ({"tools": tools} if tools else {}), opening)

    @cached_property
    def call_end(self) -> str:
        """The token that ends a turn which calls tools."""
        for count in (2, 1):  # what follows one call may only separate it from the next
            turns = [_ASKS, _spelled(_calling(count), *self._call_spelling)]
            text = self._trial(turns)
            if text.count(MARK) < count:
                continue
            after = text.rpartition(MARK)[2]
            if self.end in after:
                break
            last = max((token for token in self._special if after.rstrip().endswith(token)), key=len, default="")
            if self._next_role_ends:
                last = self._first_token(self._trial([*turns, _RESULT]).rpartition(MARK)[2].removeprefix(after))
            return last or self.end
        return self.end

    def makes_call(self, reply: str, names: Iterable[str]) -> bool:
        """Return whether a generated reply calls one of these tools, whole and as this template writes a call."""
        tags, has_json = self._call_form
        if not (any(name in reply for name in names) and all(tag in reply for tag in tags)):
            return False
        return not has_json or _has_json(reply[reply.index(tags[0]) :] if tags else reply)

    @cached_property
    def _call_form(self) -> tuple[list[str], bool]:
        """The tags that only a call has, and whether its arguments are JSON."""
        plain = self._trial([_ASKS, _REPLIES])
        calling = self._trial([_ASKS, _spelled(_calling(1), *self._call_spelling)])
        call = calling[len(commonprefix([self._trial([_ASKS], opening=True), calling])) :]
        tags = [tag for tag in TAG.findall(call) if tag not in plain and tag != self.call_end and "=" not in tag]
        return [tag for tag in tags if '"' not in tag], _has_json(call)

    @cached_property
    def ends(self) -> list[str]:
        """The tokens that may end an assistant's turn, wherever it stands."""
        return list(dict.fromkeys(filter(None, [self.end, self.call_end, self.history_end])))

    @property
    def stops(self) -> list[str]:
        """The tokens at which generation should stop."""
        return [token for token in self.ends if token == self.end or token not in self._inside]

    @property
    def spelled_end(self) -> str:
        """The tag with which the template ends a reply, if that is no token and no end token follows it."""
        tag = TAG.match(self._after_reply.lstrip())
        if not tag or self.end in self._after_reply or self._next_role_ends:
            return ""
        return "" if tag[0] in self.tokenizer.get_vocab() else tag[0]

    def open_tag(self, options: Mapping[str, Any] | None = None) -> str:
        """Return the think tag that the generation prompt leaves open under these options, or an empty string."""
        block = OPEN_BLOCK.search(self._trial([_ASKS], options, opening=True))
        return f"<{block[1]}>" if block else ""

    @cached_property
    def reasoning_tags(self) -> list[Tags]:
        """What the template writes around reasoning, such as Gemma 4's channel, and before an answer without any."""
        opening = self._trial([_ASKS], opening=True)
        earlier = self._trial([_ASKS, _REPLIES, _ASKS]).partition(MARK)[0]
        header = commonprefix([opening, earlier])
        tags = []
        reasoned = self._trial([_ASKS, _REPLIES | dict.fromkeys(REASONING, "\ue002")])
        if self._inside.strip() and reasoned.startswith(header):
            tags.append((reasoned.partition("\ue002")[0].removeprefix(header).strip(), self._inside.strip()))
        answered = self._trial([_ASKS, _REPLIES]).partition(MARK)[0].removeprefix(opening).strip()
        if len(TAG.findall(answered)) > 1:
            tags.append((answered, ""))
        return [pair for pair in tags if TAG.match(pair[0])]

    def unpacked(self, turn: Turn) -> Turn:
        """Return a turn without the template's own tags in its content, if the template refuses them, as gpt-oss's."""
        text = turn["content"].lstrip()
        for opening, closing in self._refused_tags:
            if not text.startswith(opening):
                continue
            if not closing:
                return turn | {"content": text.removeprefix(opening)}
            reasoning, closed, answer = text.removeprefix(opening).partition(closing)
            if closed:
                return turn | dict.fromkeys(REASONING, reasoning) | {"content": answer}
        return turn

    @cached_property
    def _refused_tags(self) -> list[Tags]:
        trials = {tags: [_ASKS, _REPLIES | {"content": "R".join(tags) + MARK}] for tags in self.reasoning_tags}
        return [tags for tags, turns in trials.items() if not self._trial(turns)]

    def has_formatted(self, prompt: str, reply: str) -> bool:
        """Return whether plain text already opens a conversation, and hands over to the assistant, as this does."""
        openers, handover = self._frame
        start = prompt.lstrip().removeprefix(self.tokenizer.bos_token or "").lstrip()
        return start.startswith(openers) and handover in "".join((prompt + reply).split())

    @cached_property
    def _frame(self) -> tuple[tuple[str, ...], str]:
        """The tags that can start a conversation, and the text between a question and its reply, without spaces."""
        asks = {"role": "user", "content": "\ue002"}
        chats = [self._trial([*system, asks, _REPLIES]) for system in ([], [{"role": "system", "content": "Hi"}])]
        starts = [TAG.match(chat.lstrip().removeprefix(self.tokenizer.bos_token or "").lstrip()) for chat in chats]
        between = commonprefix([chats[0], self._trial([asks], opening=True)]).partition("\ue002")[2]
        handover = re.split(rf"</?{THINK_NAME}>", between)[0]
        return tuple(start[0] for start in starts if start), "".join(handover.split())

    @cached_property
    def _call_spelling(self) -> tuple[bool, bool]:
        """Whether a call needs its arguments as JSON text, and null for no content. DeepSeek's templates do."""
        spellings = [(False, False), (True, False), (False, True), (True, True)]
        written = (each for each in spellings if MARK in self._trial([_ASKS, _spelled(_calling(1), *each)]))
        return next(written, spellings[0])

    def _apply(self, turns: list[Turn], options: dict[str, Any], opening: bool = False) -> str:
        """Return the text of turns, in blocks if need be, with each image spelled out as the processor does."""
        vision, keys, given = self._vision, list[str](), []
        for turn in turns:
            text = turn["content"] or ""
            if vision and (own := images.keys_in(text)):
                keys += own
                turn = turn | {"content": images.as_parts(text, lambda _: {"type": "image"})}
            elif self._in_blocks:
                turn = turn | {"content": [{"type": "text", "text": text}]}
            given.append(turn)
        try:
            template = self._preamble + self.tokenizer.get_chat_template(tools=options.get("tools"))
            written = self.tokenizer.apply_chat_template(
                given, chat_template=template, tokenize=False, add_generation_prompt=opening, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(str(error)) from error
        written = with_guards_restored(written)
        if not (vision and keys):
            return written
        first, *rest = written.split(vision.placeholder)
        if len(rest) != len(keys):
            raise TemplateError(f"it writes {len(rest)} of {len(keys)} images")
        return first + "".join(vision.spelling(key).text + text for key, text in zip(keys, rest, strict=True))

    def _trial(self, turns: list[Turn], options: Mapping[str, Any] | None = None, *, opening: bool = False) -> str:
        """The text, or none if the template refuses."""
        with suppress(TemplateError):
            return self._apply(turns, self.options | dict(options or {}), opening)
        return ""

    def _first_token(self, text: str, but: str = "") -> str:
        """The first special token in `text` that is not in `but`, or an empty string."""
        found = [token for token in self._special if token in text and token not in but]
        return min(found, key=lambda token: (text.index(token), -len(token)), default="")


def variables_of(chat_template: str | Mapping[str, str] | None) -> set[str]:
    """Return the names that a template's code reads. A word in its text, or an attribute, is not one."""
    sources = chat_template.values() if isinstance(chat_template, Mapping) else [chat_template or ""]
    names, previous = set(), ""
    for source in sources:
        with suppress(jinja2.TemplateSyntaxError):  # reported with the first conversation
            for _, kind, text in jinja2.Environment().lex(source):
                if kind == "name" and previous != ".":
                    names.add(text)
                previous = text
    return names


def _has_json(text: str) -> bool:
    """Return whether the first brace in the text opens a whole JSON object."""
    with suppress(ValueError):
        json.JSONDecoder().raw_decode(text, text.index("{"))
        return True
    return False


def _calling(count: int) -> Turn:
    function = {"name": "f", "arguments": {"a": MARK}}
    calls = [{"type": "function", "id": f"call0000{i}", "function": function} for i in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _spelled(turn: Turn, as_json: bool, null_content: bool) -> Turn:
    def spelled(function: dict[str, Any]) -> dict[str, Any]:
        if as_json and not isinstance(function["arguments"], str):
            return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return function

    if "tool_calls" not in turn:
        return turn
    calls = [call | {"function": spelled(call["function"])} for call in turn["tool_calls"]]
    return turn | {"tool_calls": calls, "content": None if null_content and not turn["content"] else turn["content"]}


def _clock_set_to(day: str, template: str) -> str:
    """A Jinja macro that hides transformers' `strftime_now`. A template cannot be given a Python function."""
    codes = sorted(set(re.findall("%-?[A-Za-z]", template)))
    filters = "".join(f"|replace({code!r}, {datetime.fromisoformat(day).strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"
