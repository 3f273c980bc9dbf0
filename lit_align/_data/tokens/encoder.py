"""Examples to tokens: which are scored, and what goes when there are too many."""

import json
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from hashlib import sha256
from itertools import compress
from os.path import commonprefix
from typing import Any, NamedTuple

from lit_align._chat.control_tokens import GUARD, ControlTokens
from lit_align._chat.templates import Template, TemplateError, variables_of
from lit_align._core import images
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._core.images import Vision
from lit_align._data.formats.example import BadRow, Dropped, Example, Turn
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.render import Rendered, guarded_chat, render, writes_the_date

# Arguments of `apply_chat_template` that are no variables of the template.
_RESERVED = {"add_generation_prompt", "chat_template", "continue_final_message", "conversation", "messages", "tokenize"}
_UNKNOWN = "unknown characters"  # marks the tokens of a reply that the tokenizer cannot spell
_AROUND_A_TURN = 16  # characters, about, that stand for what a template adds
_FEW_EXCHANGES = 8  # up to here a chat is tokenized whole, however long it is


class ReplyTokens(NamedTuple):
    """The tokens of one reply, and which of them are scored."""

    ids: list[int]
    scored: list[bool]

    @property
    def needed(self) -> int:
        """Its length up to the last scored token. What a template writes after that can go at no loss."""
        return len(self.scored) - self.scored[::-1].index(True)

    def first(self, count: int) -> "ReplyTokens":
        """Return the first `count` tokens."""
        return ReplyTokens(self.ids[:count], self.scored[:count])


class Tokens(NamedTuple):
    """The tokens of one example."""

    prompt: list[int]
    replies: list[ReplyTokens]
    flags: set[str]  # keys of `read_report.FLAGS`
    images: tuple[str, ...] = ()  # the keys of the prompt's

    @property
    def needed(self) -> int:
        return len(self.prompt) + max(reply.needed for reply in self.replies)


class Fitted(NamedTuple):
    """An example's tokens, cut to the limit."""

    tokens: Tokens
    uncut: int  # the max_length at which nothing would be cut. Of a chat far beyond the limit, an estimate
    cut: str | None  # how the replies or their prompt were shortened


def tokenizer_digest(tokenizer: Any) -> str:
    """Covers all that decides the tokens, and not where the tokenizer was loaded from."""
    if hasattr(tokenizer, "backend_tokenizer"):
        rules = tokenizer.backend_tokenizer.to_str()
    else:
        options = {key: value for key, value in tokenizer.init_kwargs.items() if isinstance(value, bool)}
        rules = json.dumps([type(tokenizer).__name__, tokenizer.get_vocab(), options], sort_keys=True)
    marks = [tokenizer.special_tokens_map, sorted(tokenizer.all_special_tokens), tokenizer.split_special_tokens]
    return sha256((rules + json.dumps([tokenizer.chat_template, marks], default=str)).encode()).hexdigest()


def refuse_formatted(formatted: int, plain: int, source: str) -> None:
    """Refuse a source if many of its `plain` texts are laid out as turns. A few are what users pasted."""
    if formatted > max(1, plain / 10) or formatted == plain > 0:
        raise UserError(
            f"{source}: the text of {formatted:,} of {plain:,} rows is already formatted for the model. "
            "Set data.chat_format: plain to keep its control tokens, or unformat those rows with data.transform."
        )


