"""Scores a reply as the model wrote it: in its own tokens, behind the context that it had then."""

from collections.abc import Iterator

from lit_align._data.formats.example import BadRow, Example, Generated, Text, Turn, is_scored
from lit_align._data.tokens.encoder import Encoder, ReplyTokens, Tokens, behind_one_prompt
from lit_align._data.tokens.render import NEARBY, recent


def stretches(example: Example, encoder: Encoder) -> list[Example]:
    """Return the example in as few parts as keep each scored turn as it was generated.

    Some templates rewrite a turn once others follow, as by erasing its reasoning. A new part then begins.
    """
    if not example.is_chat or all(len(reply) == 1 for reply in example.completions):
        return [example]
    if not example.is_pair:
        return list(_of_reply(example, encoder))
    for side in example.sides():
        flags: set[str] = set()
        encoder.render(side, flags)
        if "reasoning left out" in flags and len(list(_of_reply(side, encoder))) > 1:
            raise BadRow(
                "the chat template erases reasoning inside a reply of several turns, so a pair cannot be scored as it "
                "was generated; train with KTO, which scores such turns one by one, or set model.chat_template: chatml"
            )
    return [example]


def _of_reply(example: Example, encoder: Encoder) -> Iterator[Example]:
    (reply,) = example.completions

    def part(start: int, end: int) -> Example:
        ended = example.ended or end + 1 < len(reply)
        prompt = example.prompt + reply[:start]
        return example._replace(prompt=prompt, completions=(reply[start : end + 1],), ended=ended)

    def rendered(context: list[Turn], turn: Turn) -> tuple[str, str]:
        """Return the text of a turn behind its context: whole, and up to the turn's end."""
        (alone,) = encoder.render(example._replace(prompt=context, completions=([turn],)), set())
        return alone.text, alone.text[: alone.spans[-1][1]] + (alone.missing_end or "")

    start = previous = 0
    written, context = "", example.prompt  # which is what stands before `previous`, or its last part
    for at in (at for at, turn in enumerate(reply) if is_scored(turn)):
        if len(context) > 2 * NEARBY and written:
            context = recent(context, len(context) - NEARBY)
            _, written = rendered(context, reply[previous])
        context = context + reply[previous:at]
        text, ended = rendered(context, reply[at])
        if not text.startswith(written):
            yield part(start, previous)
            start = at
        previous, written = at, ended
    yield part(start, previous)


def sampled_tokens(example: Example, encoder: Encoder) -> Tokens | None:
    """Return the tokens of an example whose replies `sample` wrote, or None if its text says all there is."""
    if not example.generated:
        return None
    own = [_own_ids(example, reply, encoder) for reply in example.completions]
    if not any(own):
        return None
    stand_in = [{"role": "assistant", "content": "x"}] if example.is_chat else ""
    opening = encoder.encode(example._replace(completions=(stand_in,)))
    flags = opening.flags - {"opening differs", "boundary moved"}
    sides, starts = [], []
    for reply, ids in zip(example.completions, own, strict=True):
        prompt, said = opening.prompt, ReplyTokens(ids, [True] * len(ids))
        if not ids:
            prompt, (said,), _, _ = encoder.encode(example._replace(completions=(reply,)))
        sides.append(ReplyTokens(prompt + said.ids, [False] * len(prompt) + said.scored))
        starts.append(len(prompt))
    return Tokens(*behind_one_prompt(sides, starts), flags, opening.images)


def _own_ids(example: Example, reply: Text, encoder: Encoder) -> list[int]:
    """Return a reply's generated tokens, or none if it is to be read as any other text."""
    text = reply[0]["content"] if example.is_chat else reply
    is_text = not example.is_chat or reply == [{"role": "assistant", "content": text}]
    how = (example.generated or {}).get(text) if is_text else None
    if how is None:
        return []
    if _spells(how, text, encoder):
        return list(how.ids or ())
    if how.ended:
        return []
    if example.is_chat:
        open_tag = encoder.template.open_tag(example.template_kwargs)
        parts = encoder.controls.split_reasoning(text, open_tag, encoder.template.reasoning_tags)
    else:
        parts = encoder.controls.split_reasoning(text)
    return encoder.controls.tokenize("".join(parts))[0]


def _spells(how: Generated, text: str, encoder: Encoder) -> bool:
    """Return whether the ids are this text's. Someone may have edited the text, or be training another model."""
    size = len(encoder.tokenizer)
    if not (isinstance(how.ids, list) and all(type(token) is int and 0 <= token < size for token in how.ids)):
        return False
    said = encoder.tokenizer.decode(how.ids[:-1] if how.ended else how.ids)
    return bool(how.ids) and said.strip() == text.strip()
