"""Has two models answer the same prompts, and measures their replies."""

from itertools import compress
from typing import Any, NotRequired, TypedDict

import numpy as np

from lit_align._chat.templates import Template
from lit_align._core import images
from lit_align._core.batch import BatchSpec, Completion, Prompt, Request
from lit_align._generation.prompt_text import prompt_text
from lit_align._generation.sampling import Randomness, Reply, continuation
from lit_align._rater import impressions
from lit_align._rater.impressions import Impression
from lit_align._rater.strange import are_strange
from lit_align._rater.thumbs import affordable_tokens
from lit_align._report import forecast, replies
from lit_align._report.contender import Contender
from lit_align._report.forecast import Forecast, Rated
from lit_align._report.labelled import Labelled
from lit_align._report.options import Options
from lit_align._report.questions import Questions, can_show_gain, tool_names, wants_call

MOST_FOR_A_PROMPT = 10  # replies, where prompts are few
MORE = 4  # a second draw has so many times the replies of the first
MAX_SAMPLES = 32  # kept in the report; all are measured


class Shown(TypedDict):
    """One reply, as the report shows it."""

    text: str
    stopped: bool
    strange: bool
    judge: NotRequired[float]


class Sample(TypedDict):
    """One prompt, with both models' replies."""

    prompt: str
    images: NotRequired[list[str]]  # thumbnails, as data URLs
    before: Shown
    after: Shown


