"""Has two models answer the same prompts, measures their replies, and forecasts what users will make of them."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from lit_align._chat.templates import Template
from lit_align._core import images, stats
from lit_align._core.batch import BatchSpec, Request
from lit_align._core.stats import Estimate
from lit_align._data.tokens.split import Split
from lit_align._generation.prompt_text import prompt_text
from lit_align._generation.sampling import Randomness, Reply, continuation
from lit_align._rater import impressions
from lit_align._rater.impressions import Impression, are_strange, request_of
from lit_align._rater.rater import Rater
from lit_align._rater.thumbs import affordable_tokens, thumbs_of
from lit_align._report import replies
from lit_align._report.contender import Contender
from lit_align._report.options import Options
from lit_align._report.questions import Questions, can_show_gain, tool_names, wants_call
from lit_align._report.replies import FAULTS, Measure

MOST_FOR_A_PROMPT = 10  # replies, where prompts are few
MORE = 4  # a second draw has so many times the replies of the first
LOOKED_AT = 512  # rows of each split, for what liked replies are like
FEWEST_NEW_TOKENS, MOST_NEW_TOKENS, UNKNOWN_NEW_TOKENS = 64, 1024, 256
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


class Forecast(TypedDict):
    """What the thumbs say about the models' own replies."""

    change: Estimate | None  # None where the rater has no skill
    skill: Estimate | None  # its correlation with unseen thumbs, beyond the prompt. None where the labels are too few
    strange: Measure
    thumbs: int  # labelled replies that the rater was given
    slices: dict[str, Estimate]  # the change in each


class Rated(NamedTuple):
    """One model's replies, as the rater sees them."""

    chance: np.ndarray  # of a thumb up
    error: np.ndarray  # as `Rater.rate` gives it
    sound: np.ndarray  # not strange, and with the tool call that it needs. Any other reply counts as a thumb down


class Answers:
    """Both models' replies so far. Each list of two holds the model before, and then the model after."""

    def __init__(self, questions: Questions, labelled: Sequence[Split], options: Options) -> None:
        """Prepare to ask the questions. The `labelled` rows are in the tokens of the model before, and may be none."""
        self.questions = questions
        self.asked = np.zeros(0, np.int64)  # each reply's question
        self.replies: tuple[list[Reply], list[Reply]] = ([], [])
        self._labelled, self._options = labelled, options
        samples = [split.sample(LOOKED_AT) for split in labelled]
        liked = [split[index].reply for split in samples for index in np.flatnonzero(split.desirable).tolist()]
        self._liked_ids = [reply.ids[reply.scored][:-1].tolist() for reply in liked]  # without the end token
        self._limit = options.max_new_tokens or _room(self._liked_ids, questions.call_tokens)
        self._seen: tuple[list[Impression], list[Impression]] = ([], [])
        self._called: tuple[list[bool], list[bool]] = ([], [])
        self._liked_seen: list[Impression] = []
        self._rater: Rater | None = None

    @property
    def counted(self) -> np.ndarray:
        """Which replies a forecast or a win rate rests on. Without unseen prompts all do, and can show only harm."""
        return self.questions.usual[self.asked] | (not can_show_gain(self.questions))

    def sample(self, before: Contender, after: Contender) -> tuple[dict[str, Any], Forecast | None]:
        """Return the replies' measures and forecast. More are drawn if those are cheap and could settle the verdict."""
        options, prompts = self._options, len(self.questions.examples)
        count = min(options.prompts, MOST_FOR_A_PROMPT * prompts) if options.temperature else prompts
        is_cheap = MORE * self._draw(before, after, count) <= affordable_tokens(before.model())
        if self._labelled:
            self._learn(before)
        found = self._measure(before.spec)
        if is_cheap and options.temperature and not options.judge and _is_open(*found):  # greedy ones would recur
            self._draw(before, after, MORE * count)
            found = self._measure(before.spec)
        return found

    def _draw(self, before: Contender, after: Contender, count: int) -> int:
        """Sample from both models with the same random numbers. Return how many tokens the model before then read."""
        asked, temperature = np.arange(count) % len(self.questions.examples), self._options.temperature
        randomness = Randomness(range(len(self.asked), len(self.asked) + count), temperature) if temperature else None
        old_prompts, new_prompts = ([side[at] for at in asked] for side in self.questions.prompts)
        before.unload()
        new = after.generate(new_prompts, self._limit, randomness)
        after.unload()
        old = before.generate(old_prompts, self._limit, randomness)
        reader, tokens = before.spec.tokenizer, 0
        same_tokens = before.spec is after.spec or reader.get_vocab() == after.spec.tokenizer.get_vocab()
        requests: list[Request] = []
        for side, (writer, prompts, written) in enumerate([(before, old_prompts, old), (after, new_prompts, new)]):
            self.replies[side].extend(written)
            self._called[side].extend(self._calls(writer.spec, asked, written))
            for prompt, own, reply in zip(old_prompts, prompts, written, strict=True):
                ids = reply.written
                if not same_tokens:  # both sides alike, since sampled tokens surprise more than their text does
                    ids = reader.encode(continuation(writer.spec.tokenizer, own, reply), add_special_tokens=False)
                    if reply.stopped or not ids:
                        ids.append(reader.eos_token_id)
                requests.append(request_of(prompt, ids))
                tokens += len(prompt) + len(ids)
        seen = impressions.read(before.model(), requests)
        self._seen[0].extend(seen[:count])
        self._seen[1].extend(seen[count:])
        self.asked = np.concatenate([self.asked, asked])
        return tokens

    def _learn(self, before: Contender) -> None:
        """Have the model before read the labelled replies, and fit a rater unless too few have one of the labels."""
        thumbs = thumbs_of(self._labelled, before.model(), self._options.max_rows)
        print(f"For the report, the model before: reading {len(thumbs.liked):,} labelled replies", flush=True)
        seen = impressions.read(before.model(), thumbs.requests)
        self._thumbs, self._liked_seen = len(seen), list(compress(seen, thumbs.liked))
        if Rater.can_fit(thumbs.liked, thumbs.group):
            self._rater = Rater(seen, thumbs.liked, thumbs.group)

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

    def _measure(self, spec: BatchSpec) -> tuple[dict[str, Any], Forecast | None]:
        """Return the `Measure` of each fault and of the length, with how the replies were sampled, and the forecast."""
        self._strange = [are_strange(side, self._seen[0], self._liked_seen) for side in self._seen]
        limit = self._limit  # the liked replies are cut as if they had been sampled
        cut = [Reply(spec.tokenizer.decode(ids[:limit]), ids[:limit], len(ids) < limit) for ids in self._liked_ids]
        old, new, liked = map(replies.values_of, (*self.replies, cut))
        found: dict[str, Any] = {name: replies.measure(old[name], new[name], self.asked, liked[name]) for name in old}
        found["strange"] = replies.measure(self._strange[0].tolist(), self._strange[1].tolist(), self.asked)
        calling = np.array([wants_call(example) for example in self.questions.examples])[self.asked]
        made = [list(compress(side, calling)) for side in self._called]
        found["tool_calls"] = replies.measure(made[0], made[1], self.asked[calling]) if calling.any() else None
        found |= {"prompts": len(self.questions.examples), "count": len(self.asked), "max_new_tokens": limit}
        found |= {"temperature": self._options.temperature, "unseen": can_show_gain(self.questions)}
        return found, self._forecast(found["strange"])

    def _forecast(self, strange: Measure) -> Forecast | None:
        """Return what the rater expects of users' thumbs, in all and in each slice. None where there are no labels."""
        if not self._labelled:
            return None
        rater = self._rater
        skill = rater.skill if rater else None
        found = Forecast(change=None, skill=skill, strange=strange, thumbs=self._thumbs, slices={})
        if rater is None or not rater.has_skill:
            return found
        old, new = (
            Rated(*rater.rate(seen), ~is_strange & called)
            for seen, is_strange, called in zip(self._seen, self._strange, map(np.array, self._called), strict=True)
        )
        found["change"] = _change(old, new, self.asked, self.counted)
        for name, mask in self.questions.slices.items():
            if (which := self.counted & mask[self.asked]).any():
                found["slices"][name] = _change(old, new, self.asked, which)
        return found

    def samples(self, scores: np.ndarray | None) -> list[Sample]:
        """Return the first replies to some prompts that are picked by chance, those that changed first."""
        old, new = self.replies
        firsts = sorted(range(len(self.questions.examples)), key=lambda at: old[at].ids == new[at].ids)
        samples = []
        for at in firsts[:MAX_SAMPLES]:
            before, after = (
                Shown(text=side[at].text, stopped=side[at].stopped, strange=bool(strange[at]))
                for side, strange in zip(self.replies, self._strange, strict=True)
            )
            if scores is not None and np.isfinite(scores[:, at]).all():
                before["judge"], after["judge"] = scores[:, at].tolist()
            prompt = self.questions.examples[at].prompt
            samples.append(Sample(prompt=prompt_text(prompt), before=before, after=after))
            if keys := images.keys_in(prompt):
                samples[-1]["images"] = [images.data_url(key, thumbnail=True) for key in keys]
        return samples


