"""From the evidence to `better`, `worse` or `no evidence`."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

from lit_align._report import findings
from lit_align._report.evidence import Evidence
from lit_align._report.ranking import Ranking
from lit_align._report.replies import Measure, Replies
from lit_align._report.stats import Estimate, above, among, below, show

LEAST_MARGIN = 0.1  # nats. A smaller change may rank every row right, and alter no reply
# A change this large is damage. Smaller ones come with most useful runs.
LIKELIHOOD_FALL = 1.0
RETAINED_FALL = 0.1
END_FALL = 3.0
SHARE_CHANGE = 0.25
REPETITION_RISE = 0.15
VARIED = 0.5  # the data's replies vary if no more than this share of them are its commonest one
SAMENESS = 0.35  # by which the model's share of its commonest reply may exceed the data's
# Greedy decoding repeats itself more than the model does. So nearly all replies must be one text, or it must be likely.
NEARLY_ALL = 0.85
LIKELY = 0.005

RULE = {
    "worse": (
        "Any one of these: with length taken out, the reward ranks held-out labels below chance, in all or in one "
        "slice (after SFT: held-out replies became less likely); the judge prefers the old replies; "
        f"held-out desirable replies lost over {LIKELIHOOD_FALL:g} nat of log-probability per token, or those to "
        f"retain over {RETAINED_FALL:g}; repetition rose by {REPETITION_RISE * 100:.0f} points or more; "
        f"the share of empty replies rose, or the share that stop or call their tool fell, by {SHARE_CHANGE * 100:.0f} "
        "points or more; far more replies became the same text than are in the data; "
        f"no reply stops, and the end token lost over {END_FALL:g} nats; the model's scores are not finite."
    ),
    "better": (
        "None of those, every check for harm ran, and either the judge prefers the new replies, or, with length taken "
        f"out, the reward ranks held-out labels above chance by a margin of at least {LEAST_MARGIN:g} nats (after "
        "SFT: held-out replies became that much more likely)."
    ),
    "no evidence": "Anything else. A difference counts only if its 95% interval, resampled by prompt, excludes chance.",
}

MEANING = {
    "replies": "A judge preferred the new replies on held-out prompts. That is evidence about the replies themselves, "
    "as far as the judge can be trusted.",
    "ranking": "Shown: the model ranks held-out replies as their labels do, and length does not explain it. Not "
    "shown: that its own replies improved. Read the samples, or name a judge.",
    "likelihood": "Shown: the model finds held-out desirable replies more likely. Not shown: that its own replies "
    "improved. Read the samples, or name a judge.",
    "harm": "The model was harmed in a way that can be measured, whatever its training curves say.",
    "nothing": "Neither a gain nor harm was shown. That does not prove that there is none.",
}


class Figure(NamedTuple):
    """A kind of figure that can show a gain. Higher is better."""

    title: str
    chance: float


FIGURES = {
    "replies": Figure("the judge's win rate", 0.5),
    "ranking": Figure("AUROC without length", 0.5),
    "likelihood": Figure("the gain in nats per token", 0.0),
}


class Decision(TypedDict):
    """A verdict, with what stands behind it."""

    verdict: str
    shown: str  # a key of MEANING
    reasons: list[str]
    harms: list[str]  # the kind of each harm that was found
    figure: dict[str, Any] | None  # the estimate that runs are compared by, with its `kind`
    slices: dict[str, dict[str, Any]]  # each one's `verdict`, `reasons` and figures


def decide(evidence: Evidence) -> Decision:
    """Return the verdict on the evidence."""
    supervised, ranking, judge = evidence["supervised"], evidence["ranking"], evidence["judge"]
    slices = {
        name: _decide_slice(part, len(evidence["slices"]), supervised) for name, part in evidence["slices"].items()
    }
    damage = dict(_damage(evidence))
    if harmed := [name for name, part in slices.items() if part["verdict"] == "worse"]:
        damage["slice"] = " ".join(f"The slice {name!r} got worse. {slices[name]['reasons'][0]}" for name in harmed)
    figures: dict[str, Estimate] = {"replies": judge["win_rate"]} if judge else {}
    directions = {"replies": _direction(figures["replies"], 0.5)} if judge else {}
    if ranking and ranking["changed"]:
        kind, figure, size = _main_figure(ranking, supervised)
        if figure:
            figures[kind] = figure
            directions[kind] = _direction(figure, FIGURES[kind].chance, size)
    harms = [*damage, *(kind for kind, direction in directions.items() if direction < 0)]
    gains = [kind for kind, direction in directions.items() if direction > 0]
    if harms:
        verdict, shown = "worse", "harm"
    elif gains and not evidence["doubts"]:
        verdict, shown = "better", gains[0]
    else:
        verdict, shown = "no evidence", "nothing"
    too_small = [_too_small(ranking, supervised)] if ranking and not harms and not gains else []
    reasons = [*damage.values(), *evidence["doubts"], *too_small, *findings.of_all(evidence, damaged=bool(damage))]
    return Decision(
        verdict=verdict,
        shown=shown,
        reasons=[reason for reason in reasons if reason],
        harms=harms,
        figure=next(({"kind": kind, **figure} for kind, figure in figures.items()), None),
        slices=slices,
    )


def is_too_small(ranking: Ranking, supervised: bool) -> bool:
    """Return whether the model moved the right way beyond chance, but by less than matters."""
    kind, figure, size = _main_figure(ranking, supervised)
    return ranking["changed"] and above(figure, FIGURES[kind].chance) and size < LEAST_MARGIN


def _too_small(ranking: Ranking, supervised: bool) -> str | None:
    if not is_too_small(ranking, supervised):
        return None
    size = _main_figure(ranking, supervised)[2]
    return f"The change has the right direction, but is too small: {size:.2g} nats, and {LEAST_MARGIN:g} are needed."


def _main_figure(ranking: Ranking, supervised: bool) -> tuple[str, Estimate | None, float]:
    """Return the kind of figure that decides, the figure, and the size of the change in nats."""
    if supervised:
        return "likelihood", ranking["logp_per_token_change"]["desirable"], ranking["gain"] or 0.0
    return "ranking", ranking["beyond_length"], ranking["margin"] or 0.0


def _direction(figure: Estimate | None, chance: float, size: float | None = None) -> int:
    """Return 1 for a gain, -1 for a loss, and 0 for a change that is within chance or too small to matter."""
    if above(figure, chance) and (size is None or size >= LEAST_MARGIN):
        return 1
    if below(figure, chance) and (size is None or size <= -LEAST_MARGIN):
        return -1
    return 0


def _decide_slice(ranking: Ranking, count: int, supervised: bool) -> dict[str, Any]:
    """Return a slice's own verdict. Any of `count` slices can fail the run, so harm needs a wider interval."""
    kind, figure, size = _main_figure(ranking, supervised)
    reasons = [_too_small(ranking, supervised), *findings.of_ranking(ranking, supervised)]
    likelihood = ranking["logp_per_token_change"]["desirable"]
    verdict = "no evidence"
    if likelihood and below(among(likelihood, count), -LIKELIHOOD_FALL):
        verdict = "worse"
        reasons.insert(0, _far_less_likely(likelihood))
    elif _direction(among(figure, count), FIGURES[kind].chance, size) < 0:
        verdict = "worse"
    elif _direction(figure, FIGURES[kind].chance, size) > 0:
        verdict = "better"
    elif _direction(figure, FIGURES[kind].chance, size) < 0:
        reasons.append(f"Among {count} slices, one this low can be chance.")
    figures = {name: value for name, value in ranking.items() if name != "histogram"}
    deciding = figure and {"kind": kind, **figure}
    return {"verdict": verdict, "reasons": [reason for reason in reasons if reason], "figure": deciding, **figures}