class Answers:
    """Both models' replies so far. Each list of two holds the model before, and then the model after."""

    def __init__(self, questions: Questions, labelled: Labelled, options: Options) -> None:
        self.questions = questions
        self.asked = np.zeros(0, np.int64)  # each reply's question
        self.replies: tuple[list[Reply], list[Reply]] = ([], [])
        self.strange: list[np.ndarray] = []
        self.is_cheap = False  # a second draw would give other replies, within a few minutes
        self._labelled = labelled
        self._temperature = options.temperature
        self._limit = options.max_new_tokens or labelled.room(questions.call_tokens)
        for_a_prompt = MOST_FOR_A_PROMPT if options.temperature else 1  # a greedy reply would only come again
        self._count = min(options.prompts, for_a_prompt * len(questions.examples))  # in the first draw
        self._seen: tuple[list[Impression], list[Impression]] = ([], [])
        self._called: tuple[list[bool], list[bool]] = ([], [])

    @property
    def counted(self) -> np.ndarray:
        """Which replies a forecast or a win rate rests on. Without unseen prompts all do, and can show only harm."""
        return self.questions.usual[self.asked] | (not can_show_gain(self.questions))

    def draw(self, before: Contender, after: Contender) -> tuple[dict[str, Any], Forecast | None]:
        """Sample from both models with the same random numbers. Return the measures and forecast of all replies."""
        count = self._count * (MORE if len(self.asked) else 1)
        asked = np.arange(count) % len(self.questions.examples)
        seeds = range(len(self.asked), len(self.asked) + len(asked))
        randomness = Randomness(seeds, self._temperature) if self._temperature else None
        old_prompts, new_prompts = ([side[at] for at in asked] for side in self.questions.prompts)
        before.unload()
        new = after.generate(new_prompts, self._limit, randomness)
        after.unload()
        old = before.generate(old_prompts, self._limit, randomness)
        if before.spec is after.spec or before.spec.tokenizer.get_vocab() == after.spec.tokenizer.get_vocab():
            requests = [*map(_as_request, old_prompts, old), *map(_as_request, old_prompts, new)]
        else:  # both sides alike, since tokens that were sampled surprise more than the same text tokenized again
            texts = [(before, old_prompts, old), (after, new_prompts, new)]
            requests = [
                _as_request(
                    prompt, _in_tokens_of(before.spec.tokenizer, continuation(writer.spec.tokenizer, own, reply), reply)
                )
                for writer, prompts, written in texts
                for prompt, own, reply in zip(old_prompts, prompts, written, strict=True)
            ]
        seen = impressions.read(before.model(), requests)
        tokens = sum(len(prompt) + len(reply.ids) for prompt, reply in requests)
        self.is_cheap = bool(self._temperature) and MORE * tokens <= affordable_tokens(before.model())
        self.asked = np.concatenate([self.asked, asked])
        for side, (contender, written) in enumerate([(before, old), (after, new)]):
            self.replies[side].extend(written)
            self._seen[side].extend(seen[side * len(asked) : (side + 1) * len(asked)])
            self._called[side].extend(self._calls(contender.spec, asked, written))
        liked = self._labelled.liked_impressions(before.model())
        self.strange = [are_strange(side, self._seen[0], liked) for side in self._seen]
        measures = self._measures()
        return measures, self._forecast(measures["strange"])

    def _calls(self, spec: BatchSpec, asked: np.ndarray, written: list[Reply]) -> list[bool]:
        """Return whether each reply makes the whole tool call that its prompt wants, if it wants one."""
        examples = [self.questions.examples[at] for at in asked]
        if not any(map(wants_call, examples)):
            return [True] * len(asked)
        template = Template(spec.tokenizer, options=spec.chat_template_kwargs, vision=spec.vision)
        return [
            not wants_call(example) or template.makes_call(reply.text, tool_names(example))
            for example, reply in zip(examples, written, strict=True)
        ]

    def _measures(self) -> dict[str, Any]:
        """Return the `Measure` of each fault and of the length, and how the replies were sampled."""
        old, new, liked = map(replies.values_of, (*self.replies, self._labelled.as_replies(self._limit)))
        found: dict[str, Any] = {name: replies.measure(old[name], new[name], self.asked, liked[name]) for name in old}
        found["strange"] = replies.measure(self.strange[0].tolist(), self.strange[1].tolist(), self.asked)
        calling = np.array([wants_call(example) for example in self.questions.examples])[self.asked]
        made = [list(compress(side, calling)) for side in self._called]
        found["tool_calls"] = replies.measure(made[0], made[1], self.asked[calling]) if calling.any() else None
        counts = {"prompts": len(self.questions.examples), "count": len(self.asked), "max_new_tokens": self._limit}
        return counts | {"temperature": self._temperature, "unseen": can_show_gain(self.questions)} | found

    def _forecast(self, strange: replies.Measure) -> Forecast | None:
        """Return what the rater expects of users' thumbs, in all and in each slice. None where there are no labels."""
        rater, thumbs = self._labelled.rater, self._labelled.thumbs
        if thumbs is None:
            return None
        skill = rater.skill if rater else None
        found = Forecast(change=None, skill=skill, strange=strange, thumbs=len(thumbs.liked), slices={})
        if rater is None or not rater.has_skill:
            return found
        old, new = (
            Rated(*rater.rate(seen), ~is_strange & called)
            for seen, is_strange, called in zip(self._seen, self.strange, map(np.array, self._called), strict=True)
        )
        found["change"] = forecast.change(old, new, self.asked, self.counted)
        for name, mask in self.questions.slices.items():
            if (which := self.counted & mask[self.asked]).any():
                found["slices"][name] = forecast.change(old, new, self.asked, which)
        return found

    def samples(self, scores: np.ndarray | None) -> list[Sample]:
        """Return the first replies to some prompts that are picked by chance, those that changed first."""
        old, new = self.replies
        firsts = sorted(range(len(self.questions.examples)), key=lambda at: old[at].ids == new[at].ids)
        samples = []
        for at in firsts[:MAX_SAMPLES]:
            before, after = (
                Shown(text=side[at].text, stopped=side[at].stopped, strange=bool(strange[at]))
                for side, strange in zip(self.replies, self.strange, strict=True)
            )
            if scores is not None and np.isfinite(scores[:, at]).all():
                before["judge"], after["judge"] = scores[:, at].tolist()
            prompt = self.questions.examples[at].prompt
            samples.append(Sample(prompt=prompt_text(prompt), before=before, after=after))
            if keys := images.keys_in(prompt):
                samples[-1]["images"] = [images.data_url(key, thumbnail=True) for key in keys]
        return samples


def _as_request(prompt: Prompt, reply: Reply) -> Request:
    ids = np.array([*reply.ids, *[reply.end] * reply.stopped], np.int64)
    return prompt, Completion(ids, np.ones(len(ids), bool))


def _in_tokens_of(tokenizer: Any, text: str, reply: Reply) -> Reply:
    ids = tokenizer.encode(text, add_special_tokens=False)
    return Reply(text, ids, reply.stopped or not ids, tokenizer.eos_token_id)
