"""A conversation as the model sees it when it generates, and where the assistant speaks in that text."""

import json
import re
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from lit_align._chat.control_tokens import ControlTokens
from lit_align._chat.templates import KEEP_INDENT, MARK, OPEN_BLOCK, REASONING, Template, TemplateError
from lit_align._data.formats.example import BadRow, Example, Turn, is_scored

_PIECES = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)  # tags and words, which a boundary must not split
_WORD = "Zq7xKv9"  # stands in for a text, and comes through any quoting unchanged
_PICK_ANOTHER = "set model.chat_template to one that has them, such as chatml"

NEARBY = 16  # turns. In a long conversation, a template is taken to write each turn from so many around it

Span = tuple[int, int]
_INDENT = re.compile(r"(?:\s*\n)?([ \t]++)\S")


class Rendered(NamedTuple):
    """A prompt and one reply as text."""

    text: str
    spans: list[Span]  # the characters of each of the reply's assistant turns
    missing_end: str | None  # the end token, if the text lacks it
    masked: tuple[Span, ...] = ()  # those of the spans that are only context


def writes_the_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def render(template: Template, example: Example, flags: set[str]) -> list[Rendered]:
    """Each reply of a conversation, behind its generation prompt. What is worth a warning is added to `flags`."""
    try:
        chat = _Chat(template, example, flags)
        return [_in_blocks(chat, example, reply) or chat.with_reply(reply) for reply in example.completions]
    except TemplateError as error:
        raise BadRow(
            f"the chat template refuses it ({error}); change such rows with data.transform, or set model.chat_template"
        ) from error


def recent(turns: list[Turn], before: int) -> list[Turn]:
    """Return the system turns that lead a conversation, and its turns from the last question up to `before` on."""
    lead = next((at for at, turn in enumerate(turns) if turn["role"] not in ("system", "developer")), 0)
    start = next((at for at in range(before, lead, -1) if turns[at]["role"] == "user"), lead)
    return turns[:lead] + turns[start:]


def _in_blocks(chat: "_Chat", example: Example, reply: list[Turn]) -> Rendered | None:
    """Return a reply of many turns, as SFT makes of a whole chat, at a cost that is linear in their number.

    Each block of turns is rendered behind its own question. The result counts only if it is the text of the whole.
    """
    answers = [at for at in range(1, len(reply)) if (reply[at - 1]["role"], reply[at]["role"]) == ("user", "assistant")]
    if len(answers) <= NEARBY:
        return None
    text, spans, masked = chat.opening, list[Span](), list[Span]()
    flags: set[str] = set()
    for start, end in pairwise([0, *answers[NEARBY::NEARBY], len(reply)]):
        context = recent(chat.prompt + reply[:start], len(chat.prompt) + start - 1)
        # The next block's first turn is there only to show where this block ends.
        block = _Chat(chat.template, example._replace(prompt=context), flags).with_reply(reply[start : end + 1])
        own = block.spans if end == len(reply) else block.spans[:-1]
        shift = len(text) - own[0][0]
        spans += [(first + shift, last + shift) for first, last in own]
        masked += [(first + shift, last + shift) for first, last in own if (first, last) in block.masked]
        text += block.text[own[0][0] : None if end == len(reply) else block.spans[-1][0]]
    if text != chat.text(chat.prompt + reply):
        return None
    chat.flags.update(flags)
    return Rendered(text, spans, block.missing_end, tuple(masked))


