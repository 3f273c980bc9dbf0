"""Turn prompts into scored rows: several sampled replies to each, with a judge's scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lit_align._core.batch import Prompt
from lit_align._core.errors import UserError
from lit_align._generation import sampling
from lit_align._generation.judge import Judge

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

    row: dict[str, Any]  # its columns in the output, `prompt` among them
    prompt: Prompt
    number: int  # its place in the source
    plain: bool  # the reply continues its text, with no chat template


class Answered(NamedTuple):
    """One prompt's scored row."""

    row: dict[str, Any]
    cut: int  # how many of its replies had not ended at the limit
    judge: str | None = None  # the identity of the judge that gave its scores


def answer(
    model: Any, tokenizer: Any, judge: Judge | None, prompts: Sequence[Asked], options: Options, batch_tokens: int
) -> list[Answered]:
    n, each = options.n, [asked for asked in prompts for _ in range(options.n)]
    seeds = [
        int(seed)
        for asked in prompts
        for seed in np.random.SeedSequence([options.seed, asked.number]).generate_state(n)
    ]
    randomness = sampling.Randomness(seeds, options.temperature, options.top_p)
    replies = sampling.generate(
        model,
        tokenizer,
        [asked.prompt for asked in each],
        options.max_new_tokens,
        randomness,
        batch_tokens=batch_tokens,
    )
    texts = [
        sampling.continuation(tokenizer, asked.prompt, reply) if asked.plain else reply.text
        for asked, reply in zip(each, replies, strict=True)
    ]
    answers = [
        Answered(asked.row | {"completions": texts[at : at + n]}, sum(not r.stopped for r in replies[at : at + n]))
        for asked, at in zip(prompts, range(0, len(each), n), strict=True)
    ]
    return scored_by(judge, answers)


def scored_by(judge: Judge | None, answers: list[Answered]) -> list[Answered]:
    """Return the rows with this judge's scores. Those of another judge, or of an earlier edit, are replaced."""
    identity = judge.identity() if judge else None
    if all(answered.judge == identity for answered in answers):
        return answers
    rows = [{name: value for name, value in answered.row.items() if name != "scores"} for answered in answers]
    if judge:
        prompts = [row["prompt"] for row in rows for _ in row["completions"]]
        scores = iter(judge.scores(prompts, [reply for row in rows for reply in row["completions"]]).tolist())
        identity = judge.identity()
        rows = [row | {"scores": [next(scores) for _ in row["completions"]]} for row in rows]
    return [answered._replace(row=row, judge=identity) for answered, row in zip(answers, rows, strict=True)]
