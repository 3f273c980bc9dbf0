"""Runs two models, one in memory at a time, and collects what they show."""

import numpy as np
import torch
import xxhash

from lit_align._core import stats
from lit_align._core.errors import UserError
from lit_align._data.tokens.split import Split
from lit_align._report import phrases, ranking, win_rate
from lit_align._report.answers import Answers
from lit_align._report.contender import Contender, LogpsBySide
from lit_align._report.evidence import Evidence, HeldOutCounts, Retained, checking, nothing
from lit_align._report.held_out import HeldOut, Shared, shared_rows
from lit_align._report.options import Options
from lit_align._report.questions import Questions, can_show_gain
from lit_align._report.ranking import Rewarded

RETAINED_ROWS = 128
END_ROWS = 16


def gather(
    before: Contender,
    after: Contender,
    questions: Questions | None,
    labelled: list[Split],
    options: Options,
    device: torch.device,
    default_prompts: int | None = None,
) -> Evidence:
    """Return what the two models show, on their held-out rows and in their replies to the questions."""
    evidence = nothing(supervised=after.spec.supervised)
    scored = _rows_to_score(before, after, options, default_prompts, evidence)
    retained = endings = None
    if before.retained and after.retained:
        retained = shared_rows(before.retained, after.retained)
        retained = retained.take(after.retained.in_turns(retained.after)[: options.max_rows or RETAINED_ROWS])
    if scored and after.split and questions:
        endings = scored.take(np.flatnonzero(after.split.desirable[scored.after])[:END_ROWS])
    logps, retained_logps, end_logps = {}, {}, {}

    def score(contender: Contender, side: int) -> None:
        if scored:
            logps[side] = contender.held_out_logps(scored[side])
        if retained and contender.retained:
            with checking("The check of report.retain", evidence):
                retained_logps[side] = contender.logps(contender.retained, retained[side])["reply"]
        if endings and len(endings.after):
            end_logps[side] = contender.end_logps(endings[side])

    score(after, 1)  # first, so that the model before is loaded only once: it reads the replies of both
    answers = Answers(questions, labelled, options) if questions else None
    if answers:
        with checking("Generation", evidence, "no replies"):
            evidence["replies"], forecast = answers.sample(before, after)
            evidence["forecast"] = None if evidence["supervised"] else forecast
    after.unload()
    score(before, 0)
    before.unload()
    if scored and after.split:
        _add_ranking(evidence, after.split, scored.after, logps[0], logps[1])
    if retained and after.retained and len(retained_logps) == 2:
        evidence["retain"] = _retained(after.retained, retained.after, retained_logps[0], retained_logps[1])
    if answers and (replies := evidence["replies"]):
        change = end_logps[1] - end_logps[0] if end_logps else np.zeros(0)
        replies["end_logp_change"] = stats.mean(change[np.isfinite(change)]) if np.isfinite(change).any() else None
        _read(answers, options, device, evidence)
    return evidence


def _read(answers: Answers, options: Options, device: torch.device, evidence: Evidence) -> None:
    """Add what a judge makes of the replies, and what a person should see of them."""
    if not can_show_gain(answers.questions):
        evidence["doubts"].append("Too few prompts are new to the model, so its replies can show harm but no gain.")
    scores = None
    if options.judge:
        with checking("The judge", evidence):
            evidence["judge"], scores = win_rate.judge(answers, options, device)
    old, new = ([reply.text for reply in side] for side in answers.replies)
    evidence["phrases"] = phrases.changed(old, new)
    evidence["samples"] = answers.samples(scores)


def _rows_to_score(
    before: Contender, after: Contender, options: Options, default_prompts: int | None, evidence: Evidence
) -> Shared | None:
    """Return the held-out rows to score. Their counts go into `evidence`."""
    if before.split is None or after.split is None:
        return None
    shared = shared_rows(before.split, after.split)
    unseen = shared.take(~after.split.trained_on[shared.after])
    total, trained_on = len(unseen.after), len(shared.after) - len(unseen.after)
    evidence["held_out"] = HeldOutCounts(
        rows=0, total_rows=total, trained_on=trained_on, prompts=0, finite=True, digest=""
    )
    if not total:
        return None
    unseen = unseen.take(after.split.in_turns(unseen.after))
    limit = None
    if before.validated is None or after.validated is None:
        limit = options.max_rows or (default_prompts and after.split.rows_for(unseen.after, default_prompts))
    return unseen.take(slice(limit))


def _add_ranking(evidence: Evidence, split: HeldOut, rows: np.ndarray, before: LogpsBySide, after: LogpsBySide) -> None:
    if not all(np.isfinite(logp).all() for logp in before.values()):
        raise UserError("The model to compare against gives scores that are not finite. Check its weights and dtype.")
    rewarded = Rewarded(
        reward=np.concatenate([after[name].astype(np.float64) - before[name] for name in after]),
        length=np.array([split[i].side(name).scored.sum() for name in after for i in rows]),
        desirable=np.concatenate([split.desirable[rows] & (name == "reply") for name in after]),
        group=np.tile(split.group[rows], len(after)),
        paired="rejected" in after,
        stratum=np.tile(split.stratum[rows], len(after)),
    )
    counts, prompts = evidence["held_out"], np.unique(rewarded.group)
    assert counts is not None
    counts["rows"] = len(rows)
    counts["prompts"] = len(prompts)
    counts["digest"] = xxhash.xxh3_64_hexdigest(prompts.tobytes())
    counts["finite"] = bool(np.isfinite(rewarded.reward).all())
    if not counts["finite"]:
        return
    evidence["ranking"] = ranking.summarize(rewarded)
    for name, mask in split.slices.items():
        if mask[rows].any():
            evidence["slices"][name] = ranking.summarize(rewarded.take(np.tile(mask[rows], len(after))))


def _retained(split: HeldOut, rows: np.ndarray, before: np.ndarray, after: np.ndarray) -> Retained:
    change = after.astype(np.float64) - before
    tokens = np.array([split[i].reply.scored.sum() for i in rows])
    estimate = stats.mean(change, split.group[rows], per=tokens) if np.isfinite(change).all() else None
    return Retained(rows=len(rows), logp_per_token_change=estimate)
