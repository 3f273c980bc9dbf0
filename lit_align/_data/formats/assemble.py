"""Joins a row's prompt, wherever it stands, with its replies."""

from typing import Any

from lit_align._data.formats import turns as chat
from lit_align._data.formats.cells import decoded
from lit_align._data.formats.columns import Fields
from lit_align._data.formats.dialects import read_text
from lit_align._data.formats.example import BadRow, Example, Missing, Text, Turn
from lit_align._data.formats.trees import Tree


def assemble(fields: Fields, values: list[Any], *, templated: bool) -> Example:
    """The example of one or two replies. `templated` says that plain text will go through the chat template."""
    prompt, tools = find_prompt(fields, values), read_tools(fields)
    if exchanges := _exchanges(fields, prompt, values):
        prompt, values = None, exchanges
    # After a plain prompt, a reply that looks like JSON may be just that. A table has no other way to hold a turn.
    literal = isinstance(prompt, str) and len(values) == 1 and isinstance(values[0], str)
    if literal and isinstance(turns := chat.turns_or_text(values[0], in_table=fields.in_table), list):
        fields.remark("a reply's cell holds a serialized turn, and the text of that turn is trained")
        literal, values = False, [turns]
    replies = values if literal else [chat.turns_or_text(value, in_table=fields.in_table) for value in values]
    _check_texts(fields, prompt, replies)
    if all(isinstance(reply, str) for reply in replies) and not isinstance(prompt, list):
        example = _from_text(fields, prompt, replies, templated)
    else:
        example = _from_turns(prompt, replies)
    history = _history(fields)
    if history or tools or (templated and fields.get("system")):
        example = example.as_chat()
        example = example._replace(prompt=history + example.prompt)
    return example._replace(prompt=with_system(fields, example.prompt), tools=tools)


def find_prompt(fields: Fields, replies: list[Any]) -> Text | None:
    others = any(map(fields.filled, ("messages", "instruction")))
    if "prompt" in fields and (fields.filled("prompt") or not (fields.in_table and others)):
        prompt = fields["prompt"]
        return tuple(prompt) if _is_texts(prompt) else chat.turns_or_text(prompt, in_table=fields.in_table)
    if "messages" in fields and (fields.filled("messages") or not fields.in_table):
        return read_messages(fields)
    if "instruction" in fields:
        return "\n".join(filter(None, (read_text(fields.get(name, "")) for name in ("instruction", "input"))))
    if "input" in fields:
        return chat.turns_or_text(fields["input"], in_table=fields.in_table)
    if not fields.filled("question") or any(isinstance(reply, list) and len(reply) > 1 for reply in replies):
        return None
    question = chat.turns_or_text(fields["question"], in_table=fields.in_table)
    repeated = isinstance(question, str) and all(
        isinstance(reply, str) and (reply.startswith(question) or chat.is_transcript(reply)) for reply in replies
    )
    return None if repeated else question


def read_messages(fields: Fields) -> list[Turn]:
    """Return the conversation that leads to the last of the row's messages."""
    with fields.reading("messages") as value:
        tree = Tree(value)
        return list(tree.path(len(tree.raw) - 1))


def read_tools(fields: Fields) -> list[Any] | None:
    if "tools" not in fields:
        return None
    with fields.reading("tools") as value:
        return chat.read_tools(value)


def with_system(fields: Fields, prompt: Text) -> Text:
    system = read_text(fields.get("system", ""))
    if not system or not prompt:
        return prompt
    if isinstance(prompt, str):
        return f"{system}\n\n{prompt}"
    return prompt if prompt[0]["role"] == "system" else [{"role": "system", "content": system}, *prompt]


def _is_texts(value: object) -> bool:
    if not value or not isinstance(value, list):
        return False
    return all(isinstance(item, str) and not chat.looks_like_turns(item) for item in value)


def _exchanges(fields: Fields, prompt: Any, values: list[Any]) -> list[list[Turn]] | None:
    """Whole conversations, where the prompt lists the user's turns and each reply the assistant's, as an arena does."""
    versus = "output_a" in fields and len(values) == 2
    if isinstance(prompt, tuple):
        asked = list(prompt)
    elif isinstance(prompt, str) and (versus or fields.in_table) and _is_texts(asked := decoded(prompt)):
        values = [decoded(value) for value in values]
        if not versus and not (len(asked) == 1 and all(_is_texts(value) and len(value) == 1 for value in values)):
            return None
    else:
        return None
    if not all(_is_texts(value) and len(value) == len(asked) for value in values):
        if not isinstance(prompt, tuple) and not any(isinstance(value, list) for value in values):
            return None
        raise BadRow("the prompt is a list of the user's turns, so each reply must be a list of as many texts")
    return [_alternating(zip(asked, value, strict=True)) for value in values]


def _alternating(exchanges: Any) -> list[Turn]:
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in exchanges for role, text in zip(roles, pair, strict=True)]


def _check_texts(fields: Fields, prompt: Any, replies: list[Any]) -> None:
    """What is about to be trained as text may be something else, which was saved as text."""
    for text in [prompt, *replies]:
        if chat.looks_like_turns(text):
            if fields.in_table:
                chat.read_turns(text)  # raises what is wrong with them
            # Behind a plain prompt, a single reply in JSON is what some models are meant to write.
            fields.note_serialized_turns(ambiguous=text is prompt or len(replies) > 1 or not isinstance(prompt, str))
        elif fields.in_table and isinstance(text, str) and _is_texts(items := decoded(text)) and len(items) == 1:
            fields.remark(
                "some cells hold a list of one text, and are trained with its brackets. "
                "A path takes the text out, as in data.columns: {completion: response.0}"
            )


def _from_text(fields: Fields, prompt: str | None, replies: list[str], templated: bool) -> Example:
    if prompt and all(reply.startswith(prompt) and chat.is_transcript(reply) for reply in replies):
        prompt = None  # each side repeats it
    whole = [(prompt or "") + reply for reply in replies]
    transcript = all(map(chat.is_transcript, whole)) and (prompt is None or prompt.rstrip().endswith("Assistant:"))
    if transcript and templated:
        start = None if prompt is None else len(chat.transcript_turns(prompt)) - 1
        return Example(*chat.split_turns([chat.transcript_turns(text) for text in whole], start))
    if prompt is not None:
        return Example(prompt, tuple(replies))
    shared, rests = chat.split_text(replies)
    if not shared or not (transcript or len(replies) == 2):
        raise Missing("prompt")
    if not transcript:
        fields.remark("there is no prompt column, so the words that chosen and rejected share are the prompt")
    return Example(shared, rests)


def _from_turns(prompt: Text | None, replies: list[Text]) -> Example:
    before = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt or []
    sides = [[{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply for reply in replies]
    if all(side and side[0]["role"] != "assistant" for side in sides):
        # Some data sets give the prompt, and then again at the start of each side.
        if not isinstance(prompt, list) or any(side == before for side in sides):
            return Example(*chat.split_turns(sides))
        if all(side[: len(before)] == before for side in sides):
            return Example(*chat.split_turns(sides, len(before)))
    if prompt is None:
        shared, rests = chat.split_turns(sides)
        if not shared:
            raise Missing("prompt")
        return Example(shared, rests)
    return Example(*chat.split_turns([before + side for side in sides], len(before)))


def _history(fields: Fields) -> list[Turn]:
    """Alpaca's earlier exchanges, as [question, answer] lists."""
    if "history" not in fields:
        return []
    with fields.reading("history") as value:
        history = decoded(value or [])
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            history = _alternating(history)
        return chat.read_turns(history)