def _is_open(replies: dict[str, Any], forecast: Forecast | None) -> bool:
    """Return whether no harm is certain yet, and the gain or a harm lies within reach of chance."""
    measured = [(fault, replies[name]) for name, fault in FAULTS.items() if replies[name]]
    if any(fault.is_harm(measure, measure["change"]) for fault, measure in measured):
        return False
    may_be_harm = any(stats.spans(measure["change"], fault.sign * fault.limit) for fault, measure in measured)
    return may_be_harm or bool(forecast and stats.spans(forecast["change"], 0))


def _room(liked_ids: list[list[int]], call_tokens: float) -> int:
    """Return how many tokens a sampled reply may have: half as many again as a typical liked one, or tool call."""
    if not liked_ids:
        return UNKNOWN_NEW_TOKENS
    typical = max(float(np.median([len(ids) + 1 for ids in liked_ids])), call_tokens)
    return int(np.clip(1.5 * typical + 16, FEWEST_NEW_TOKENS, MOST_NEW_TOKENS))


def _change(old: Rated, new: Rated, group: np.ndarray, which: np.ndarray) -> Estimate:
    """Return the change among some replies. Its interval covers the prompts, the sampling and the rater's own error."""

    def factors(drawn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return what each old and each new reply counts for."""
        before, after = (drawn * side.sound[which] / drawn.sum() for side in (old, new))
        # Some sound replies always seem strange, so a model that merely takes fewer risks must gain nothing by it.
        return before, after * min(1, before.sum() / max(after.sum(), 1e-9))

    def statistic(drawn: np.ndarray) -> float:
        before, after = factors(drawn)
        return after @ new.chance[which] - before @ old.chance[which]

    before, after = factors(np.ones(which.sum()))
    error = float(np.linalg.norm(after @ new.error[which] - before @ old.error[which]))
    return stats.resample(statistic, group[which], len(np.unique(group[which])), error)
