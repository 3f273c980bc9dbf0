"""Rank the runs of a sweep by their reports, and say how sure the lead is."""

from collections.abc import Iterator
from typing import Any

from lit_align._core import stats
from lit_align._report.verdict import FIGURES

FAILED, NOT_RUN = "failed", "not run"
_ORDER = ("better", "no evidence", "worse", FAILED, NOT_RUN)

Run = dict[str, Any]  # an entry of sweep.json


def outcome(report: dict[str, Any]) -> Run:
    """What a sweep keeps of a run's report."""
    if report.get("status") == "no replies" and report["verdict"] != "worse":
        return without_report(FAILED, " ".join(report["problems"]))
    likelihood = report["ranking"] and report["ranking"]["logp_per_token_change"]["desirable"]
    kept = {name: report[name] for name in ("verdict", "reasons", "figure")}
    return kept | {"likelihood": likelihood, "held_out": report["held_out"]}


def without_report(verdict: str, reason: str) -> Run:
    return {"verdict": verdict, "reasons": [reason], "figure": None, "likelihood": None, "held_out": None}


def rank(runs: list[Run]) -> dict[str, Any]:
    """`runs`, best first; the folder of the `best`, if one can win; the names of those `tied` with it."""
    runs = sorted(runs, key=_place)
    able = [run for run in runs if _can_win(run)]
    tied = [run["name"] for run in able[1:] if not _leads(able[0], run)]
    return {"runs": runs, "best": able[0]["folder"] if able else None, "tied": tied}


def _place(run: Run) -> tuple[float, ...]:
    """By verdict, then by figure. Of runs that rank equally well, the one that keeps desirable replies likelier."""
    figure, likelihood = run["figure"], run["likelihood"]
    kind, value = (list(FIGURES).index(figure["kind"]), figure["value"]) if figure else (len(FIGURES), 0)
    return _ORDER.index(run["verdict"]), kind, -round(value, 6), -likelihood["value"] if likelihood else 0


def _can_win(run: Run) -> bool:
    figure = run["figure"]
    above_chance = figure is not None and stats.above(figure, FIGURES[figure["kind"]].chance)
    return run["verdict"] == "better" or (run["verdict"] == "no evidence" and above_chance)


def _leads(first: Run, second: Run) -> bool:
    return first["figure"]["kind"] == second["figure"]["kind"] and stats.leads(first["figure"], second["figure"])


def offered_verdict(sweep: dict[str, Any]) -> str | None:
    """Return the verdict on the winner, from the test data if there is any. Without a winner, the first run's."""
    verdict = (sweep["test"] or sweep["runs"][0])["verdict"]
    return None if verdict in (FAILED, NOT_RUN) else verdict


def findings(sweep: dict[str, Any]) -> Iterator[str]:
    first, test = sweep["runs"][0], sweep["test"]
    if waiting := sum(run["verdict"] == NOT_RUN for run in sweep["runs"]):
        yield f"The sweep has not finished: {waiting} of {len(sweep['runs'])} runs are still to come."
    if sweep["best"] is None:
        yield "There is no winner: no run came out above chance and unharmed."
        return
    yield f"The winner is {first['name']}, with {describe(first['settings'])}."
    if first["verdict"] != "better":
        yield "It only leads: its own verdict is not `better`."
    if sweep["tied"]:
        yield f"It cannot be told apart from {', '.join(sweep['tied'])} on this held-out data."
    elif sum(map(_can_win, sweep["runs"])) > 1:
        yield "Its lead over each other unharmed run is beyond chance."
    if len({run["held_out"]["digest"] for run in sweep["runs"] if run["held_out"]}) > 1:
        yield "The runs were not all judged on the same held-out prompts, so their figures compare only roughly."
    if test:
        yield f"On the test data, which did not pick it, the verdict is: {test['verdict']}. {test['reasons'][0]}"
    else:
        yield "It was picked on these figures, so they flatter it. With data.test beside validation, it is judged anew."


def describe(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in settings.items())
