"""Turns prompts into scored rows: several replies to each, from a model or a server, with a judge's scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lit_align._core.batch import Prompt
from lit_align._core.errors import UserError
from lit_align._core.images import with_parts
from lit_align._data.formats.example import UNREAD, BadRow
from lit_align._data.formats.turns import read_turns
from lit_align._data.prompts import SourcePrompt
from lit_align._generation import sampling
from lit_align._generation.endpoint import Endpoint, NoAnswer, as_messages
from lit_align._generation.journal import Journal
from lit_align._generation.judge import Judge
from lit_align._generation.prompt_text import prompt_text

MOST_REPLIES = 1024  # to one prompt
SERVER_TIMEOUT = 600  # seconds
# Servers take defaults for these from the generation config, or have their own. llama.cpp says `repeat_penalty`.
_TURNED_OFF: dict[str, float] = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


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


def connect(url: str, model: str, journal: Journal) -> Endpoint:
    """Return the endpoint of `--server`, such as vLLM, SGLang or llama.cpp. It never gets a judge's key."""
    return Endpoint(url, model, journal, key_name="LIT_ALIGN_SERVER_KEY", optional=_TURNED_OFF, timeout=SERVER_TIMEOUT)


def answer_by_server(endpoint: Endpoint, prompts: Sequence[Asked], options: Options) -> list[Answered]:
    """Return the server's replies to each prompt. An answer that holds no reply is left out."""
    requests = [_request(asked, options, seed) for asked in prompts for seed in asked.seeds(options)]
    replies = endpoint.ask(requests, _reply)
    if failed := [reply for reply in replies if isinstance(reply, NoAnswer) and not reply.is_refusal]:
        raise UserError(f"The server failed on {len(failed)} requests: {failed[0].cause} The same command goes on.")
    answers = []
    for at in range(0, len(replies), options.n):
        own = [reply for reply in replies[at : at + options.n] if isinstance(reply, dict)]
        answers.append(Answered({"completions": [r["reply"] for r in own], "ended": [r["ended"] for r in own]}))
    return answers


def _request(asked: Asked, options: Options, seed: int) -> dict[str, Any]:
    example = asked.source.example
    request: dict[str, Any] = {"max_tokens": options.max_new_tokens, "seed": seed >> 1}
    request |= {"temperature": options.temperature, "top_p": options.top_p}
    if asked.plain:
        return request | {"prompt": example.prompt}
    if example.tools:
        request["tools"] = [_as_tool(tool) for tool in example.tools]
    if example.template_kwargs:
        request["extra_body"] = {"chat_template_kwargs": example.template_kwargs}
    return request | {"messages": as_messages(with_parts(example.prompt, inline=True))}


def _as_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool as the API takes it. A chat template also takes the bare schema, which a server would drop."""
    if isinstance(tool.get("function"), dict):
        return {"type": "function"} | tool
    function = {name: value for name, value in tool.items() if name != "type"}
    return {"type": "function", "function": function}


def _reply(choice: dict[str, Any]) -> dict[str, Any] | None:
    """Return a choice as text, or as a turn if the server has parsed reasoning or tool calls out of it."""
    ended = choice.get("finish_reason") in ("stop", "tool_calls")
    if isinstance(choice.get("text"), str):
        return {"reply": choice["text"], "ended": ended}
    try:
        (turn,) = read_turns([{"role": "assistant"} | choice["message"]])
    except (BadRow, KeyError, TypeError):
        return None
    if UNREAD in turn:
        return None
    turn = {name: value for name, value in turn.items() if value or name == "content"}
    if len(turn) == 2:
        return {"reply": turn["content"], "ended": ended}
    return {"reply": [turn], "ended": True} if ended else None  # the tokens of a cut turn cannot be told any more
