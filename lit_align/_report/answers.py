"""Has two models answer the same prompts, and a judge read the answers."""

import json
from collections.abc import Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from functools import cache, partial
from itertools import compress, islice
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch

from lit_align._chat.templates import Template, TemplateError
from lit_align._core import images
from lit_align._core.batch import Completion, Prompt, Request
from lit_align._core.errors import UserError
from lit_align._data.formats.example import Example
from lit_align._generation.judge import Judge, JudgeSettings, Rows
from lit_align._generation.prompt_text import prompt_text
from lit_align._generation.sampling import Reply
from lit_align._report import replies, stats, win_rate
from lit_align._report.contender import Contender
from lit_align._report.held_out import HeldOut, Shared
from lit_align._report.options import Options
from lit_align._report.replies import Replies
from lit_align._report.stats import Estimate

END_ROWS = 16
LOOKED_AT = 512  # held-out rows whose replies say how long a reply is, and whether it calls a tool
MAX_SAMPLES = 32  # kept in the report; all are measured
FEWEST_NEW_TOKENS, MOST_NEW_TOKENS, UNKNOWN_NEW_TOKENS = 64, 1024, 256


class Shown(TypedDict):
    """One reply, as the report shows it."""

    text: str
    stopped: bool
    judge: NotRequired[float]


class Sample(TypedDict):
    """One prompt, with both models' replies."""

    prompt: str
    images: NotRequired[list[str]]  # thumbnails, as data URLs
    before: Shown
    after: Shown
    changed: float  # the share of their tokens that the two replies do not have in common


class Judged(TypedDict):
    """What a judge made of the replies."""

    model: str
    label: str | None
    prompts: int
    unscored: int  # prompts that are left out, because the judge gave a reply no score
    win_rate: Estimate  # the one that decides
    plain_win_rate: Estimate  # with length left in


class Wanted(NamedTuple):
    """What the data's desirable replies are like."""

    tokens: float = 0.0  # their median length
    same: float = 0.0  # the share that are the commonest one
    endings: tuple[list[Request], list[Request], list[int]] = ([], [], [])  # their end tokens for each model; prompts


