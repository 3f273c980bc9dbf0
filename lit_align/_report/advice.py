"""What to do about patterns that a run is known to show."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lit_align._report.curves import Curves
from lit_align._report.evidence import Evidence
from lit_align._report.findings import differs, only_length
from lit_align._report.ranking import Ranking
from lit_align._report.stats import above, below
from lit_align._report.verdict import SHARE_CHANGE, Decision, fell, is_too_small

FEW_PROMPTS = 30
MIN_POINTS = 4  # of a curve, before its shape means anything
SATURATED = 0.1  # of the loss at the start
PAST_PEAK = 0.1  # of the lowest validation loss
LENGTH_SHARE = 0.75  # of the reward's lead over chance


def advise(decision: Decision, evidence: Evidence, curves: Curves, settings: dict[str, Any]) -> list[str]:
    """Return the advice. For any verdict but `better`, its first line names the likeliest cause and one next step."""
    lines = []
    if decision["verdict"] != "better":
        lines.append(_after_harm(decision, settings) if decision["harms"] else _after_no_evidence(evidence, settings))
    replies = evidence["replies"]
    if replies and fell(replies["stopped"], SHARE_CHANGE) and replies["desirable_tokens"] > replies["max_new_tokens"]:
        lines.append(
            f"Fewer replies end within {replies['max_new_tokens']} tokens, but desirable replies are longer than that "
            "too. Raise report.max_new_tokens to tell a longer reply from one that never ends."
        )
    if evidence["ranking"] and evidence["ranking"]["changed"] and not evidence["supervised"]:
        lines += _from_ranking(evidence["ranking"])
    return [*lines, *_from_curves(curves)]


def _rate(settings: dict[str, Any], factor: float) -> str:
    """Return the flag for a learning rate that is so many times the run's."""
    rate = settings.get("model", {}).get("learning_rate")
    return f"--model.learning_rate {rate * factor:.2g}" if rate else f"{factor:g} times the --model.learning_rate"


def _after_harm(decision: Decision, settings: dict[str, Any]) -> str:
    harm = decision["harms"][0]
    if harm == "ranking" or (harm == "slice" and "ranking" in decision["harms"]):
        return (
            "The training labels most likely run the wrong way. See which replies `inspect` calls desirable, and "
            "correct --data.columns."
        )
    if harm == "slice":
        return (
            "Training most likely holds too few rows of that slice, or rows that contradict it. Make it a named "
            "training set, and raise its share with --data.mix."
        )
    if harm == "replies":
        return f"The labels and the judge most likely disagree. Read the samples, then try {_rate(settings, 0.2)}."
    if harm in ("forgetting", "tools"):
        return (
            f"Training most likely lacks what was lost. Add such rows with --data.mix, or try {_rate(settings, 0.2)}."
        )
    return f"The model most likely moved too far from where it started. Train again with {_rate(settings, 0.2)}."


def _after_no_evidence(evidence: Evidence, settings: dict[str, Any]) -> str:
    held_out, ranking, judge = evidence["held_out"], evidence["ranking"], evidence["judge"]
    if evidence["problems"] and evidence["doubts"]:
        return "A check could not run. Mend its cause, then judge the model with `compare --model.policy FOLDER`."
    if judge and differs(judge["plain_win_rate"]) and not differs(judge["win_rate"]):
        return "The judge most likely rewards length. If that is what you want, set --report.judge_length keep."
    if not held_out and evidence["replies"]:
        return "Too few prompts were judged. Raise --report.prompts." if judge else "Name a judge: --report.judge NAME."
    if not held_out:
        return "Nothing was held out. Set --data.val_fraction 0.2, or give --data.val."
    if not ranking:
        return "Every held-out row was trained on. Leave --data.val out, so that rows are held out by prompt."
    if not ranking["changed"] or is_too_small(ranking, evidence["supervised"]):
        return f"The model has hardly moved. Train for more steps, or with {_rate(settings, 5)}."
    if evidence["doubts"]:
        return f"Training most likely did more harm than good from its first steps. Try {_rate(settings, 0.2)}."
    if held_out["rows"] < held_out["total_rows"]:
        return f"Only {held_out['rows']} held-out rows were scored. Set --report.max_rows {held_out['total_rows']}."
    if only_length(ranking) and not evidence["supervised"]:
        return "The model most likely learned only length. Train on replies of like length, or try --model.loss SimPO."
    if held_out["prompts"] < FEW_PROMPTS:
        return "Few prompts are held out. Train longer, or hold out more, as with --data.val_fraction 0.4."
    return "The model most likely learned too little. Train longer, or hold out more: raise --trainer.max_epochs."


def _from_ranking(ranking: Ranking) -> Iterator[str]:
    if all(below(change, 0) for change in ranking["logp_per_token_change"].values()):
        yield (
            "Desirable and undesirable replies both became less likely, so probability went to text that is in "
            "neither. A little of this is usual. If the samples suffer, lower the learning rate, raise beta, or "
            "fine-tune on the desirable replies first."
        )
    reward, length = ranking["reward"], ranking["length"]
    if (
        reward
        and length
        and above(reward, 0.5)
        and differs(length)
        and abs(length["value"] - 0.5) >= LENGTH_SHARE * (reward["value"] - 0.5)
    ):
        yield (
            f"The preference may be mostly length: picking the {'longer' if above(length, 0.5) else 'shorter'} reply "
            "does about as well as the model, or better. If that is not what you want taught, train on replies of "
            "like length."
        )


def _from_curves(curves: Curves) -> Iterator[str]:
    kl, loss = (curves[name][:, 1] if name in curves else np.empty(0) for name in ("train/kl", "train/loss"))
    if len(kl) >= MIN_POINTS and not kl[len(kl) // 2 :].any():
        yield (
            "KL stayed at 0 through the second half. Its estimate was negative (see train/kl_raw) and is clamped: the "
            "model makes other prompts' replies less likely. That is common, and does not mean that the model is "
            "unchanged. Judge drift by the samples."
        )
    validated = curves["val/loss"][:, 1] if "val/loss" in curves else np.empty(0)
    if len(validated) > 1 and validated[-1] - validated.min() > PAST_PEAK * abs(validated.min()):
        yield (
            f"The validation loss was lowest earlier: {validated.min():.3g}, against {validated[-1]:.3g} at the end. "
            "Train for fewer steps, or with --keep_best val/loss."
        )
    if len(loss) >= MIN_POINTS and 0 <= loss[-(len(loss) // 4) :].mean() < SATURATED * loss[0]:
        yield (
            "The loss is saturated: it is near 0 through the last quarter, where most examples give almost no "
            "gradient. Fewer steps or a lower learning rate would likely do as well, with less drift."
        )
