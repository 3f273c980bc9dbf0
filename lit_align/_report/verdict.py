"""From the evidence to `better`, `worse` or `no evidence`, and to the one next step after the last two."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

from lit_align._core.stats import MIN_PROMPTS, Estimate, above, among, below, show
from lit_align._report import findings
from lit_align._report.evidence import Evidence
from lit_align._report.ranking import Ranking
from lit_align._report.replies import FAULTS, Measure, Sums, added_to, with_interval

# Smaller changes than these two may be certain, and still matter to nobody.
LEAST_CHANGE = 0.02  # in the share of liked replies
LEAST_MARGIN = 0.1  # nats
# A fall this large is damage, in nats for each token. Smaller ones come with most useful runs.
LIKELIHOOD_FALL = 1.0
RETAINED_FALL = 0.1
END_FALL = 3.0

RULE = {
    "better": "The model's own replies show a gain: a judge prefers them, or where there is no judge, the forecast of "
    "users' thumbs rises. After SFT, held-out replies that became more likely count too. Every check for harm ran, and "
    "found none.",
    "worse": "The forecast falls, the judge prefers the old replies, or a check finds harm: strange, repeated, empty, "
    "endless or uniform replies, lost tool calls, labels ranked the wrong way, or good replies made far less likely.",
    "no evidence": "Anything else. A difference counts only if its 95% interval, resampled by prompt, excludes chance.",
}


class Figure(NamedTuple):
    """A kind of figure that runs can be compared by. Higher is better."""

    title: str
    chance: float


FIGURES = {
    "replies": Figure("the judge's win rate", 0.5),
    "forecast": Figure("the forecast change in liked replies", 0.0),
    "likelihood": Figure("the gain in nats per token", 0.0),
    "ranking": Figure("AUROC without length", 0.5),  # it never shows a gain
}


class Decision(TypedDict):
    """A verdict, with what stands behind it."""

    verdict: str
    summary: str  # one plain sentence
    shown: str  # the kind of figure that shows the gain, or "harm" or "nothing"
    reasons: list[str]
    harms: list[str]  # the kind of each harm that was found
    figure: dict[str, Any] | None  # the estimate that runs are compared by, with its `kind`
    slices: dict[str, dict[str, Any]]  # each one's `verdict`, `reasons` and figures
    weeks: Sums  # with this run in them


def decide(evidence: Evidence, earlier: Sums) -> Decision:
    """Return the verdict on the evidence. `earlier` holds what the runs that led to the model before have changed."""
    sums = added_to(earlier, evidence["replies"])
    slices = _decide_slices(evidence)
    harms = dict([*_harm_to_replies(evidence, sums), *_harm_to_scores(evidence)])
    if harmed := [name for name, part in slices.items() if part["verdict"] == "worse"]:
        harms["slice"] = " ".join(f"The slice {name!r} got worse. {slices[name]['reasons'][0]}" for name in harmed)
    doubts = [*evidence["doubts"], *_possible_harm(evidence)]
    gain = _gain(evidence)
    if harms:
        verdict, shown, summary = "worse", "harm", next(iter(harms.values()))
    elif gain and not doubts:
        verdict, shown, summary = "better", gain, findings.of_gain(gain, evidence)
    else:
        verdict, shown, summary = "no evidence", "nothing", findings.of_no_evidence(evidence, bool(doubts))
    return Decision(
        verdict=verdict,
        summary=summary,
        shown=shown,
        reasons=list(dict.fromkeys([*harms.values(), *doubts, *findings.of_all(evidence)])),
        harms=list(harms),
        figure=_figure(evidence),
        slices=slices,
        weeks=sums,
    )


def _gain(evidence: Evidence) -> str | None:
    """Return the kind of figure that shows a gain, if one does."""
    judge, forecast, ranking = evidence["judge"], evidence["forecast"], evidence["ranking"]
    if not evidence["replies"]:
        return None
    if judge and above(judge["win_rate"], 0.5) and above(judge["plain_win_rate"], 0.5):
        return "replies"
    if forecast and not judge and _forecast_direction(forecast["change"]) > 0:
        return "forecast"
    if ranking and evidence["supervised"] and _score_direction(ranking, supervised=True) > 0:
        return "likelihood"
    return None


def _figure(evidence: Evidence) -> dict[str, Any] | None:
    judge, forecast, ranking = evidence["judge"], evidence["forecast"], evidence["ranking"]
    figures = {"replies": judge["win_rate"] if judge else None, "forecast": forecast["change"] if forecast else None}
    if ranking and ranking["changed"] and (evidence["supervised"] or not evidence["replies"]):
        kind, figure, _ = _score_figure(ranking, evidence["supervised"])
        figures[kind] = figure
    return next(({"kind": kind, **figure} for kind, figure in figures.items() if figure), None)


def _forecast_direction(change: Estimate | None) -> int:
    return _direction(change, 0) if change and abs(change["value"]) >= LEAST_CHANGE else 0


def _score_figure(ranking: Ranking, supervised: bool) -> tuple[str, Estimate | None, float]:
    """Return the kind of figure that the held-out scores give, the figure, and the size of the change in nats."""
    if supervised:
        return "likelihood", ranking["logp_per_token_change"]["desirable"], ranking["gain"] or 0.0
    return "ranking", ranking["beyond_length"], ranking["margin"] or 0.0


def _score_direction(ranking: Ranking, *, supervised: bool, slices: int | None = None) -> int:
    kind, figure, size = _score_figure(ranking, supervised)
    direction = _direction(among(figure, slices) if slices else figure, FIGURES[kind].chance)
    return direction if direction * size >= LEAST_MARGIN else 0


def _direction(figure: Estimate | None, chance: float) -> int:
    """Return 1 for a gain, -1 for a loss, and 0 for a change that is within chance."""
    return above(figure, chance) - below(figure, chance)


def _harm_to_replies(evidence: Evidence, sums: Sums) -> Iterator[tuple[str, str]]:
    """Yield the kind and the description of each harm that the models' own replies show."""
    replies, forecast, judge = evidence["replies"], evidence["forecast"], evidence["judge"]
    if not replies:
        return
    for name, fault in FAULTS.items():
        if not (measure := replies[name]):
            continue
        change, total = measure["change"], sums.get(name)
        adds_to_it = total and total["runs"] > 1 and fault.sign * change["value"] > 0
        if fault.is_harm(measure, change):
            yield fault.harm, f"{fault.finding}: {_moved(measure)}."
        elif total and adds_to_it and fault.is_harm(measure, with_interval(total)):
            yield "weeks", f"{fault.finding}: {total['change'] * 100:+.0f} points over {total['runs']} runs in a row."
    # Where no reply stops within the limit, this tells a model that takes longer from one that has forgotten how.
    if not replies["stopped"]["after"] and below(end := replies["end_logp_change"], -END_FALL):
        yield "stopping", f"The model never stops: its end token became far less likely, by {show(end, '+.1f')} nats."
    if forecast and forecast["change"] and _forecast_direction(forecast["change"]) < 0:
        yield "forecast", f"{findings.expectation(forecast['change'])}."
    if judge and below(judge["plain_win_rate"], 0.5):
        yield (
            "replies",
            f"The judge prefers the old replies: the win rate is {show(judge['plain_win_rate'])}.",
        )


