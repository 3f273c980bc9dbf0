"""Turn prompts into scored rows: several sampled replies to each, with a judge's scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lit_align._core.batch import Prompt
from lit_align._core.errors import UserError
from lit_align._data.prompts import SourcePrompt
from lit_align._generation import sampling
from lit_align._generation.judge import Judge
from lit_align._generation.prompt_text import prompt_text

MOST_REPLIES = 1024  # to one prompt
CHUNK_REPLIES = 128  # a device's work between two saves


@dataclass(frozen=True)
class Options:
    """The settings that decide which replies are sampled."""

    n: int
    max_new_tokens: int
    temperature: float
    top_p: float
    seed: int

    def __post_init__(self) -> None:
        for name in ("n", "max_new_tokens"):
            if getattr(self, name) < 1:
                raise UserError(f"--{name} must be at least 1, not {getattr(self, name)}.")
        if self.n > MOST_REPLIES:
            raise UserError(f"--n can be at most {MOST_REPLIES:,}, not {self.n:,}.")
        if not 0 < self.temperature < math.inf:
            raise UserError(f"--temperature must be above 0, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"--top_p must be above 0 and at most 1, not {self.top_p}.")

    @property
    def chunk_size(self) -> int:
        """In prompts. The chunks are the same on any number of devices, and so is the rounding in their batches."""
        return max(1, CHUNK_REPLIES // self.n)


class Asked(NamedTuple):
    """One prompt to answer."""

    source: SourcePrompt
    prompt: Prompt | None  # a server tokenizes for itself
    number: int  # its place in the source
    plain: bool  # the reply continues its text, with no chat template

    def seeds(self, options: Options) -> list[int]:
        """Return a seed for each of its replies."""
        return np.random.SeedSequence([options.seed, self.number]).generate_state(options.n).tolist()


class Answered(NamedTuple):
    """One prompt's replies."""

    columns: dict[str, Any]  # `completions`, `ended`, and perhaps `completion_ids` and `scores`
    judge: str | None = None  # the identity of the judge that gave its scores


def answer(model: Any, tokenizer: Any, batch_tokens: int, prompts: Sequence[Asked], options: Options) -> list[Answered]:
    """Return the model's replies to each prompt, with their tokens."""
    randomness = sampling.Randomness(
        [seed for asked in prompts for seed in asked.seeds(options)], options.temperature, options.top_p
    )
    each = [asked.prompt for asked in prompts if asked.prompt is not None for _ in range(options.n)]
    replies = sampling.generate(model, tokenizer, each, options.max_new_tokens, randomness, batch_tokens=batch_tokens)
    answers = []
    for asked, at in zip(prompts, range(0, len(each), options.n), strict=True):
        own = replies[at : at + options.n]
        texts = [sampling.continuation(tokenizer, each[at], reply) if asked.plain else reply.text for reply in own]
        ids = [reply.written for reply in own]
        answers.append(Answered({"completions": texts, "ended": [r.stopped for r in own], "completion_ids": ids}))
    return answers


def scored_by(judge: Judge | None, prompts: Sequence[Asked], answers: list[Answered]) -> list[Answered]:
    """Return the replies with this judge's scores. Those of another judge, or of an earlier edit, are replaced."""
    identity = judge.settings.identity() if judge else None
    if all(answered.judge == identity for answered in answers):
        return answers
    columns = [{name: value for name, value in answered.columns.items() if name != "scores"} for answered in answers]
    if judge:
        sources = [asked.source for asked, own in zip(prompts, columns, strict=True) for _ in own["completions"]]
        replies = [prompt_text(reply) for own in columns for reply in own["completions"]]
        given = judge.scores([each.example.prompt for each in sources], replies, lambda: [each.row for each in sources])
        scores = (None if math.isnan(score) else score for score in given.tolist())
        identity = judge.settings.identity()
        columns = [own | {"scores": [next(scores) for _ in own["completions"]]} for own in columns]
    return [Answered(own, identity) for own in columns]
