"""Keep users' text as text in the token ids, even where it spells one of the tokenizer's control tokens.

`ControlTokens.guard` puts `GUARD` between the characters of each such spelling, so that neither a chat template nor the
tokenizer recognizes it. The tokenizer's normalizer, which runs once the real control tokens are found, removes it.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

GUARD = "\ufdd0\ufdd1"  # Unicode reserves these characters for a program's own use
THINK_NAME = r"[\w:]*(?:think|thought|reason)\w*"
TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")

Tags = tuple[str, str]  # what opens a block of reasoning, and what closes it

_THINK_TAG = re.compile(rf"<{THINK_NAME}>|\[THINK\]")
# Gemma's vocabulary has these as added tokens, and they stand for ordinary text.
_HTML = re.compile(
    r"</?(a|b|i|s|u|em|strong|su[bp]|code|span|div|h[1-6]|ul|li|img|html|body|footer|iframe|blockquote|caption"
    r"|table|t[dhr]|thead|tbody|tfoot)>"
)


def with_guards_restored(text: str) -> str:
    """Return a template's output with each guard as it went in. `repr` and ASCII-only JSON spell it out."""
    return text.replace(ascii(GUARD)[1:-1], GUARD)


class ControlTokens:
    """A tokenizer's control tokens: its special tokens, and the added tokens that look like tags."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        tokens = set(tokenizer.all_special_tokens)
        for token in tokenizer.added_tokens_decoder.values():
            if token.special or (TAG.fullmatch(token.content) and not _HTML.fullmatch(token.content)):
                tokens.add(token.content)
        self.tokens = {token for token in tokens if len(token.strip()) > 1}
        # Templates search the text for think tags, whether or not those are tokens.
        spellings = sorted(self.tokens | {"<think>", "</think>"}, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, spellings)))
        self.has_backend = hasattr(tokenizer, "backend_tokenizer")

    def guard(self, value: Any) -> Any:
        """Return a text, or nested lists and mappings of texts, with each control token in it guarded."""
        if isinstance(value, str):
            return self.pattern.sub(lambda found: GUARD.join(found[0]), value)
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.guard(item) for item in value]
        return value

    def guard_turn(self, turn: dict[str, Any]) -> dict[str, Any]:
        """Return the turn with all of its text guarded."""
        return {key: value if key == "role" else self.guard(value) for key, value in turn.items()}

    def split_reasoning(self, content: str, open_tag: str = "", own: Sequence[Tags] = ()) -> tuple[str, str]:
        """Return the reasoning that starts an assistant's text, with its tags, and the answer. Only the tags stay bare.

        `open_tag` is the think tag that the generation prompt has left open, and `own` are the template's other tags.
        """
        start = content.lstrip()
        candidates = list(own)
        if think := _THINK_TAG.match(start):
            candidates.insert(0, (think[0], _closing(think[0])))
        for opening, closing in candidates:
            if start.startswith(opening):
                at = content.index(opening) + len(opening)
                if not closing:
                    return content[:at], self.guard(content[at:])
                return self._up_to(closing, content[:at], content[at:])
        if open_tag and open_tag not in content.partition(_closing(open_tag))[0]:
            reasoning, answer = self._up_to(_closing(open_tag), "", content)
            if reasoning.endswith(_closing(open_tag)):
                return reasoning, answer
        return "", self.guard(content)

    def _up_to(self, closing: str, opened: str, rest: str) -> tuple[str, str]:
        """Split `rest` after the first closing tag that is not in quotes. Without one, all of it is reasoning."""
        for found in re.finditer(re.escape(closing), rest):
            before, after = rest[: found.start()], rest[found.end() :]
            quoted = before.endswith(("'", '"', "`")) and after.startswith(before[-1])
            if not quoted:
                return opened + self.guard(before) + closing, self.guard(after)
        return opened + self.guard(rest), ""

    def tokenize(self, text: str) -> tuple[list[int], Callable[[int], int]]:
        """Return the ids, and a function that counts the tokens that lie wholly before a character."""
        if not self.has_backend:  # a tokenizer written in Python gives no offsets
            ids = self._ids_without_backend(text)
            return ids, lambda at: len(commonprefix([ids, self._ids_without_backend(text[:at])]))
        backend = self.guarded_backend if GUARD in text else self.backend
        encoding = backend.encode(text, add_special_tokens=False)
        ends = [end for _, end in encoding.offsets]
        return encoding.ids, lambda at: bisect_right(ends, at)

    def _ids_without_backend(self, text: str) -> list[int]:
        parts = re.split(f"({self.pattern.pattern})", text) if GUARD in text else [text]
        ids = []
        for part in parts:
            options = {"split_special_tokens": True} if GUARD in part else {}
            ids += self.tokenizer.encode(part.replace(GUARD, ""), add_special_tokens=False, verbose=False, **options)
        return ids

    @cached_property
    def backend(self) -> Tokenizer:
        """A copy of the tokenizer's backend, which is faster than its wrapper."""
        return self._backend_from(self.tokenizer.backend_tokenizer.to_str())

    @cached_property
    def guarded_backend(self) -> Tokenizer:
        """A copy of the backend that encodes a guarded control token as ordinary text."""
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
        for token in rules["added_tokens"]:
            if token["content"] in self.tokens:
                token["normalized"] = False  # it is then looked for before the guards are removed
        backend = self._backend_from(json.dumps(rules))
        own = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Replace(GUARD, ""), *own])

        # A Unigram model has its special tokens as ordinary pieces too. It cannot pick one that is split in two.
        model = backend.model
        known = [token for token in self.tokens if model.token_to_id(token) is not None]
        if pieces := [token for token in known if len(model.tokenize(token)) == 1]:
            first_characters = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in pieces)
            split = pre_tokenizers.Split(Regex(first_characters), "merged_with_previous")
            own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
            backend.pre_tokenizer = pre_tokenizers.Sequence([*own, split])
        return backend

    def _backend_from(self, rules: str) -> Tokenizer:
        backend = Tokenizer.from_str(rules)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = self.tokenizer.split_special_tokens
        return backend


def _closing(tag: str) -> str:
    return f"{tag[0]}/{tag[1:]}"