def _possible_harm(evidence: Evidence) -> Iterator[str]:
    """Yield a sentence for each fault that seems large, on too few replies to be sure."""
    for name, fault in FAULTS.items():
        measure = evidence["replies"][name] if evidence["replies"] else None
        if measure and fault.is_large(measure, measure["change"]) and not fault.is_harm(measure, measure["change"]):
            yield f"{fault.title}: {_moved(measure)}. That may be harm, or chance."


def _moved(measure: Measure) -> str:
    return f"{measure['before']:.0%} before, {measure['after']:.0%} after"


def _harm_to_scores(evidence: Evidence) -> Iterator[tuple[str, str]]:
    """Yield the kind and the description of each harm that the scores of logged replies show."""
    held_out, ranking, retain = evidence["held_out"], evidence["ranking"], evidence["retain"]
    if (held_out and not held_out["finite"]) or (retain and not retain["logp_per_token_change"]):
        yield "broken", "The model gives scores that are not finite."
    if ranking:
        yield from _harm_to_ranking(ranking, evidence["supervised"])
    if retain and (change := retain["logp_per_token_change"]) and below(change, -RETAINED_FALL):
        yield "forgetting", f"The model forgets: the replies to retain moved by {show(change, '+.2f')} nats per token."


def _harm_to_ranking(ranking: Ranking, supervised: bool, slices: int | None = None) -> Iterator[tuple[str, str]]:
    """Yield the harms to some held-out rows. Any of several `slices` can fail a run, so each needs a wider interval."""
    change = ranking["logp_per_token_change"]["desirable"]
    if change and below(among(change, slices) if slices else change, -LIKELIHOOD_FALL):
        yield "drift", f"Desirable replies became far less likely: {show(change, '+.2f')} nats per token."
    if _score_direction(ranking, supervised=supervised, slices=slices) < 0:
        yield _score_figure(ranking, supervised)[0], findings.of_ranking(ranking, supervised)


