"""Turns fitted examples into rows of the token cache."""

import json
from hashlib import blake2b
from typing import Any

from lit_align._data.formats.example import Example
from lit_align._data.tokens.encoder import Fitted, ReplyTokens
from lit_align._data.tokens.likeness import TextKeys
from lit_align._data.tokens.sharing import Prefixes

_FEWEST_SHARED_TOKENS = 64
_HASHED_AT_ONCE = 512  # tokens


class RowWriter:
    """The maker of rows that will lie one after another in one Arrow batch, and so can refer to each other."""

    def __init__(self) -> None:
        self._tokens = Prefixes(_FEWEST_SHARED_TOKENS)
        self._texts = Prefixes(2)
        self._keys = TextKeys()
        self._hashes = [blake2b(b"[[", digest_size=7)]  # of the last prompt, after each block of its tokens

    def row(self, example: Example, fitted: Fitted, replies: list[ReplyTokens]) -> dict[str, Any]:
        """Return the columns that hold an example's tokens and text."""
        prompt = fitted.tokens.prompt
        back, shared = self._tokens.add(prompt)
        texts = [example.tools, *example.prompt] if example.is_chat else [example.tools, example.prompt]
        texts_back, texts_shared = self._texts.add(texts)
        rest = [example.completions, example.desirable, example.turn, example.template_kwargs]
        return {
            "ids": sum((reply.ids for reply in replies), prompt[shared:]),
            "ids_back": back,
            "ids_shared": shared,
            "scored": sum((reply.scored for reply in replies), []),
            "images": list(fitted.tokens.images),
            "prompt_length": len(prompt),
            "first_length": len(replies[0].ids),
            "tokens": len(prompt) + sum(len(reply.ids) for reply in replies),
            "uncut": fitted.uncut,
            "desirable": example.desirable,
            "digest": self._digest(prompt, shared, replies),
            "cut": fitted.cut,
            **self._keys.of(example),
            "texts": [json.dumps(text) for text in texts[texts_shared:]],
            "texts_back": texts_back,
            "texts_shared": texts_shared,
            "example": json.dumps(rest),
        }

    def _digest(self, prompt: list[int], shared: int, replies: list[ReplyTokens]) -> int:
        """Return the hash of `[prompt, replies]` as JSON, which checkpoints rest on. Shared blocks are not read."""
        del self._hashes[min(shared, len(prompt) - 1) // _HASHED_AT_ONCE + 1 :]
        done = (len(self._hashes) - 1) * _HASHED_AT_ONCE
        while done + _HASHED_AT_ONCE < len(prompt):
            self._hashes.append(self._hashes[-1].copy())
            self._hashes[-1].update(json.dumps(prompt[done : done + _HASHED_AT_ONCE])[1:-1].encode() + b", ")
            done += _HASHED_AT_ONCE
        digest = self._hashes[-1].copy()
        digest.update(json.dumps([prompt[done:], replies])[2:].encode())
        return int.from_bytes(digest.digest())