class _Chat:
    """One example's prompt in a template, to which replies are joined."""

    def __init__(self, template: Template, example: Example, flags: set[str]) -> None:
        self.template, self.flags, self.prompt = template, flags, example.prompt
        self.tools, self.options = example.tools, example.template_kwargs
        self.restored: dict[str, str] = {}  # reply texts that the template would erase, by their stand-ins
        try:
            self.opening = self.text(self.prompt, opening=True)
        except TemplateError:  # a template that takes no system turn need not be shown an empty one
            self.prompt = [turn for turn in self.prompt if turn["role"] != "system" or turn["content"].strip()]
            self.opening = self.text(self.prompt, opening=True)
        if self.tools and self._loses_tools(self.tools):
            raise BadRow(
                f"the chat template leaves out tools; {_PICK_ANOTHER}, or do without: data.columns: {{tools: null}}"
            )
        self._require_calls([], self.prompt, opening=True)
        self._require_context(self.prompt, 0, self.opening, opening=True)
        earlier = [turn for turn in self.prompt if turn["role"] == "assistant"]
        if not all(_shown(text, self.opening) for turn in earlier for text in (turn["content"], _reasoning(turn))):
            flags.add("text left out")

    def with_reply(self, reply: list[Turn]) -> Rendered:
        first = len(self.prompt)
        self._require_calls(self.prompt, reply)
        turns, text = self._whole(reply)
        start, inserted = len(self.opening), ""
        if not text.startswith(self.opening):
            turns, text, start, inserted = self._behind_opening(turns, text)

        speaking = [at for at in range(first, len(turns)) if turns[at]["role"] == "assistant"]
        starts = [start, *(self._start(turns, at, text) for at in speaking[1:])]
        ends = [self._end(turns, at, text, (starts[i], starts[i + 1])) for i, at in enumerate(speaking[:-1])]
        last, missing_end = self._last_end(turns[-1], text, starts[-1])
        shift = len(self.opening) + len(inserted) - start
        spans = [(begin + shift, end + shift) for begin, end in zip(starts, [*ends, last], strict=True)]
        spans[0] = len(self.opening), spans[0][1]
        said = inserted + text[start:]

        if not all(_shown(_reasoning(turn), said) for turn in reply):
            self.flags.add("reasoning left out")
        self._require_context(turns, first, said)
        masked = tuple(span for span, at in zip(spans, speaking, strict=True) if not is_scored(turns[at]))
        return Rendered(self.opening + said, spans, missing_end, masked)

    def text(self, turns: list[Turn], *, opening: bool = False) -> str:
        text = self.template.text(turns, self.tools, self.options, opening=opening)
        for stand_in, content in self.restored.items():
            text = text.replace(stand_in, content)
        return text.replace(KEEP_INDENT, "")

    def _require_context(self, turns: list[Turn], first: int, text: str, *, opening: bool = False) -> None:
        """Refuse the row if `text` lacks a turn, from `first` on, that the assistant did not speak."""
        for at, turn in enumerate(turns[first:], first):
            if turn["role"] == "assistant" or _shown(turn["content"], text):
                continue
            # The template may only have edited the turn, as SmolLM3's takes `/no_think` out of it.
            marked = [*turns[:at], turn | {"content": _WORD}, *turns[at + 1 :]]
            if _WORD not in self.text(marked, opening=opening):
                raise BadRow(
                    f"the chat template leaves out a {turn['role']} turn; set model.chat_template to one that shows "
                    "it, such as chatml, or move its text with data.transform"
                )

    def _loses_tools(self, tools: list[Any]) -> bool:
        """Return whether the template ignores the tools, and the conversation does not list them by itself."""
        if self.opening != self.template.text(self.prompt, None, self.options, opening=True):
            return False
        functions = [tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools]
        return not all(str(function.get("name", _WORD)) in self.opening for function in functions)

    def _require_calls(self, before: list[Turn], turns: list[Turn], *, opening: bool = False) -> None:
        """Refuse the row if the template loses a call. Each call gets a name of its own, and all must show."""
        names: list[str] = []

        def renamed(call: dict[str, Any]) -> dict[str, Any]:
            names.append(f"{MARK}{len(names)}{MARK}")
            return call | {"function": call["function"] | {"name": names[-1]}}

        turns = [
            turn | {"tool_calls": [*map(renamed, turn["tool_calls"])]} if "tool_calls" in turn else turn
            for turn in turns
        ]
        text = self.text(before + turns, opening=opening) if names else ""
        if not all(name in text for name in names):
            raise BadRow(f"the chat template leaves out tool calls; {_PICK_ANOTHER}")

    def _whole(self, reply: list[Turn]) -> tuple[list[Turn], str]:
        """The conversation and its text, with all that can be kept of what the assistant says."""
        turns = self.prompt + reply
        text = self.text(turns)
        for at, turn in enumerate(reply, len(self.prompt)):
            if turn["role"] != "assistant":
                continue
            if not _shown(reasoning := _reasoning(turn), text) and not (turn["content"] and "tool_calls" in turn):
                turns[at] = turn | dict.fromkeys(REASONING, reasoning)  # the template may know it by another name
                text = self.text(turns)
            if not _shown(turn["content"], text):  # templates of reasoning models erase `<think>` from a finished turn
                text = self._literally(turns, at)
                self.flags.add("reply restored")
        return turns, text

    def _literally(self, turns: list[Turn], at: int) -> str:
        """Hide a turn's content from the template behind a stand-in. Changes `turns`, and returns their text."""
        stand_in = f"\ue003{len(self.restored)}\ue004"
        content: str = turns[at]["content"]
        turns[at] = turns[at] | {"content": stand_in}
        if stand_in not in self.text(turns):
            what = "text beside tool calls" if "tool_calls" in turns[at] else "replies"
            raise BadRow(f"the chat template leaves out {what}; {_PICK_ANOTHER}")
        self.restored[stand_in] = self.restored.get(content, content)
        return self.text(turns)

    def _behind_opening(self, turns: list[Turn], text: str) -> tuple[list[Turn], str, int, str]:
        """For a template that writes the prompt differently once a reply follows.

        Returns the turns, their text, where the reply starts in it, and what joins that to the generation prompt.
        """
        first = len(self.prompt)
        start, extra = self._parting(turns, first, text)
        if not extra.strip():
            return turns, text, start, ""
        if block := OPEN_BLOCK.search(self.opening):  # the model is made to reason, so it must also finish doing so
            closing, gap = f"</{block[1]}>", block[2]
            if closing in text[start:].partition(self.template.history_end or MARK)[0]:
                return turns, text, start, ""
            if not (reasoning := _reasoning(turns[first])):
                self.flags.add("opening differs")
            return turns, text, start, reasoning + gap + closing + gap * 2
        # The generation prompt may have closed the reasoning, and then none can follow.
        reply = {key: value for key, value in turns[first].items() if key not in REASONING}
        turns = [*turns[:first], reply, *turns[first + 1 :]]
        if "</think>" in reply["content"]:
            self.flags.add("opening differs")
            text = self._literally(turns, first)
        else:
            text = self.text(turns)
        return turns, text, self._parting(turns, first, text)[0], ""

    def _parting(self, turns: list[Turn], at: int, text: str) -> tuple[int, str]:
        """Where `text` leaves the generation prompt of turn `at`, and the rest of that prompt.

        Only what follows the last question is compared, since a template may move or erase what lies before it.
        """
        marked = [
            turn | {"content": turn["content"] + MARK} if turn["role"] != "assistant" else turn for turn in turns[:at]
        ]
        head = self.text(marked, opening=True).rpartition(MARK)[2]
        rest = self.text(marked + turns[at:]).rpartition(MARK)[2]
        if not text.endswith(rest):
            raise BadRow("the reply cannot be found in what the chat template writes; set model.chat_template")
        shared = len("".join(commonprefix([_PIECES.findall(head), _PIECES.findall(rest[: len(head) + 64])])))
        shared = len(head) if rest.startswith(head) else shared
        return len(text) - len(rest) + shared, head[shared:]

    def _start(self, turns: list[Turn], at: int, text: str) -> int:
        opening = self.text(turns[:at], opening=True)
        if text.startswith(opening):
            return len(opening)
        self.flags.add("boundary moved")
        return self._parting(turns, at, text)[0]

    def _end(self, turns: list[Turn], at: int, text: str, within: Span) -> int:
        """The end of a turn that others follow: its last end token before anyone else speaks."""
        marked = [turn | {"content": MARK} if turn["role"] != "assistant" else turn for turn in turns[at + 1 :]]
        start, stop = within
        stop = min(stop, len(commonprefix([text, self.text(turns[: at + 1] + marked)])))
        if found := [text.rindex(end, start, stop) + len(end) for end in self.template.ends if end in text[start:stop]]:
            return max(found)
        self.flags.add("turn not ended")
        return max(start, min(stop, len(commonprefix([text, self.text(turns[: at + 1])]))))

    def _last_end(self, turn: Turn, text: str, start: int) -> tuple[int, str | None]:
        """The end of the last turn, and the end token to add if the template writes none."""
        template = self.template
        end = template.call_end if "tool_calls" in turn else template.end
        closed = text.removesuffix(template.tail)
        for candidate in (closed, closed.rstrip()):
            if candidate[start:].endswith((end, template.end)):
                return len(candidate), None
        if template.tail and end in text[start:]:  # a row's options may change what follows it
            return text.rindex(end) + len(end), None
        return len(text), end


