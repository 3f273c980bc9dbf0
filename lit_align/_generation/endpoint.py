"""Calls an OpenAI-compatible server. Each answer is stored as it comes, so that no call is paid for twice."""

import json
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lit_align._core.errors import UserError, visible
from lit_align._core.identity import hash_of
from lit_align._core.secrets import without_secrets

AT_ONCE = 8  # requests
RETRIES = 5  # by the client, which backs off and honours Retry-After


class NoAnswer(NamedTuple):
    """A request that failed. It is not stored, so a later job makes it again."""

    cause: str
    is_refusal: bool = False  # of this one request, as when it is too long. Any other failure may pass


class Endpoint:
    """One model behind one address. `store` is the file of its answers."""

    def __init__(self, url: str, model: str, store: Path, *, timeout: float) -> None:
        try:
            import openai
        except ImportError:
            raise UserError("A server needs the openai client. Run: pip install 'lit-align[openai]'") from None
        self._name = without_secrets(url)
        self._model = model
        self._store = store
        self._writing = threading.Lock()
        self._client = openai.OpenAI(
            base_url=url.rstrip("/").removesuffix("/chat/completions"),
            api_key=os.environ.get("OPENAI_API_KEY") or "none",
            timeout=timeout,
            max_retries=RETRIES,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),  # the prompts go to no other address
        )
        self._known: dict[str, Any] = {}
        for line in store.read_bytes().splitlines() if store.is_file() else ():
            with suppress(ValueError):  # a kill may have cut a line short
                self._known.update(json.loads(line))

    def ask(self, requests: Sequence[dict[str, Any]], read: Callable[[dict[str, Any]], Any]) -> list[Any]:
        """Return what `read` makes of each request's first choice, or `NoAnswer`. A choice may be empty."""
        keys = [hash_of(request) for request in requests]
        new = {key: request for key, request in zip(keys, requests, strict=True) if key not in self._known}
        threads = ThreadPoolExecutor(AT_ONCE)
        try:
            answers = dict(zip(new, threads.map(lambda key: self._answer(key, new[key], read), new), strict=True))
        finally:
            threads.shutdown(cancel_futures=True)  # calls that are under way end, and are stored
        failed = [answer for answer in answers.values() if isinstance(answer, NoAnswer)]
        if failed and len(failed) == len(set(keys)):
            raise UserError(f"{self._name} answered no request: {failed[0].cause}")
        return [answers[key] if key in answers else self._known[key] for key in keys]

    def _answer(self, key: str, request: dict[str, Any], read: Callable[[dict[str, Any]], Any]) -> Any:
        body = self._call(request)
        if isinstance(body, NoAnswer):
            return body
        choice: Any = {}
        with suppress(ValueError, LookupError, TypeError):
            choice = json.loads(body)["choices"][0]
        self._known[key] = answer = read(choice if isinstance(choice, dict) else {})
        with self._writing, self._store.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps({key: answer}))
        return answer

    def _call(self, request: dict[str, Any]) -> str | NoAnswer:
        import openai

        api = self._client.chat.completions if "messages" in request else self._client.completions
        try:
            return api.with_raw_response.create(model=self._model, **request).http_response.text
        except (openai.APIConnectionError, openai.RateLimitError, openai.InternalServerError) as error:
            return NoAnswer(_said(error))
        except openai.APIStatusError as error:
            if error.param == "temperature" and request.get("temperature") == 0:  # reasoning models take none
                return self._call({name: value for name, value in request.items() if name != "temperature"})
            if error.status_code in (400, 408, 413, 422):
                return NoAnswer(_said(error), is_refusal=error.status_code != 408)
            remedy = "Set OPENAI_API_KEY." if error.status_code in (401, 403) else "Check the address and the model."
            raise UserError(f"{self._name} refuses: {_said(error)} {remedy}") from None


def _said(error: Exception) -> str:
    """Return an error's text. A server may echo the key in it."""
    text = " ".join(str(error).split())
    if key := os.environ.get("OPENAI_API_KEY"):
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
