"""Prompts to generate from, in the tokens that training gives them."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from lightning.pytorch.utilities import rank_zero_warn

from lit_align._core.batch import BatchSpec, Prompt, prompt_of
from lit_align._core.errors import UserError, visible
from lit_align._core.images import keys_in, with_parts
from lit_align._data.files.locate import open_source
from lit_align._data.files.reader import Reader, Record
from lit_align._data.formats.candidates import prompt_key
from lit_align._data.formats.columns import Seen, is_known
from lit_align._data.formats.example import BadRow, Dropped, Example, Found
from lit_align._data.formats.parser import Parser
from lit_align._data.formats.pictures import by_path
from lit_align._data.formats.whole_source import Learned
from lit_align._data.prepare import uses_template
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.encoder import Encoder, refuse_formatted
from lit_align._data.tokens.families import Keys, TextKeys
from lit_align._data.tokens.store import SCHEMA


class SourcePrompt(NamedTuple):
    """A prompt as an example with no completions, and the row that it came from."""

    example: Example
    row: dict[str, Any]
    record: int = 0
    side_values: str | None = None

    def own_columns(self) -> dict[str, Any]:
        """Return the row's columns that mean nothing to us, such as its id."""
        chats = ("snapshot", "chat", "messagesTree")  # as products export them
        return {name: value for name, value in self.row.items() if not is_known(name) and name not in chats}

    def columns(self) -> dict[str, Any]:
        """Return the columns from which the same prompt is read again."""
        extras = {"tools": self.example.tools, "chat_template_kwargs": self.example.template_kwargs}
        return {"prompt": with_parts(self.example.prompt, inline=True)} | {
            name: value for name, value in extras.items() if value
        }


def read_prompts(settings: DataSettings, *, chat: bool, takes_images: bool) -> list[SourcePrompt]:
    """Return the different prompts of `settings.train`, in order. `chat` says whether there is a chat template."""
    prompts: dict[str, SourcePrompt] = {}
    parser = Parser(settings, "prompts", chat=chat, learned=Learned(), takes_images=takes_images)
    for value in settings.sources("train").values():
        reader, seen = Reader(open_source(value, "train", settings.encoding), settings), Seen()
        for record in reader:
            with reader.at(record.place, seen):
                for prompt in _prompts_of(record, reader.parsed(record, parser, seen), seen):
                    prompts.setdefault(prompt_key(prompt.example), prompt)
        for file, line, cause in list(seen.of("malformed"))[:1]:
            count, first = seen["dropped", ("malformed", "unknown")], f"{reader.source.files[file]}:{line}: {cause}"
            rank_zero_warn(visible(f"{count:,} malformed rows are skipped. The first is {first}"))
        for reason, count in list(seen.of("unread").items())[:10]:
            rank_zero_warn(f"{count:,} prompts are left out: {reason}")
    return list(prompts.values())


def _prompts_of(record: Record, parsed: list[list[Found]], seen: Seen) -> Iterator[SourcePrompt]:
    for at, examples in enumerate(parsed):
        for found in examples:
            if isinstance(found, Example) and found.unread:
                seen["unread", found.unread] += 1
            elif isinstance(found, Example) and any(turn["content"].strip() for turn in found.as_chat().prompt):
                example = found._replace(completions=())
                row = by_path(record.source_row(at)) if keys_in(example.prompt) else record.source_row(at)
                yield SourcePrompt(example, row, record.place.record, record.side_values[at])


def keys_of(prompts: Sequence[SourcePrompt]) -> pa.Table:
    """Return the columns by which the hold-out tells which prompts belong together."""
    hashes = TextKeys()
    rows = [hashes.of(prompt.example) | prompt._asdict() | {"desirable": True} for prompt in prompts]
    return pa.Table.from_pylist(rows, pa.schema(map(SCHEMA.field, Keys.COLUMNS)))


def encode_prompts(
    examples: Sequence[Example], spec: BatchSpec, settings: DataSettings, limit: int
) -> list[Prompt | None]:
    """Return each example's generation prompt, or None where that does not stay under `limit` tokens."""
    chat = uses_template(settings, spec.tokenizer)
    # Without data.max_length no turn is removed: a prompt is tokenized whole, and left out if it is too long.
    encoder = Encoder(spec, settings, limit if settings.max_length else sys.maxsize)
    formatted_rows = [encoder.looks_formatted(example, chat=chat) for example in examples if not example.is_chat]
    refuse_formatted(sum(formatted_rows), len(formatted_rows), "The prompts")
    prompts: list[Prompt | None] = []
    for number, example in enumerate(examples, 1):
        try:
            asked = example.as_chat() if chat else example
            stand_in = [{"role": "assistant", "content": "x"}] if asked.is_chat else ""
            fitted = encoder.fit(asked._replace(completions=(stand_in,), ended=True))
        except BadRow as error:
            raise UserError(f"Cannot answer prompt {number}: {error}.") from error
        if isinstance(fitted, Dropped) or len(fitted.tokens.prompt) >= limit:
            prompts.append(None)
        else:
            prompts.append(prompt_of(np.array(fitted.tokens.prompt), fitted.tokens.images, spec.vision))
    return prompts
