"""What the evidence shows, in sentences."""

from collections.abc import Iterator

from lit_align._report.answers import Judged
from lit_align._report.evidence import Evidence
from lit_align._report.ranking import Ranking
from lit_align._report.stats import MIN_PROMPTS, Estimate, above, below, show


def differs(share: Estimate | None) -> bool:
    """Return whether a share is beyond chance, either way."""
    return above(share, 0.5) or below(share, 0.5)


def only_length(ranking: Ranking) -> bool:
    """Return whether the plain ranking differs from chance, and the one without length does not."""
    return differs(ranking["reward"]) and differs(ranking["length"]) and not differs(ranking["beyond_length"])


def of_all(evidence: Evidence, *, damaged: bool) -> Iterator[str]:
    """Yield the findings of a whole report."""
    held_out, replies, retain = evidence["held_out"], evidence["replies"], evidence["retain"]
    if not (held_out or replies):
        if evidence["problems"]:
            yield "The held-out data could not be scored, so nothing was measured."
        else:
            yield "There is no held-out data, so nothing was measured. Set data.val or data.val_fraction."
        return
    if evidence["judge"]:
        yield _of_judge(evidence["judge"])
        if unscored := evidence["judge"].get("unscored"):
            yield f"{unscored:,} more prompts are left out, because the judge gave a reply no score."
    elif not held_out:
        yield "The prompts have no labelled replies, and there is no judge, so no gain can be shown."
    if evidence["ranking"]:
        yield from of_ranking(evidence["ranking"], evidence["supervised"])
    if held_out and held_out["trained_on"]:
        total = held_out["trained_on"] + held_out["total_rows"]
        yield f"{held_out['trained_on']:,} of {total:,} held-out rows were trained on, and are left out."
    if retain and retain["logp_per_token_change"] and not damaged:
        yield f"The replies to retain moved by {show(retain['logp_per_token_change'], '+.2f')} nats per token."
    if not replies:
        yield "No replies were generated, so repetition and stopping were not checked."
    elif not damaged:
        stopped, repeated = replies["stopped"], replies["repetition"]
        yield (
            f"Of {replies['prompts']} {'sampled' if replies['sampled'] else 'generated'} replies, "
            f"{stopped['after']:.0%} stop ({stopped['before']:.0%} before); "
            f"repetition is {repeated['after']:.0%} ({repeated['before']:.0%} before)."
        )


def _of_judge(judge: Judged) -> str:
    wins, plain, prompts = judge["win_rate"], judge["plain_win_rate"], judge["prompts"]
    if plain["interval"] and plain["interval"][0] == plain["interval"][1] == 0.5:
        return f"The judge scores the old and the new reply alike, on all {prompts} prompts."
    if not wins["interval"]:
        return f"The judge read only {prompts} prompts, and a win rate needs {MIN_PROMPTS}."
    if differs(wins):
        side = "new" if above(wins, 0.5) else "old"
        return f"The judge prefers the {side} replies: win rate {show(wins)} on {prompts} prompts."
    if differs(plain):
        return f"Length explains the judge's win rate of {plain['value']:.2f}. Without it, it is {wins['value']:.2f}."
    return f"The judge's win rate, {show(wins)} on {prompts} prompts, is within reach of chance."


def of_ranking(ranking: Ranking, supervised: bool) -> Iterator[str]:
    """Yield the findings of some held-out labels."""
    if not ranking["changed"]:
        yield "The model has not changed: it scores every held-out reply as it did before."
    elif supervised:
        yield _of_likelihood(ranking)
    else:
        yield from _of_labels(ranking)


def _of_likelihood(ranking: Ranking) -> str:
    change = ranking["logp_per_token_change"]["desirable"]
    if change is None:
        return "No held-out reply is desirable, so there is no likelihood to measure."
    how = "no more likely, beyond chance"
    if above(change, 0) or below(change, 0):
        how = "more likely" if above(change, 0) else "less likely"
    prompts = ranking["prompts"]["desirable"]
    return f"Held-out replies became {how}: {show(change, '+.2f')} nats per token on {prompts} prompts."


def _of_labels(ranking: Ranking) -> Iterator[str]:
    prompts = ranking["total_prompts"]
    figure, reward, length = ranking["beyond_length"], ranking["reward"], ranking["length"]
    rarer, count = min(ranking["prompts"].items(), key=lambda item: item[1])
    if not count:
        yield "The held-out rows all have one label, so there is nothing to rank."
        return
    if not (reward and length):
        yield "No set or slice has rows of both labels, so there is nothing to rank."
        return
    if prompts < MIN_PROMPTS:
        yield f"There are too few prompts to rank: {prompts} held out, and {MIN_PROMPTS} are needed."
    elif count < MIN_PROMPTS:
        yield (
            f"Too few held-out replies are {rarer}: only {count} of the {prompts} prompts "
            f"{'has' if count == 1 else 'have'} one, and a ranking needs {MIN_PROMPTS}."
        )
    elif not (figure and figure["interval"]):
        yield "Too few replies of like length have different labels, so a preference cannot be told from length."
    else:
        where = "within reach of"
        if differs(figure):
            where = "above" if above(figure, 0.5) else "below"
        yield f"With length taken out, held-out AUROC is {show(figure)} on {prompts} prompts, {where} chance."
    favoured = "longer" if length["value"] >= 0.5 else "shorter"
    sentence = (
        f"With length left in, {ranking['metric']} is {reward['value']:.2f}, and picking the {favoured} reply scores "
        f"{max(length['value'], 1 - length['value']):.2f}."
    )
    yield f"{sentence} Length alone can explain that ranking." if only_length(ranking) else sentence
