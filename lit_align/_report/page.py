"""Write a report: as JSON, as one self-contained page, and as a few lines for the terminal."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lit_align._data.prepare import Split
from lit_align._report import charts, stats
from lit_align._report.advice import advise
from lit_align._report.curves import Curves
from lit_align._report.verdict import MEANING, RULE, decide

FORMAT = 1


def publish(
    folder: Path,
    evidence: dict[str, Any],
    *,
    models: tuple[str, str],
    splits: Mapping[str, Split],
    settings: dict[str, Any],
    curves: Curves,
) -> dict[str, Any]:
    decision = decide(evidence)
    report = {
        "format": FORMAT,
        **decision,
        "advice": advise(decision | evidence, curves),
        "models": {"before": models[0], "after": models[1]},
        **evidence,
        "data": {name: _account(split) for name, split in splits.items()},
        "settings": _plain(settings),
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "report.json").write_text(json.dumps(report, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    (folder / "report.html").write_text(render(report, curves), encoding="utf-8", errors="replace")
    lines = [*report["reasons"], MEANING[report["shown"]], *(f"Advice: {line}" for line in report["advice"])]
    lines += [f"Warning: {problem}" for problem in report["problems"]]
    print(f"\nVerdict: {report['verdict']}", *(f"  {line}" for line in lines), sep="\n")
    print(f"Report: {folder / 'report.html'}", flush=True)
    return report


def render(report: dict[str, Any], curves: Curves) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,  # text from data and models stays text
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(show=stats.show, flatten=_flatten)
    return environment.get_template("page.html").render(
        report,
        meaning=MEANING[report["shown"]],
        rule=RULE,
        box=charts,
        curve_charts=charts.curve_charts(curves),
        reward_chart=charts.reward_chart(report["ranking"]["histogram"]) if report["ranking"] else None,
    )


def _account(split: Split) -> dict[str, Any]:
    """`from_source` is about the whole source, of which a split may be a part."""
    rows = {"rows": len(split), "prompts": len(np.unique(split.group))}
    if len(split[0].completions) == 1:
        rows |= {"desirable": int(split.desirable.sum()), "undesirable": int((~split.desirable).sum())}
    source = {key: split.account[key] for key in ("format", "max_length", "read", "kept", "cut", "dropped")}
    return {"source": split.account["source"], **rows, "from_source": source, "warnings": split.warnings}


def _plain(value: Any) -> Any:
    """Settings as JSON holds them. A report gets passed around, so a Hub token stays out."""
    if isinstance(value, dict):
        return {str(key): "(hidden)" if key == "token" else _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and abs(value) < float("inf")):
        return value
    return str(value)


def _flatten(mapping: dict[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    rows = []
    for key, value in mapping.items():
        if isinstance(value, dict):
            rows += _flatten(value, f"{prefix}{key}.")
        elif value not in (None, []):
            rows.append((f"{prefix}{key}", "\n".join(map(str, value)) if isinstance(value, list) else value))
    return rows
