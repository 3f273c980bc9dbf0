"""Samples replies from a running OpenAI-compatible server, such as vLLM, SGLang or llama.cpp."""

from collections.abc import Sequence
from typing import Any

from lit_align._core.errors import UserError
from lit_align._core.images import with_parts
from lit_align._data.formats.example import UNREAD, BadRow
from lit_align._data.formats.turns import read_turns
from lit_align._generation.endpoint import Endpoint, NoAnswer, as_messages
from lit_align._generation.journal import Journal
from lit_align._generation.scored_rows import Answered, Asked, Options

TIMEOUT = 600  # seconds
# Servers take defaults for these from the generation config, or have their own. llama.cpp says `repeat_penalty`.
_TURNED_OFF: dict[str, float] = {
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}


def connect(url: str, model: str, journal: Journal) -> Endpoint:
    """Return the endpoint of `--server`, which never gets a judge's key."""
    return Endpoint(url, model, journal, key_name="LIT_ALIGN_SERVER_KEY", optional=_TURNED_OFF, timeout=TIMEOUT)


def answer(endpoint: Endpoint, prompts: Sequence[Asked], options: Options) -> list[Answered]:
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
