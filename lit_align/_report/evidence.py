"""Runs two models on held-out data, one in memory at a time, and collects what they show."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import numpy as np
import torch
import xxhash

from lit_align._core.errors import UserError
from lit_align._generation.prompt_text import prompt_text
from lit_align._report import ranking, stats
from lit_align._report.answers import Answering, Judged, Sample
from lit_align._report.contender import Contender, LogpsBySide
from lit_align._report.held_out import HeldOut, Shared, shared_rows
from lit_align._report.options import Options
from lit_align._report.ranking import Ranking, Rewarded
from lit_align._report.replies import Replies
from lit_align._report.stats import Estimate

RETAINED_ROWS = 128


class HeldOutCounts(TypedDict):
    """How many held-out rows were scored."""

    rows: int
    total_rows: int
    trained_on: int  # left out, because the training data holds them too
    prompts: int
    finite: bool
    digest: str  # of the prompts


class Retained(TypedDict):
    """What became of the likelihood of `report.retain`."""

    rows: int
    logp_per_token_change: Estimate | None  # None if the scores are not finite


class Evidence(TypedDict):
    """All that a verdict rests on. What was not measured is None."""

    supervised: bool
    held_out: HeldOutCounts | None
    ranking: Ranking | None
    slices: dict[str, Ranking]
    retain: Retained | None
    replies: Replies | None
    judge: Judged | None
    samples: list[Sample]
    export: dict[str, Any] | None
    problems: list[str]  # parts that failed
    doubts: list[str]  # why the verdict cannot be `better`, whatever the figures say


def nothing(*, supervised: bool = False) -> Evidence:
    """Return the evidence of a run without held-out data."""
    return Evidence(
        supervised=supervised,
        held_out=None,
        ranking=None,
        slices={},
        retain=None,
        replies=None,
        judge=None,
        samples=[],
        export=None,
        problems=[],
        doubts=[],
    )


def gather(
    before: Contender,
    after: Contender,
    options: Options,
    device: torch.device,
    *,
    supervised: bool,
    default_prompts: int | None = None,
    answering: Answering | None = None,
) -> Evidence:
    """Return what the two models show. `answering` holds the prompts where there are no held-out rows."""
    evidence = nothing(supervised=supervised)
    scored = _rows_to_score(before, after, options, default_prompts, evidence)
    if scored and options.prompts:
        answering = Answering.of_held_out(before, after, scored[1], options)
    retained = None
    if before.retained and after.retained:
        retained = shared_rows(before.retained, after.retained)
        retained = retained.take(after.retained.in_turns(retained.after)[: options.max_rows or RETAINED_ROWS])
    logps, retained_logps = [], []
    for side, contender in enumerate((before, after)):
        if scored:
            logps.append(contender.held_out_logps(scored[0][side]))
        if retained and contender.retained:
            with checking("The check of report.retain", evidence):
                retained_logps.append(contender.logps(contender.retained, retained[side])["reply"])
        if answering and len(answering.greedy) == side:
            with checking("Generation", evidence):
                answering.ask(contender)
        contender.unload()
    if scored and after.split:
        _add_ranking(evidence, after.split, scored[0].after, *logps)
    if retained and after.retained and len(retained_logps) == 2:
        evidence["retain"] = _retained(after.retained, retained.after, *retained_logps)
    if answering and len(answering.greedy) == 2:
        evidence["replies"] = answering.summary(after.tokenizer)
        if options.judge:
            with checking("The judge", evidence):
                evidence["judge"] = answering.judge(options, device)
        evidence["samples"] = answering.samples()
    return evidence


def _rows_to_score(
    before: Contender, after: Contender, options: Options, default_prompts: int | None, evidence: Evidence
) -> tuple[Shared, Shared] | None:
    """Return the rows to score, and all rows that were not trained on. Their counts go into `evidence`."""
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
    return unseen.take(slice(limit)), unseen


def _add_ranking(evidence: Evidence, split: HeldOut, rows: np.ndarray, before: LogpsBySide, after: LogpsBySide) -> None:
    if not all(np.isfinite(logp).all() for logp in before.values()):
        raise UserError("The model to compare against gives scores that are not finite. Check its weights and dtype.")
    texts = [split.example(i).completions for i in rows]
    rewarded = Rewarded(
        reward=np.concatenate([after[name].astype(np.float64) - before[name] for name in after]),
        length=np.array([split[i].side(name).scored.sum() for name in after for i in rows]),
        desirable=np.concatenate([split.desirable[rows] & (name == "reply") for name in after]),
        group=np.tile(split.group[rows], len(after)),
        paired="rejected" in after,
        characters=np.array([len(prompt_text(row[name == "rejected"])) for name in after for row in texts]),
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


@contextmanager
def checking(part: str, evidence: Evidence) -> Iterator[None]:
    """Leave the rest of the report standing if this check for harm fails. The verdict then cannot be `better`."""
    try:
        yield
    except Exception as error:
        evidence["problems"].append(f"{part} failed, and is left out: {describe(error)}")
        evidence["doubts"].append(f"{part} did not run, so harm cannot be ruled out.")


def describe(error: Exception) -> str:
    """Return an error as a part of a sentence."""
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
