"""How often a judge prefers the new reply, with and without what length explains."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import torch

from lit_align._core import stats
from lit_align._core.errors import UserError
from lit_align._core.stats import Estimate
from lit_align._generation.judge import Judge, JudgeSettings
from lit_align._generation.sampling import Reply
from lit_align._report.answers import Answers
from lit_align._report.options import Options

MOST_UNSCORED = 0.2  # beyond this share, the replies that a judge did score are no fair sample


class Judged(TypedDict):
    """What a judge made of the replies."""

    model: str
    label: str | None
    prompts: int
    unscored: int  # pairs of replies that are left out, because the judge gave one no score
    win_rate: Estimate  # with length taken out, unless the user keeps it in
    plain_win_rate: Estimate
    slices: dict[str, Estimate]  # the plain win rate in each


def judge(answers: Answers, options: Options, device: torch.device) -> tuple[Judged, np.ndarray]:
    """Return the new replies' win rate, and the scores of the old and the new replies."""
    settings, questions = JudgeSettings.of(options), answers.questions
    assert settings is not None
    print("For the report, the judge is reading the replies", flush=True)
    reader, prompts = Judge(settings, device), [questions.examples[at].prompt for at in answers.asked]

    def rows() -> list[dict]:
        found = questions.rows()
        return [found[at] for at in answers.asked.tolist()]

    scores = np.array([reader.scores(prompts, [reply.text for reply in side], rows) for side in answers.replies])
    whole = np.isfinite(scores).all(0)
    if 1 - whole.mean() > MOST_UNSCORED:
        raise UserError(f"{settings.name!r} gave no score to {np.isnan(scores).sum():,} of {scores.size:,} replies.")
    kept = np.flatnonzero(whole & answers.counted)
    group, replies = answers.asked[kept], [[side[at] for at in kept] for side in answers.replies]

    def plain_among(which: np.ndarray) -> Estimate:
        return stats.win_rate(scores[1, which], scores[0, which], answers.asked[which])

    plain = plain_among(kept)
    judged = Judged(
        model=settings.model or settings.name,
        label=reader.label,
        prompts=len(np.unique(group)),
        unscored=int((~whole).sum()),
        win_rate=plain if options.judge_length == "keep" else beyond_length(scores[:, kept], replies, group),
        plain_win_rate=plain,
        slices={name: plain_among(kept[mask[group]]) for name, mask in questions.slices.items() if mask[group].any()},
    )
    return judged, scores


def beyond_length(scores: np.ndarray, replies: Sequence[Sequence[Reply]], group: np.ndarray) -> Estimate:
    """Return the new replies' win rate as if each were as long as the old one. Both arguments hold old, then new.

    The judge's liking for length is the slope of its ranks on the ranks of the length that explains them best.
    """
    counts = [[(len(reply.ids), len(reply.text), len(reply.text.split())) for reply in side] for side in replies]
    lengths = [_ranks(length) for length in np.moveaxis(np.array(counts), 2, 0)]
    ranks = _ranks(scores)
    gain, everyone = ranks[1] - ranks[0], np.ones(len(group))
    if any(_only_follows(ranks.ravel(), length.ravel()) for length in lengths):
        return stats.win_rate(0 * gain, 0 * gain, group)
    longer = min((new - old for old, new in lengths), key=lambda each: np.var(_rest(gain, each, everyone)))

    def statistic(weights: np.ndarray) -> float:
        wins = np.where(gain == 0, 0.5, (1 + np.sign(_rest(gain, longer, weights).round(6))) / 2)  # a tie stays a tie
        return weights @ wins / weights.sum()

    prompts = len(np.unique(group))
    return stats.widen(stats.resample(statistic, group, prompts), prompts)


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank among all. A classifier's few extreme scores would otherwise set the slope alone."""
    ordered = np.sort(values, axis=None)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2


def _rest(gain: np.ndarray, longer: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return what is left of each gain in score, once its trend in the gain in length is taken off."""
    centred = longer - np.average(longer, weights=weights)
    return gain - weights @ (centred * gain) / max(weights @ centred**2, 1e-12) * longer


def _only_follows(scores: np.ndarray, length: np.ndarray) -> bool:
    """Return whether the length alone decides each score, and always in one direction."""
    order = np.argsort(length, kind="stable")
    steps, same_length = np.diff(scores[order]), np.diff(length[order]) == 0
    return not steps[same_length].any() and bool((steps >= 0).all() or (steps <= 0).all())