class Encoder:
    """Tokenizes examples. One that is longer than `limit` is cut if `data.max_length` is set, and dropped otherwise.

    Under `data.chat_format: plain`, control tokens in plain text are meant as such. In a conversation they are text.
    """

    def __init__(self, spec: BatchSpec, settings: DataSettings, limit: int) -> None:
        self.tokenizer = tokenizer = spec.tokenizer
        self.vision, self.limit = spec.vision, limit
        self.cuts, self.formatted = settings.max_length is not None, settings.chat_format == "plain"
        self.day = settings.day if writes_the_date(tokenizer) else None
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token, so a reply could not end. Set its eos_token.")
        self.template_kwargs = dict(spec.chat_template_kwargs or {})
        if reserved := self.template_kwargs.keys() & _RESERVED:
            raise UserError(f"model.chat_template_kwargs cannot set {min(reserved)}: it is no variable of a template.")
        self._fitted_exchanges = 0  # before the question, in the last example
        self._last_token = lru_cache(64)(lambda text: self.controls.tokenize(text)[0][-1:])  # most prompts end alike
        self._variables = variables_of(tokenizer.chat_template)
        if unread := self.template_kwargs.keys() - self._variables:
            raise UserError(
                f"model.chat_template_kwargs sets {min(unread)}, which the chat template never reads. "
                "Check its spelling, or leave it out."
            )
        self.eos, self.bos = tokenizer.eos_token_id, tokenizer.bos_token_id
        self._unknown_id, self._unknown_token = tokenizer.unk_token_id, tokenizer.unk_token
        self.controls = ControlTokens(tokenizer)
        marked = self.controls.backend.encode("a").ids if self.controls.has_backend else tokenizer.encode("a")
        # What starts a plain text: BOS, or nothing.
        self.lead = marked[: marked.index(self.controls.tokenize("a")[0][0])]

    @cached_property
    def template(self) -> Template:
        if not self.tokenizer.chat_template:
            raise UserError(
                "The data holds conversations, and the tokenizer has no chat template. "
                "Set model.chat_template to chatml or to a chat model's name, or use a chat model."
            )
        try:
            template = Template(self.tokenizer, self.day, self.template_kwargs, self.vision)
        except TemplateError as error:
            raise UserError(
                f"The chat template fails on a simple conversation: {error}. "
                "Check model.chat_template_kwargs, or set model.chat_template."
            ) from error
        if tag := template.spelled_end:
            raise UserError(
                f"The chat template ends a reply with {tag}, which is no token of this model. To add such tokens, set "
                "model.chat_template to chatml or to a model that has the template. Or end the reply with eos_token."
            )
        return template

    @cached_property
    def _plain_ends(self) -> tuple[str, ...]:
        """The tokens with which text that is already formatted may end."""
        with suppress(UserError):
            return (self.tokenizer.eos_token, *self.template.stops)
        return (self.tokenizer.eos_token,)

    def looks_formatted(self, example: Example, *, chat: bool) -> bool:
        """Return whether plain text seems to have been through a template already. With `chat`, through this one."""
        if chat:
            return self.template.has_formatted(example.prompt, "".join(example.completions[:1]))
        rest = example.prompt.removeprefix(self.tokenizer.bos_token or "")
        first = self.controls.pattern.match(rest)
        if self.formatted or not first or first[0] == self.tokenizer.eos_token:
            return False
        return bool(self.controls.pattern.search(rest, first.end()))

    def fit(self, example: Example, whole: Tokens | None = None) -> Fitted | Dropped:
        """Return the example's tokens within the limit, or the reason to drop it.

        A cut removes the oldest turns, then the end of a reply. The last question is never cut. `whole` are the
        example's tokens, if the caller has them.
        """
        if reserved := (example.template_kwargs or {}).keys() & _RESERVED:
            raise BadRow(f"chat_template_kwargs cannot set {min(reserved)}, which is no variable of a template")
        if whole and (whole.needed <= self.limit or not self.cuts):
            tokens, uncut, cut = whole, whole.needed, None
        else:
            tokens, estimate, cut = self._newest_turns(example)
            uncut = whole.needed if whole else estimate
        if not self.cuts and (cut or tokens.needed > self.limit):
            return Dropped("too long for the model")
        if cut and len(tokens.images) < len(images.keys_in(example.prompt)):
            return Dropped("image cut off")
        if _UNKNOWN in tokens.flags:
            return Dropped(_UNKNOWN)
        room = self.limit - len(tokens.prompt)
        if room < 1:
            return Dropped("prompt too long")
        lengths = [room] * len(tokens.replies)
        if tokens.needed > self.limit:
            cut = "reply cut"
        if cut == "reply cut" or not example.ended:
            # If only one side of a pair kept its end token, the pair would teach when to stop.
            lengths = [min(room, reply.needed - 1) for reply in tokens.replies]
        replies = [reply.first(length) for reply, length in zip(tokens.replies, lengths, strict=True)]
        if example.is_pair and replies[0] == replies[1]:
            return Dropped("replies equal once cut" if cut == "reply cut" else "tie")
        if not all(True in reply.scored for reply in replies):
            return Dropped("reply empty once cut")
        return Fitted(tokens._replace(replies=replies), uncut, cut)

    def _newest_turns(self, example: Example) -> tuple[Tokens, int, str | None]:
        """The tokens with as many exchanges as fit, the length with all of them, and how the prompt was cut."""
        prompt = example.prompt
        kept, starts = exchanges(prompt) if example.is_chat else (0, [0])
        last = len(starts) - 1

        @cache
        def without(dropped: int) -> Tokens:
            return self.encode(example._replace(prompt=prompt[:kept] + prompt[starts[dropped] :]))

        # Each rated turn of a long chat is a row, so none may cost the whole chat. About as many fit as last time.
        guess = max(0, last - self._fitted_exchanges) if last > _FEW_EXCHANGES else 0
        dropped = first_true(lambda count: without(count).needed <= self.limit, guess, last)
        self._fitted_exchanges = last - dropped
        if last <= _FEW_EXCHANGES:
            uncut = without(0).needed
        else:  # the removed turns count as many tokens for a character as those that stay
            sizes = [len(turn["content"]) + _AROUND_A_TURN for turn in prompt]
            uncut = without(dropped).needed * sum(sizes) // (sum(sizes) - sum(sizes[kept : starts[dropped]]))
        return without(dropped), uncut, "oldest turns removed" if dropped else None

    def encode(self, example: Example) -> Tokens:
        """Return the example's tokens, however many they are."""
        flags: set[str] = set()
        rendered = self.render(example, flags)
        if set(example.template_kwargs or ()) - (self._variables if example.is_chat else set()):
            flags.add("template kwargs unused")
        if any(GUARD in side.text for side in rendered):
            flags.add("special tokens")
        sides, starts = zip(*(self._side(side, example.is_chat, flags) for side in rendered), strict=True)
        prompt, replies = behind_one_prompt(sides, starts)
        tokens = Tokens(prompt or [self.eos if self.bos is None else self.bos], replies, flags)
        return _with_images(tokens, images.keys_in(example.prompt), self.vision) if self.vision else tokens

    def render(self, example: Example, flags: set[str]) -> list[Rendered]:
        """Return the text of each reply behind the prompt."""
        try:
            if example.is_chat:
                return render(self.template, guarded_chat(example, self.controls, self.template), flags)
            return [self._plain(example.prompt, reply) for reply in example.completions]
        except images.UnusableImage as error:
            raise BadRow(str(error)) from None

    def _plain(self, prompt: str, reply: str) -> Rendered:
        """Join a prompt and its reply with no template. A logged end token ends the reply."""
        end = ""
        if self.controls.pattern.search(reply):
            end = next((end for end in self._plain_ends if reply.rstrip().endswith(end)), "")
        if end:
            reply = reply.rstrip().removesuffix(end)
        if not self.formatted:
            rest = prompt.removeprefix(self.tokenizer.bos_token or "")
            prompt = prompt.removesuffix(rest) + self.controls.guard(rest)
            reply = "".join(self.controls.split_reasoning(reply))
        if vision := self.vision:
            prompt = images.MARK.sub(lambda found: vision.spelling(found[1]).text, prompt)
        text = prompt + reply + end
        return Rendered(text, [(len(prompt), len(text))], None if end else self.tokenizer.eos_token)

    def _side(self, rendered: Rendered, chat: bool, flags: set[str]) -> tuple[ReplyTokens, int]:
        """Return the tokens of a prompt and its reply, and where the reply starts among them."""
        text, spans, missing_end, masked = rendered
        ids, before = self._tokenize_behind(text, spans[0][0]) if chat else self.controls.tokenize(text)
        scored = [False] * len(ids)
        for start, end in spans:
            first = before(start)
            if first == before(start - 1):  # no token ends where the reply starts
                flags.add("boundary moved")
            last = len(ids) if end == len(text) else before(end)
            scored[first:last] = [(start, end) not in masked] * (last - first)
        if self._unknown_id in ids:
            unknown = sum(id == self._unknown_id for id in compress(ids, scored))
            if unknown > text.count(self._unknown_token, spans[0][0]):  # it may also serve as the end token
                flags.add(_UNKNOWN)
        begins = before(spans[0][0])
        if not chat and ids[: len(self.lead)] != self.lead:
            ids, scored = self.lead + ids, [False] * len(self.lead) + scored
        if missing_end:
            ids, scored = [*ids, self.tokenizer.convert_tokens_to_ids(missing_end)], [*scored, True]
        if True not in scored:
            raise BadRow("the chat template leaves out the reply; set model.chat_template")
        return ReplyTokens(ids, scored), begins if spans[0] in masked else scored.index(True)

    def _tokenize_behind(self, text: str, cut: int) -> tuple[list[int], Callable[[int], int]]:
        """As `tokenize`, but the text up to `cut` gets the tokens that it has alone, as it does in generation."""
        ids, before = self.controls.tokenize(text)
        count = before(cut)
        if count > before(cut - 1) and self._last_token(text[max(0, cut - 32) : cut]) == ids[count - 1 : count]:
            return ids, before
        (prompt, in_prompt), (reply, in_reply) = self.controls.tokenize(text[:cut]), self.controls.tokenize(text[cut:])
        # Some tokenizers put a space before any text, and so cannot start in the middle of one.
        if prompt == ids[:count] or self.tokenizer.decode(prompt + reply) != self.tokenizer.decode(ids):
            return ids, before
        return prompt + reply, lambda at: in_prompt(at) if at <= cut else len(prompt) + in_reply(at - cut)


