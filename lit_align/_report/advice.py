"""The one next step after a verdict that is not `better`."""

from typing import Any

from lit_align._core.stats import MIN_PROMPTS, above
from lit_align._report.evidence import Evidence
from lit_align._report.verdict import Decision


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
