"""From the evidence to `better`, `worse` or `no evidence`."""

from collections.abc import Iterator
from typing import Any

from lit_align._report.stats import above, below, show

# A change this large is damage. Smaller ones come with most useful runs.
LIKELIHOOD_FALL = 1.0
END_FALL = 3.0
SHARE_CHANGE = 0.25
REPETITION_RISE = 0.15

RULE = {
    "worse": (
        "Any one of these: the reward ranks held-out labels below chance; the judge prefers the old replies; "
        f"held-out desirable replies lost over {LIKELIHOOD_FALL:g} nat of log-probability per token; "
        f"repetition rose by {REPETITION_RISE * 100:.0f} points or more; "
        f"the share of empty replies rose, or the share that stop fell, by {SHARE_CHANGE * 100:.0f} points or more "
        "(the last only if a typical desirable reply fits in the token limit); "
        f"no reply stops, and the end token lost over {END_FALL:g} nats where desirable replies end; "
        "the model's scores are not finite."
    ),
    "better": "None of those, and the reward ranks held-out labels above chance or the judge prefers the new replies.",
    "no evidence": "Anything else. A difference counts only if its 95% interval, resampled by prompt, excludes chance.",
}

MEANING = {
    "replies": "A judge preferred the new replies on held-out prompts. That is evidence about the replies themselves, "
    "as far as the judge can be trusted.",
    "ranking": "Shown: the model ranks held-out replies as their labels do. Not shown: that its own replies improved. "
    "Read the samples, or name a judge.",
    "harm": "The model was harmed in a way that can be measured, whatever its training curves say.",
    "nothing": "Neither a gain nor harm was shown. That does not prove that there is none.",
}


def decide(evidence: dict[str, Any]) -> dict[str, Any]:
    """The verdict, what it has `shown` (a key of MEANING), and the reasons, the deciding ones first."""
    ranking, judge = evidence["ranking"], evidence["judge"]
    reward = ranking["reward"] if ranking and ranking["changed"] else None
    wins = judge["win_rate"] if judge else None
    damage = list(_damage(evidence))
    if damage or below(reward, 0.5) or below(wins, 0.5):
        verdict, shown = "worse", "harm"
    elif above(wins, 0.5):
        verdict, shown = "better", "replies"
    elif above(reward, 0.5):
        verdict, shown = "better", "ranking"
    else:
        verdict, shown = "no evidence", "nothing"
    return {"verdict": verdict, "shown": shown, "reasons": [*damage, *_findings(evidence, damaged=bool(damage))]}


def stops_less(replies: dict[str, Any]) -> bool:
    change = replies["stopped"]["change"]
    return below(change, 0) and change["value"] <= -SHARE_CHANGE


def _damage(evidence: dict[str, Any]) -> Iterator[str]:
    ranking, replies = evidence["ranking"], evidence["replies"]
    if evidence["held_out"] and not evidence["held_out"]["finite"]:
        yield "The model gives scores that are not finite."
    if ranking and below(change := ranking["logp_per_token_change"]["desirable"], -LIKELIHOOD_FALL):
        yield f"Desirable replies became far less likely: {show(change, '+.2f')} nats per token."
    if not replies:
        return

    def moved(name: str) -> str:
        return f"{replies[name]['before']:.0%} before, {replies[name]['after']:.0%} after"

    def rose(name: str, by: float) -> bool:
        return above(replies[name]["change"], 0) and replies[name]["change"]["value"] >= by

    if rose("repetition", REPETITION_RISE):
        yield f"The model repeats itself. Repeated trigrams: {moved('repetition')}."
    if rose("empty", SHARE_CHANGE):
        yield f"The model gives empty replies: {moved('empty')}."
    if stops_less(replies) and replies["desirable_tokens"] <= replies["max_new_tokens"]:
        yield f"The model fails to stop. Replies that end: {moved('stopped')}."
    elif below(change := replies["end_logp_change"], -END_FALL):
        yield f"The model never stops. Its end token became far less likely: {show(change, '+.1f')} nats."


def _findings(evidence: dict[str, Any], damaged: bool) -> Iterator[str]:
    held_out, ranking, replies, judge = (evidence[key] for key in ("held_out", "ranking", "replies", "judge"))
    if not held_out:
        yield "There is no held-out data, so nothing was measured. Set data.val or data.val_fraction."
        return
    if judge:
        wins = judge["win_rate"]
        side = "the new replies" if above(wins, 0.5) else "the old replies" if below(wins, 0.5) else "neither side"
        yield f"The judge prefers {side}: win rate {show(wins)} on {replies['prompts']} prompts."
    if ranking:
        yield _ranking_finding(ranking, held_out)
    if not replies:
        yield "No replies were generated, so repetition and stopping were not checked."
    elif not damaged:
        stopped, repeated = replies["stopped"], replies["repetition"]
        yield (
            f"Of {replies['prompts']} generated replies, {stopped['after']:.0%} stop ({stopped['before']:.0%} before); "
            f"repetition is {repeated['after']:.0%} ({repeated['before']:.0%} before)."
        )


def _ranking_finding(ranking: dict[str, Any], held_out: dict[str, Any]) -> str:
    reward = ranking["reward"]
    if not ranking["changed"]:
        return "The model has not changed: it scores every held-out reply as it did before."
    if reward is None:
        return "The held-out rows all have one label, so there is nothing to rank."
    where = "above" if above(reward, 0.5) else "below" if below(reward, 0.5) else "within reach of"
    length = ranking["length"]["value"]
    return (
        f"Held-out {ranking['metric']} is {show(reward)} on {held_out['prompts']} prompts, {where} chance. "
        f"Picking the {'longer' if length >= 0.5 else 'shorter'} reply scores {max(length, 1 - length):.2f}."
    )
