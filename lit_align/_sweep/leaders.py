"""Ranks the runs of a sweep by their reports, says how sure the lead is, and shows the result."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lit_align._core import stats
from lit_align._core.errors import shown
from lit_align._core.metrics_csv import read_curves
from lit_align._report import charts
from lit_align._report.verdict import FIGURES
from lit_align._sweep import jobs

FAILED, NOT_RUN = "failed", "not run"
_ORDER = ("better", "no evidence", "worse", FAILED, NOT_RUN)

Run = dict[str, Any]  # an entry of sweep.json
FORMAT = 2


def outcome(folder: Path, verdict: str, reason: str) -> Run:
    """Return what a sweep keeps of a folder's report. Without one, the run has this verdict and reason."""
    run: Run = {"folder": shown(folder), "verdict": verdict, "reasons": [reason]}
    run |= {"figure": None, "likelihood": None, "held_out": None}
    if not (report := jobs.report_in(folder)):
        return run
    if report.get("status") == "no replies" and report["verdict"] != "worse":
        return run | {"verdict": FAILED, "reasons": [" ".join(report["problems"])]}
    run["likelihood"] = report["ranking"] and report["ranking"]["logp_per_token_change"]["desirable"]
    return run | {name: report[name] for name in ("verdict", "reasons", "figure", "held_out")}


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


def publish(output: jobs.Output, runs: list[Run], test: Run | None = None) -> dict[str, Any]:
    """Write the ranking of the runs, and return it. `test` is the winner's outcome on the test data."""
    sweep: dict[str, Any] = {"format": FORMAT, **rank(runs), "test": test}
    sweep["findings"] = list(findings(sweep))
    curves, links = {}, {}
    for run in sweep["runs"]:
        folder = jobs.newest_run(output.path / run["name"])
        curves[run["name"]] = read_curves(folder / "metrics.csv")
        if (folder / "report.html").is_file():
            links[run["name"]] = (folder / "report.html").relative_to(output.path).as_posix()
    output.write(sweep, links=links, table=table(sweep["runs"]), charts=charts.run_charts(curves))
    return sweep


def table(runs: list[Run]) -> list[list[str]]:
    """The header, and a row for each run."""
    kinds = [kind for kind in FIGURES if any(run["figure"] and run["figure"]["kind"] == kind for run in runs)]
    kinds = [kind for kind in kinds if kind != "likelihood"]  # that has a column in any case
    titles = [*(FIGURES[kind].title for kind in kinds), "desirable replies, nats per token"]
    rows = [["run", "verdict", *runs[0]["settings"], *titles]]
    for run in runs:
        figure, likelihood = run["figure"], run["likelihood"]
        figures = [stats.show(figure) if figure and figure["kind"] == kind else "" for kind in kinds]
        moved = f"{likelihood['value']:+.2f}" if likelihood else ""
        rows.append([run["name"], run["verdict"], *map(str, run["settings"].values()), *figures, moved])
    return rows


def announce(output: jobs.Output, sweep: dict[str, Any]) -> None:
    """Print the table, why runs failed or did harm, and the winner."""
    lines = [f"{run['name']}: {run['reasons'][0]}" for run in sweep["runs"] if run["verdict"] in ("worse", FAILED)]
    lines += sweep["findings"]
    if sweep["best"]:
        lines.append(f"Model: {sweep['best']}/model")
    output.announce(table(sweep["runs"]), lines)
