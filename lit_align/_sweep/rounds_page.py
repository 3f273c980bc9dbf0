"""Writes the result of `rounds`: as JSON, as one self-contained page, and as a table for the terminal."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from lit_align._core import disk, stats
from lit_align._core.errors import visible
from lit_align._core.secrets import without_secrets
from lit_align._report import charts
from lit_align._report.page import fill
from lit_align._sweep.page import print_table

FORMAT = 1
_FIGURES = {
    "win_rate": "Win rate against the first model",
    "forecast": "Forecast change in liked replies",
    "strange": "Share of strange replies",
    "tokens": "Length in tokens",
}


def deciding(reports: dict[str, dict[str, Any]]) -> str:
    """Return which report gives a round's verdict: one that is `worse`, or else that against the first model."""
    return next((name for name, report in reports.items() if report["verdict"] == "worse"), "first")


def entry(number: int, folder: str, model: str, reports: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return what is kept of a round."""
    first, name = reports["first"], deciding(reports)
    replies = first["replies"] or {}
    after = {key: {"value": replies[key]["after"], "interval": None} for key in ("strange", "tokens") if replies}
    return {
        "round": number,
        "folder": folder,
        "model": model,
        "verdict": reports[name]["verdict"],
        "reasons": [*(["It is worse than the round before."] if name == "previous" else []), *reports[name]["reasons"]],
        "verdicts": {name: report["verdict"] for name, report in reports.items()},
        "win_rate": first["judge"] and first["judge"]["win_rate"],
        "forecast": first["forecast"] and first["forecast"]["change"],
        "strange": after.get("strange"),
        "tokens": after.get("tokens"),
    }


def publish(folder: Path, key: str, rounds: list[dict[str, Any]]) -> dict[str, Any]:
    """Write the page and rounds.json, and return the latter's content. Of equally good rounds, the first is best."""
    better = [each for each in rounds if each["verdict"] == "better"]
    best = max(better, key=lambda each: (each["win_rate"] or each["forecast"] or {"value": 0})["value"], default=None)
    result = without_secrets({"format": FORMAT, "rests_on": key, "rounds": rounds, "best": best and best["model"]})
    points = {
        title: np.array([(each["round"], each[name]["value"]) for each in rounds if each[name]])
        for name, title in _FIGURES.items()
    }
    drawn = [charts.line_chart(title, "by round", line) for title, line in points.items() if len(line)]
    disk.write_text(folder / "rounds.json", json.dumps(result, indent=2) + "\n")
    disk.write_text(folder / "rounds.html", fill("rounds.html", result, table=_table(rounds), charts=drawn))
    return result


def _table(rounds: list[dict[str, Any]]) -> list[list[str]]:
    names = [name for name in _FIGURES if any(each[name] for each in rounds)]
    rows = [["Round", "Verdict", *(_FIGURES[name] for name in names)]]
    for each in rounds:
        rows.append([str(each["round"]), each["verdict"], *(_cell(each[name]) for name in names)])
    return rows


def _cell(estimate: stats.Estimate | None) -> str:
    if estimate is None:
        return ""
    return stats.show(estimate) if estimate["interval"] else f"{estimate['value']:.3g}"


def announce(folder: Path, result: dict[str, Any]) -> None:
    """Print the table, and the best model."""
    print_table(_table(result["rounds"]))
    print(f"Best model: {result['best']}" if result["best"] else "No round is better than the first model.")
    print(f"Page: {visible(folder / 'rounds.html')}", flush=True)
