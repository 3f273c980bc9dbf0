"""Prepare an example's text so that the chat template and the tokenizer take it as it was written."""

import re

from lit_align._chat.control_tokens import ControlTokens
from lit_align._chat.templates import KEEP_INDENT, REASONING, Template
from lit_align._data.formats.example import Example, Turn

_INDENT = re.compile(r"(?:\s*\n)?([ \t]++)\S")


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