class Answering:
    """Some prompts, in each model's tokens, and the replies that have come so far: first before, then after."""

    def __init__(
        self, examples: Sequence[Example], prompts: Sequence[Sequence[Prompt]], limit: int, wanted: Wanted, rows: Rows
    ) -> None:
        self.greedy: list[list[Reply]] = []
        self._examples = examples
        self._prompts = prompts
        self._limit = limit  # of a reply's tokens
        self._wanted = wanted
        self._rows = cache(rows)
        self._own_logps: list[np.ndarray] = []  # of the first model's replies, under each model
        self._sampled: list[list[Reply]] = []
        self._end_logps: list[np.ndarray] = []
        self._same_chance = 0.0
        self._scores: np.ndarray | None = None

    @staticmethod
    def of_held_out(before: Contender, after: Contender, rows: Shared, options: Options) -> "Answering":
        """Return the first prompts of these rows. Up to half of them are prompts whose desirable reply calls a tool."""
        old, new = before.split, after.split
        assert old is not None and new is not None
        rows = rows.take(slice(max(LOOKED_AT, 4 * options.prompts)))
        good = [at for at, row in enumerate(rows.after) if new.desirable[row]] or list(range(len(rows.after)))
        calling = [at for at in good if _wants_call(new.example(rows.after[at]))][: (options.prompts + 1) // 2]
        first_of_prompt: dict[int, int] = {}
        for at in [*calling, *range(len(rows.after))]:
            first_of_prompt.setdefault(new.group[rows.after[at]], at)
        asked = rows.take(np.array(list(first_of_prompt.values())[: options.prompts]))
        wanted = _wanted(before, after, rows.take(np.array(good)))
        limit = options.max_new_tokens or int(np.clip(1.5 * wanted.tokens + 16, FEWEST_NEW_TOKENS, MOST_NEW_TOKENS))
        prompts = [[old[row].prompt for row in asked.before], [new[row].prompt for row in asked.after]]
        return Answering(
            [new.example(row) for row in asked.after], prompts, limit, wanted, partial(new.source_rows, asked.after)
        )

    def ask(self, contender: Contender) -> None:
        """Get the next model's replies."""
        side = len(self.greedy)
        greedy = contender.generate(self._prompts[side], self._limit)
        if replies.loops(self.greedy[0] if side else greedy):
            self._sampled.append(contender.generate(self._prompts[side], self._limit, sampled=True))
        if endings := self._wanted.endings[side]:
            self._end_logps.append(contender.score(endings))  # type: ignore[arg-type]
        self.greedy.append(greedy)
        if side and any(same := replies.gives_commonest(greedy)):
            logps = contender.score(compress(map(_as_request, self._prompts[side], greedy), same))
            self._same_chance = float(np.nan_to_num(np.exp(logps)).mean())
        has_labels = any(example.completions for example in self._examples)
        if not has_labels and all(old.key == new.key for old, new in zip(*self._prompts, strict=True)):
            self._own_logps.append(contender.score(map(_as_request, self._prompts[0], self.greedy[0])))

    def summary(self, tokenizer: Any) -> Replies:
        """Return the measures of both models' replies."""
        sampled = (self._sampled[0], self._sampled[1]) if self._sampled else None
        found = replies.summarize(self.greedy[0], self.greedy[1], self._limit, sampled)
        found["desirable_tokens"] = self._wanted.tokens
        found["same_chance"] = self._same_chance
        found["desirable_same"] = self._wanted.same
        if self._own_logps and np.isfinite(self._own_logps).all():
            tokens = np.array([len(reply.ids) + reply.stopped for reply in self.greedy[0]])
            found["drift"] = stats.mean(self._own_logps[0] - self._own_logps[1], np.arange(len(tokens)), per=tokens)
        # When no reply stops within the limit, this tells a model that takes longer from one that has forgotten how.
        if (
            self._end_logps
            and not any(reply.stopped for reply in self.greedy[1])
            and np.isfinite(self._end_logps).all()
        ):
            change = self._end_logps[1] - self._end_logps[0]
            found["end_logp_change"] = stats.mean(change, np.array(self._wanted.endings[2]))
        calling = [at for at, example in enumerate(self._examples) if _wants_call(example)]
        with suppress(TemplateError):
            if calling and tokenizer.chat_template:
                template = Template(tokenizer)
                names = [_tool_names(example) for example in self._examples]
                made = [[template.makes_call(side[at].text, names[at]) for at in calling] for side in self.greedy]
                found["tool_calls"] = replies.measure(*made)
        return found

    def judge(self, options: Options, device: torch.device) -> Judged:
        """Return the win rate of the new replies."""
        settings = JudgeSettings.of(options)
        assert settings is not None
        print("For the report, the judge is reading the replies", flush=True)
        judge = Judge(settings, device)
        prompts = [example.prompt for example in self._examples]
        self._scores = np.array([judge.scores(prompts, [r.text for r in side], self._rows) for side in self.greedy])
        scored = np.flatnonzero(np.isfinite(self._scores).all(0))
        if not len(scored):
            raise UserError(f"The judge {settings.name!r} gave no prompt a score for both replies.")
        scores, replies = self._scores[:, scored], [[side[at] for at in scored] for side in self.greedy]
        plain = stats.win_rate(scores[1], scores[0])
        return Judged(
            model=settings.model or settings.name,
            label=judge.label,
            prompts=len(scored),
            unscored=len(prompts) - len(scored),
            win_rate=plain if options.judge_length == "keep" else win_rate.beyond_length(scores, replies),
            plain_win_rate=plain,
        )

    def samples(self) -> list[Sample]:
        """Return the prompts whose replies changed most."""
        samples = []
        for at, (example, old, new) in enumerate(zip(self._examples, *self.greedy, strict=True)):
            shown = [Shown(text=reply.text, stopped=reply.stopped) for reply in (old, new)]
            for side in range(2) if self._scores is not None and np.isfinite(self._scores[:, at]).all() else ():
                shown[side]["judge"] = float(self._scores[side, at])  # type: ignore[index]
            changed = 1 - SequenceMatcher(None, old.ids, new.ids, autojunk=False).ratio()
            samples.append(Sample(prompt=prompt_text(example.prompt), before=shown[0], after=shown[1], changed=changed))
        most_changed = sorted(range(len(samples)), key=lambda at: -samples[at]["changed"])[:MAX_SAMPLES]
        for at in most_changed:
            if keys := images.keys_in(self._examples[at].prompt):
                samples[at]["images"] = [images.data_url(key, thumbnail=True) for key in keys]
        return [samples[at] for at in most_changed]


def _as_request(prompt: Prompt, reply: Reply) -> Request:
    ids = np.array([*reply.ids, *[reply.end] * reply.stopped], np.int64)
    return prompt, Completion(ids, np.ones(len(ids), bool))


def _wanted(before: Contender, after: Contender, rows: Shared) -> Wanted:
    split = after.split
    assert split is not None and before.split is not None
    texts = {split.group[row]: json.dumps(split.example(row).completions[0]) for row in rows.after}
    ends = (
        (_ending(before.split, old, before.tokenizer), _ending(split, new, after.tokenizer), split.group[new])
        for old, new in zip(*rows, strict=True)
        if split.desirable[new]
    )
    whole = list(islice((each for each in ends if each[0] and each[1]), END_ROWS))
    return Wanted(
        tokens=float(np.median([split[row].reply.scored.sum() for row in rows.after])),
        same=float(np.mean(replies.is_commonest(list(texts.values())))),
        endings=tuple([each[part] for each in whole] for part in range(3)),  # type: ignore[arg-type]
    )


def _ending(split: HeldOut, index: int, tokenizer: Any) -> Request | None:
    """Return the request that scores a reply's end token alone. A reply that was cut has none."""
    row = split[index]
    last = np.flatnonzero(row.reply.scored)[-1]
    if row.reply.ids[last] not in tokenizer.added_tokens_decoder:
        return None
    return row.prompt, Completion(row.reply.ids, np.arange(len(row.reply.ids)) == last)


def _wants_call(example: Example) -> bool:
    """Return whether the desirable reply starts with a tool call. With no reply, any prompt with tools does."""
    if not example.completions:
        return bool(example.tools)
    return example.desirable and example.is_chat and "tool_calls" in example.completions[0][0]


def _tool_names(example: Example) -> list[str]:
    calls = [call for reply in example.as_chat().completions for turn in reply for call in turn.get("tool_calls", ())]
    functions = [
        each["function"] if isinstance(each.get("function"), dict) else each for each in calls + (example.tools or [])
    ]
    return [str(function["name"]) for function in functions if "name" in function]
