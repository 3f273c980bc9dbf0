"""Calls an OpenAI-compatible server. Each answer is stored as it comes, so that no call is paid for twice."""

import json
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple
from unittest.mock import patch
from urllib.parse import parse_qsl

from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of
from lit_align._core.secrets import without_secrets
from lit_align._generation.journal import Journal

AT_ONCE = 8  # requests
RETRIES = 5  # by the client, which backs off and honours Retry-After
_TOO_LONG = re.compile(r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|too (long|large)", re.IGNORECASE)


class NoAnswer(NamedTuple):
    """A request that failed. It is not stored, so a later job makes it again."""

    cause: str
    is_refusal: bool = False  # of this one request, as when it is too long. Any other failure may pass


class Endpoint:
    """One model behind one address.

    Args:
        journal: The store of its answers.
        key_name: The environment variable that holds its key.
        optional: Parameters that go with each request, unless the server refuses them.
    """

    def __init__(
        self, url: str, model: str, journal: Journal, *, key_name: str, optional: dict[str, float], timeout: float
    ) -> None:
        try:
            import openai
        except ImportError:
            raise UserError("A server needs the openai client. Run: pip install openai") from None
        self._name = without_secrets(url)
        self._model = model
        self._journal = journal
        self._key_name = key_name
        self._optional = optional
        address, _, query = url.partition("?")
        with patch.dict(os.environ):
            for name in list(os.environ):
                # The client also reads an organization and headers from these variables, and they belong with that key.
                if name.startswith("OPENAI_") and key_name != "OPENAI_API_KEY":
                    del os.environ[name]
            self._client = openai.OpenAI(
                base_url=address.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions"),
                default_query=dict(parse_qsl(query)),
                api_key=os.environ.get(key_name) or "none",
                timeout=timeout,
                max_retries=RETRIES,
                http_client=openai.DefaultHttpxClient(follow_redirects=False),  # the prompts go to no other address
            )

    def ask(self, requests: Sequence[dict[str, Any]], read: Callable[[dict[str, Any]], Any]) -> list[Any]:
        """Return what `read` makes of each request's first choice, or `NoAnswer`.

        A choice may be empty. Where `read` gives None, nothing is stored.
        """
        keys, known = [hash_of(request) for request in requests], self._journal.known
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in known}
        threads = ThreadPoolExecutor(AT_ONCE)
        try:
            answers = dict(zip(new, threads.map(lambda key: self._answer(key, new[key], read), new), strict=True))
        finally:
            threads.shutdown(cancel_futures=True)  # calls that are under way end, and are stored
        failed = [answer for answer in answers.values() if isinstance(answer, NoAnswer)]
        if len(failed) == len(set(keys)):
            for failure in failed:
                # A refusal is the request's own fault if it says so, or if the server has answered others.
                if not (failure.is_refusal and (known or _TOO_LONG.search(failure.cause))):
                    raise UserError(f"{self._name} answered no request: {failure.cause}")
        return [answers[key] if key in answers else known[key] for key in keys]

    def _answer(self, key: str, request: dict[str, Any], read: Callable[[dict[str, Any]], Any]) -> Any:
        body = self._call(request, self._optional)
        if isinstance(body, NoAnswer):
            return body
        choice: Any = {}
        with suppress(ValueError, LookupError, TypeError):
            choice = json.loads(body)["choices"][0]
        answer = read(choice if isinstance(choice, dict) else {})
        if answer is not None:
            self._journal.add(key, answer)
        return answer

    def _call(self, request: dict[str, Any], optional: dict[str, float]) -> str | NoAnswer:
        import openai

        api = self._client.chat.completions if "messages" in request else self._client.completions
        extra = request.get("extra_body", {}) | optional
        arguments: dict[str, Any] = request | {"model": self._model, "extra_body": extra}
        try:
            return api.with_raw_response.create(**arguments).http_response.text
        except (openai.APIConnectionError, openai.RateLimitError) as error:
            return NoAnswer(self._said(error))
        except openai.APIStatusError as error:
            status, said = error.status_code, self._said(error)
            named = [name for name in optional if name in str(error)]
        if status == 413 or (_TOO_LONG.search(said) and status in (400, 422, 500)):
            return NoAnswer(said, is_refusal=True)
        if status == 408 or status >= 500:
            return NoAnswer(said)
        if status not in (400, 422):
            remedy = f"Set {self._key_name}." if status in (401, 403) else "Check the address and the model."
            raise UserError(f"{self._name} refuses: {said} {remedy}")
        if not optional:
            return NoAnswer(said, is_refusal=True)
        fewer = {name: value for name, value in optional.items() if named and name not in named}
        body = self._call(request, fewer)
        if named and isinstance(body, str):  # later requests need not be refused first
            self._optional = {name: value for name, value in self._optional.items() if name not in named}
        return body

    def _said(self, error: Exception) -> str:
        """Return an error's text. A server may echo the key in it."""
        text = " ".join(str(error).split())
        if key := os.environ.get(self._key_name):
            text = text.replace(key, "KEY")
        return visible(text[:300])


def as_messages(prompt: str | list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a prompt as the API takes it, which wants a call's arguments as JSON text."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    messages = []
    for turn in prompt:
        message = {name: value for name, value in turn.items() if name != "weight"}
        if calls := turn.get("tool_calls"):
            message["tool_calls"] = [_as_call(call, number) for number, call in enumerate(calls)]
        messages.append(message)
    return messages


def _as_call(call: dict[str, Any], number: int) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": f"call_{number}"} | call | {"function": call["function"] | {"arguments": text}}