def _far_less_likely(change: Estimate) -> str:
    return f"Desirable replies became far less likely: {show(change, '+.2f')} nats per token."


def _damage(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Yield the kind and the description of each harm that ranking cannot see."""
    held_out, ranking, retain = evidence["held_out"], evidence["ranking"], evidence["retain"]
    if (held_out and not held_out["finite"]) or (retain and not retain["logp_per_token_change"]):
        yield "broken", "The model gives scores that are not finite."
    if ranking and (change := ranking["logp_per_token_change"]["desirable"]) and below(change, -LIKELIHOOD_FALL):
        yield "drift", _far_less_likely(change)
    if retain and (change := retain["logp_per_token_change"]) and below(change, -RETAINED_FALL):
        yield "forgetting", f"The model forgets: the replies to retain moved by {show(change, '+.2f')} nats per token."
    if evidence["replies"]:
        yield from _damage_to_replies(evidence["replies"])


def _damage_to_replies(replies: Replies) -> Iterator[tuple[str, str]]:
    same, calls, end_change = replies["same"], replies["tool_calls"], replies["end_logp_change"]
    if _rose(replies["repetition"], REPETITION_RISE):
        yield "repetition", f"The model repeats itself. Repeated trigrams: {_moved(replies['repetition'])}."
    if _rose(replies["empty"], SHARE_CHANGE):
        yield "empty", f"The model gives empty replies: {_moved(replies['empty'])}."
    elif _collapsed(replies):
        yield "collapse", f"The model gives the same reply to different prompts: {_moved(same)}."
    if calls and fell(calls, SHARE_CHANGE):
        yield "tools", f"The model no longer calls its tools, or its calls do not parse. Whole calls: {_moved(calls)}."
    if fell(replies["stopped"], SHARE_CHANGE) and replies["desirable_tokens"] <= replies["max_new_tokens"]:
        yield "stopping", f"The model fails to stop. Replies that end: {_moved(replies['stopped'])}."
    elif end_change and below(end_change, -END_FALL):
        yield (
            "stopping",
            f"The model never stops. Its end token became far less likely: {show(end_change, '+.1f')} nats.",
        )


def _collapsed(replies: Replies) -> bool:
    same = replies["same"]
    beyond_data = replies["desirable_same"] <= min(VARIED, same["after"] - SAMENESS)
    is_firm = same["after"] >= NEARLY_ALL or replies["same_chance"] >= LIKELY
    return _rose(same, SHARE_CHANGE) and beyond_data and is_firm


def _rose(measure: Measure, by: float) -> bool:
    return above(measure["change"], 0) and measure["change"]["value"] >= by


def fell(measure: Measure, by: float) -> bool:
    """Return whether a measure fell beyond chance, and by at least so much."""
    return below(measure["change"], 0) and measure["change"]["value"] <= -by


def _moved(measure: Measure) -> str:
    return f"{measure['before']:.0%} before, {measure['after']:.0%} after"
