"""The judge `labels`: a rater that learns from the data's own thumbs or pairs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._data.tokens.split import Split
from lit_align._generation import sampling
from lit_align._generation.scored_rows import Asked, Options
from lit_align._rater import impressions
from lit_align._rater.impressions import USUAL, are_strange, request_of
from lit_align._rater.rater import FEWEST_PROMPTS, Rater
from lit_align._rater.thumbs import MOST_ROWS, thumbs_of

NAME = "labels"
OWN_REPLIES = 200  # of the starting model, which show how surprising a sound reply can be
PROMPTS_AT_ONCE = 256


def labelled_splits(settings: DataSettings, spec: BatchSpec) -> dict[str, Split]:
    """Return the splits of `data.train` as single replies with a label, whatever the loss takes."""
    try:
        return prepare(replace(settings, val=None, test=None), as_labels(spec))
    except UserError as error:
        raise UserError(f"Give --judge to score the replies, or data with labels to learn from. {error}") from None


def as_labels(spec: BatchSpec) -> BatchSpec:
    """Return the spec of a loss that takes labelled replies."""
    return replace(spec, paired=False, supervised=False, needs_kl=False)


class LabelJudge:
    """Scores a reply by its chance of a thumb up, or with 0 if it is strange, empty or endless.

    Args:
        load: It returns the starting model, on which the rater rests. That is in memory only while it reads.
    """

    def __init__(self, load: Callable[[], Any], spec: BatchSpec, settings: DataSettings, options: Options) -> None:
        self._load = load
        rows = labelled_splits(replace(settings, val_fraction=0, hold_out_latest=None), spec)["train"]
        model = load()
        thumbs = thumbs_of([rows], model, MOST_ROWS)
        if not Rater.can_fit(thumbs.liked, thumbs.group):
            raise UserError(f"A rater needs {FEWEST_PROMPTS} prompts with each label. Give more data, or a --judge.")
        print(f"Fitting a rater to {len(thumbs.liked):,} labelled replies", flush=True)
        seen = impressions.read(model, thumbs.requests)
        self._rater = Rater(seen, thumbs.liked, thumbs.group)
        if not self._rater.has_skill:
            raise UserError("A rater cannot predict these labels from the replies. Give more data, or a --judge.")
        self._liked = list(compress(seen, thumbs.liked))
        self._usual_length = np.quantile([len(each.ids) for each in self._liked], USUAL)
        prompts = [thumbs.requests[at][0] for at in np.linspace(0, len(seen) - 1, OWN_REPLIES, dtype=int)]
        randomness = sampling.Randomness(range(len(prompts)), options.temperature, options.top_p)
        own = sampling.generate(model, spec.tokenizer, prompts, options.max_new_tokens, randomness)
        self._own = impressions.read(model, list(map(request_of, prompts, [reply.written for reply in own])))

    def scored(self, prompts: Sequence[Asked], columns: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return each prompt's columns, with the scores of its replies."""
        model, scored = self._load(), []
        for at in range(0, len(prompts), PROMPTS_AT_ONCE):
            chunk = list(zip(prompts[at : at + PROMPTS_AT_ONCE], columns[at : at + PROMPTS_AT_ONCE], strict=True))
            requests = [request_of(asked.prompt, ids) for asked, own in chunk for ids in own["completion_ids"]]
            seen = impressions.read(model, requests)
            is_cut = ~np.concatenate([own["ended"] for _, own in chunk])
            is_endless = is_cut & (np.array([len(each.ids) for each in seen]) > self._usual_length)
            is_empty = np.array([not text.strip() for _, own in chunk for text in own["completions"]])
            is_bad = is_empty | is_endless | are_strange(seen, self._own, self._liked)
            scores = np.where(is_bad, 0, self._rater.rate(seen)[0]).round(4)
            for (_, own), row in zip(chunk, scores.reshape(len(chunk), -1), strict=True):
                scored.append(own | {"scores": row.tolist()})
        return scored