def _reasoning(turn: Turn) -> str:
    return next((str(turn[name]) for name in REASONING if turn.get(name)), "")


def _shown(part: str, text: str) -> bool:
    """Changes of spacing lose nothing, nor does quoting as JSON."""
    part = part.replace(KEEP_INDENT, "")
    if part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text:
        return True
    return "".join(part.split()) in "".join(text.split())


def guarded_chat(example: Example, controls: ControlTokens, template: Template) -> Example:
    """Return the conversation with every text guarded, but for an assistant's think tags and logged end token."""

    def guarded(turn: Turn, *, in_reply: bool) -> Turn:
        if turn["role"] != "assistant":
            return controls.guard_turn(turn)
        turn = template.unpacked(turn)
        content = turn["content"]
        reasoning, answer = "", content
        if controls.pattern.search(content) or content.rstrip().endswith(template.end):
            content = _without_end(content, template)
            if any(turn.get(name) for name in REASONING):
                answer = controls.guard(content)
            else:
                open_tag = template.open_tag(example.template_kwargs)
                reasoning, answer = controls.split_reasoning(content, open_tag, template.reasoning_tags)
        if in_reply:
            answer = _with_indent_kept(answer)
        return controls.guard_turn(turn | {"content": ""}) | {"content": reasoning + answer}

    return example._replace(
        prompt=[guarded(turn, in_reply=False) for turn in example.prompt],
        completions=tuple([guarded(turn, in_reply=True) for turn in reply] for reply in example.completions),
        tools=controls.guard(example.tools),
        template_kwargs=controls.guard(example.template_kwargs),
    )


def _without_end(content: str, template: Template) -> str:
    """Remove the end token with which a reply was logged, since the template writes its own."""
    text = content.rstrip()
    for end in (*template.stops, template.tokenizer.eos_token):
        if text.endswith(end):
            return text.removesuffix(end)
    return content


def _with_indent_kept(answer: str) -> str:
    """Protect the first line's indent from a template that trims. One space before prose is no indent."""
    found = _INDENT.match(answer)
    if not found or (found[1] == " " and not answer[found.end() :].partition("\n")[2].startswith(" ")):
        return answer
    return answer[: found.start(1)] + KEEP_INDENT + answer[found.start(1) :]