def _decide_slices(evidence: Evidence) -> dict[str, dict[str, Any]]:
    """Return each slice's own verdict, from its part of the replies and of the held-out rows."""
    supervised = evidence["supervised"]
    changes, win_rates = (part["slices"] if part else {} for part in (evidence["forecast"], evidence["judge"]))
    names = dict.fromkeys([*evidence["slices"], *changes, *win_rates])
    slices: dict[str, dict[str, Any]] = {}
    for name in names:
        ranking, change, wins = evidence["slices"].get(name), changes.get(name), win_rates.get(name)
        reasons, harms, gained = [], [], False
        if change:
            reasons.append(f"{findings.expectation(change)}.")
            harms += reasons[-1:] if _forecast_direction(among(change, len(names))) < 0 else []
            gained = _forecast_direction(change) > 0
        if wins:
            reasons.append(f"The new replies' win rate with the judge is {show(wins)}.")
            harms += reasons[-1:] if below(among(wins, len(names)), 0.5) else []
            gained = above(wins, 0.5)
        if ranking:
            reasons.append(findings.of_ranking(ranking, supervised))
            harms += [text for _, text in _harm_to_ranking(ranking, supervised, len(names))]
            gained |= supervised and bool(evidence["replies"]) and _score_direction(ranking, supervised=True) > 0
        verdict = "better" if gained else "no evidence"
        figures = {key: value for key, value in (ranking or {}).items() if key != "histogram"}
        slices[name] = {"verdict": "worse" if harms else verdict, "reasons": list(dict.fromkeys(harms + reasons))}
        slices[name] |= figures
    return slices


def advise(decision: Decision, evidence: Evidence, settings: dict[str, Any]) -> list[str]:
    """Return the likeliest cause with one next step, or nothing after a `better`."""
    if decision["verdict"] == "better":
        return []
    if decision["harms"]:
        return [_after_harm(decision["harms"], settings)]
    return [_for_want_of_data(evidence) or _after_no_gain(evidence, settings)]


def _rate(settings: dict[str, Any], factor: float) -> str:
    """Return the flag for a learning rate that is so many times the run's."""
    rate = settings.get("model", {}).get("learning_rate")
    return f"--model.learning_rate {rate * factor:.2g}" if rate else f"{factor:g} times the --model.learning_rate"


def _after_harm(harms: list[str], settings: dict[str, Any]) -> str:
    if "ranking" in harms:
        return (
            "The training labels most likely run the wrong way. See which replies `inspect` calls desirable, and "
            "correct --data.columns."
        )
    if harms[0] == "slice":
        return (
            "Training most likely holds too few rows of that slice, or rows that contradict it. Make it a named "
            "training set, and raise its share with --data.mix."
        )
    if harms[0] == "weeks":
        return "Small harms have added up. Train the first model on all the logs so far, in place of the last model."
    if harms[0] == "forgetting":
        return "Training most likely lacks what was lost. Add such rows with --data.mix."
    return f"The model most likely moved too far from where it started. Train again with {_rate(settings, 0.2)}."


def _for_want_of_data(evidence: Evidence) -> str | None:
    """Return the next step where the report had too little to go by."""
    forecast, replies = evidence["forecast"], evidence["replies"]
    if evidence["status"] != "whole":
        return "A check could not run. Mend its cause, and run the same command with `--ckpt_path last`, or `compare`."
    if not replies or replies["count"] < MIN_PROMPTS:
        return "Have the models answer more prompts: leave --report.prompts at its default."
    if not replies["unseen"]:
        return "Hold out more prompts: set --data.val_fraction 0.2, or give a --data.val that is not trained on."
    if evidence["judge"] or evidence["supervised"]:
        return None
    if not forecast:
        return "Name a judge with --report.judge, or give rows with labels."
    if not forecast["change"]:
        return "The labels are too few, or do not depend on the replies. Collect more, or name a --report.judge."
    return None


def _after_no_gain(evidence: Evidence, settings: dict[str, Any]) -> str:
    judge, ranking, forecast = evidence["judge"], evidence["ranking"], evidence["forecast"]
    if judge and above(judge["plain_win_rate"], 0.5) and not above(judge["win_rate"], 0.5):
        return "The judge most likely rewards length. If that is what you want, set --report.judge_length keep."
    if forecast and forecast["change"] and forecast["change"]["value"] < 0:
        return f"The model most likely moved too far from where it started. Train again with {_rate(settings, 0.2)}."
    if ranking and above(ranking["beyond_length"], 0.5) and (ranking["margin"] or 0) > 1:
        return "The model learned the logged replies, and its own did not follow. Train on its own replies: `rounds`."
    if ranking and abs(ranking["margin"] or ranking["gain"] or 0) < 1:
        return f"The model has hardly moved. Train for more steps, or with {_rate(settings, 3)}."
    return "A gain or a harm may be too small to see. Raise --report.prompts."
