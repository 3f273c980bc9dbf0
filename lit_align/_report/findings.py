"""What the evidence shows, in sentences."""

from collections.abc import Iterator

from lit_align._core.stats import MIN_PROMPTS, Estimate, above, below, show
from lit_align._rater.rater import FEWEST_PROMPTS
from lit_align._report.answers import Forecast
from lit_align._report.evidence import Evidence
from lit_align._report.ranking import Ranking
from lit_align._report.win_rate import Judged


def expectation(change: Estimate) -> str:
    """Return a forecast as a sentence without its full stop."""
    sign = -1 if round(100 * change["value"]) < 0 else 1
    count, ends = (
        round(sign * 100 * change["value"]),
        sorted(round(sign * 100 * end) for end in change["interval"] or ()),
    )
    replies = f"{count} {'more' if sign > 0 else 'fewer'} {'reply' if count == 1 else 'replies'}"
    spread = f"{ends[0]} to {ends[1]}" if ends else "too few prompts for an interval"
    return f"On new prompts, we expect {replies} in 100 to be liked ({spread})"


def of_gain(kind: str, evidence: Evidence) -> str:
    """Return the sentence that sums up a `better`."""
    judge, forecast = evidence["judge"], evidence["forecast"]
    if kind == "replies" and judge:
        gain = f"On new prompts, the judge prefers the new reply in {show(judge['win_rate'], '.0%')} of cases"
    elif kind == "forecast" and forecast and forecast["change"]:
        gain = expectation(forecast["change"])
    else:
        gain = "The model finds replies that it never trained on more likely than before"
    return f"{gain}, and nothing broke."


def of_no_evidence(evidence: Evidence, has_doubts: bool) -> str:
    """Return the sentence that sums up a `no evidence`."""
    if not evidence["replies"]:
        return "No replies were looked at, so we cannot tell whether users will like them more."
    if has_doubts:
        return "We cannot tell whether this model is safe to ship."
    return "Nothing broke, but we cannot tell whether users will like the new replies more."


def of_all(evidence: Evidence) -> Iterator[str]:
    """Yield the findings of a whole report, the weightiest first."""
    held_out, replies, retain = evidence["held_out"], evidence["replies"], evidence["retain"]
    if evidence["judge"]:
        yield _of_judge(evidence["judge"])
        if unscored := evidence["judge"]["unscored"]:
            yield f"{unscored:,} pairs of replies are left out, because the judge gave one of them no score."
    if evidence["forecast"]:
        yield from _of_forecast(evidence["forecast"])
    elif replies and not (evidence["judge"] or evidence["supervised"]):
        yield "The prompts have no labelled replies, and no judge read the replies, so no gain can be shown."
    if evidence["ranking"]:
        yield of_ranking(evidence["ranking"], evidence["supervised"])
    if held_out and held_out["trained_on"]:
        total = held_out["trained_on"] + held_out["total_rows"]
        yield f"{held_out['trained_on']:,} of {total:,} held-out rows were trained on, and are left out."
    if retain and retain["logp_per_token_change"]:
        yield f"The replies to retain moved by {show(retain['logp_per_token_change'], '+.2f')} nats per token."
    if replies:
        yield f"Each model wrote {replies['count']:,} replies, to {replies['prompts']:,} prompts."
    else:
        yield "No replies were generated, so the verdict rests on scores alone, and cannot be `better`."


def _of_forecast(forecast: Forecast) -> Iterator[str]:
    skill, thumbs = forecast["skill"], f"{forecast['thumbs']:,} labelled replies"
    if skill is None:
        yield f"There is no forecast: {thumbs} are too few. It takes {FEWEST_PROMPTS} prompts with each label."
    elif forecast["change"] is None:
        yield f"There is no forecast: beyond its prompt, nothing in a reply predicts its thumb, among {thumbs}."
    else:
        yield f"{expectation(forecast['change'])}."
        yield f"The forecast rests on {thumbs}. Its rater's correlation with unseen thumbs is {show(skill)}."


def _of_judge(judge: Judged) -> str:
    wins, plain, prompts = judge["win_rate"], judge["plain_win_rate"], judge["prompts"]
    if not plain["interval"]:
        return f"The judge read only {prompts} prompts, and a win rate needs {MIN_PROMPTS}."
    if plain["interval"][0] == plain["interval"][1] == 0.5:
        return f"The judge scores the old and the new reply alike, on all {prompts} prompts."
    if above(plain, 0.5) and not above(wins, 0.5):
        return f"Length explains the judge's win rate of {plain['value']:.2f}. Without it, it is {wins['value']:.2f}."
    return f"On {prompts} prompts, the new replies' win rate with the judge is {show(plain)}. A draw is 0.5."


def of_ranking(ranking: Ranking, supervised: bool) -> str:
    """Return what the scores of some held-out rows show."""
    figure, change = ranking["beyond_length"], ranking["logp_per_token_change"]["desirable"]
    prompts, (rarer, count) = ranking["total_prompts"], min(ranking["prompts"].items(), key=lambda item: item[1])
    if not ranking["changed"]:
        return "The model has not changed: it scores every held-out reply as it did before."
    if supervised and change:
        how = _side(change, 0, "more likely", "less likely", "no more likely, beyond chance")
        return f"Held-out replies became {how}: {show(change, '+.2f')} nats per token on {prompts} prompts."
    if count < MIN_PROMPTS:
        return f"There are too few {rarer} replies to rank: {count} held out, and {MIN_PROMPTS} are needed."
    if not (figure and figure["interval"]):
        return "Too few held-out replies of like length have different labels, so they cannot be ranked."
    how = _side(figure, 0.5, "favours the liked replies", "favours the disliked replies", "favours neither label")
    return f"On {prompts} held-out prompts, the model now {how}: AUROC {show(figure)}, with length taken out."


def _side(figure: Estimate, chance: float, higher: str, lower: str, neither: str) -> str:
    if above(figure, chance):
        return higher
    return lower if below(figure, chance) else neither