def _with_images(tokens: Tokens, keys: list[str], vision: Vision) -> Tokens:
    """Return the tokens with each image's own ids in the places that its features will take."""
    if not keys:
        return tokens
    own = [token for key in keys for token in vision.stand_in_ids(key)]
    if tokens.prompt.count(vision.token) != len(own):
        raise BadRow("the chat template or the tokenizer does not write this model's image tokens; use its own")
    waiting = iter(own)
    prompt = [next(waiting) if token == vision.token else token for token in tokens.prompt]
    return tokens._replace(prompt=prompt, images=tuple(keys))


def behind_one_prompt(sides: Sequence[ReplyTokens], starts: Sequence[int]) -> tuple[list[int], list[ReplyTokens]]:
    """Return the prompt that whole sequences share, and their replies, which begin at `starts`.

    A token may straddle the boundary on one side only. It then belongs to the reply on both.
    """
    prompt: Any = commonprefix([side.ids[:start] for side, start in zip(sides, starts, strict=True)])
    replies = [
        ReplyTokens(side.ids[len(prompt) :], [True] * (start - len(prompt)) + side.scored[start:])
        for side, start in zip(sides, starts, strict=True)
    ]
    return prompt, replies


def exchanges(prompt: list[Turn]) -> tuple[int, list[int]]:
    """How many system turns lead the prompt, and where each exchange after them starts."""
    system = next((i for i, turn in enumerate(prompt) if turn["role"] not in ("system", "developer")), 0)
    return system, [system, *(i for i in range(system + 1, len(prompt)) if prompt[i]["role"] == "user")]


def first_true(holds: Callable[[int], bool], guess: int, last: int) -> int:
    """The first number from which on `holds` is true, or else `last`. It is tried mostly near `guess`."""
    low = high = guess
    step = 1
    while high < last and not holds(high):
        low, high, step = high + 1, min(last, high + step), step * 2
    while low > 0 and holds(low - 1):
        low, high, step = max(0, low - step), low - 1, step * 2
    return bisect_left(range(last + 1), True, low, high, key=holds)
