"""Write a sweep's result: as JSON, as one self-contained page, and as a table for the terminal."""

import json
from pathlib import Path
from typing import Any

from lit_align._core import disk, stats
from lit_align._core.errors import visible
from lit_align._core.metrics_csv import read_curves
from lit_align._report import charts
from lit_align._report.page import fill
from lit_align._report.verdict import FIGURES
from lit_align._sweep import jobs, leaders

FORMAT = 2


def publish(folder: Path, runs: list[leaders.Run], test: leaders.Run | None = None) -> dict[str, Any]:
    ranked = leaders.rank(runs) | {"test": test}
    sweep: dict[str, Any] = {"format": FORMAT, **ranked, "findings": list(leaders.findings(ranked))}
    folders = {run["name"]: jobs.newest_run(folder / run["name"]) for run in sweep["runs"]}
    curves = {name: read_curves(run / "metrics.csv") for name, run in folders.items()}
    pages = {name: run / "report.html" for name, run in folders.items()}
    links = {name: page.relative_to(folder).as_posix() for name, page in pages.items() if page.is_file()}
    page = fill("sweep.html", sweep, links=links, table=table(sweep["runs"]), charts=charts.run_charts(curves))
    disk.write_text(folder / "sweep.html", page)
    stored = sweep | {"runs": [stats.without_resamples(run) for run in sweep["runs"]]}
    disk.write_text(folder / "sweep.json", json.dumps(stats.without_resamples(stored), indent=2) + "\n")
    return sweep


def table(runs: list[leaders.Run]) -> list[list[str]]:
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


def print_table(rows: list[list[str]]) -> None:
    """Print rows in aligned columns, between blank lines."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), "", sep="\n")


def announce(folder: Path, sweep: dict[str, Any]) -> None:
    print_table(table(sweep["runs"]))
    for run in sweep["runs"]:
        if run["verdict"] in ("worse", leaders.FAILED):
            print(f"{run['name']}: {run['reasons'][0]}")
    print(*sweep["findings"], sep="\n")
    if sweep["best"]:
        print(f"Model: {sweep['best']}/model")
    print(f"Page: {visible(folder / 'sweep.html')}", flush=True)
