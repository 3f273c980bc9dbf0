"""Write a report: as JSON, as one self-contained page, and as a few lines for the terminal."""

import html
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lit_align._core import disk, stats
from lit_align._core.errors import visible
from lit_align._core.metrics_csv import Curves
from lit_align._core.plain_values import plain_value
from lit_align._core.secrets import without_secrets
from lit_align._data.tokens.read_report import by_label, by_reason
from lit_align._data.tokens.split import Split
from lit_align._report import charts, proof
from lit_align._report.evidence import Evidence
from lit_align._report.replies import FAULTS, Sums
from lit_align._report.verdict import RULE, advise, decide

FORMAT = 1
IN_THE_TERMINAL = 2  # prompts, with both replies
_FROM_SOURCE = ("format", "max_length", "read", "kept", "cut", "dropped")


class Result(dict[str, Any]):
    """What `report.json` holds. In a notebook it shows as the report's page."""

    def __init__(self, report: Mapping[str, Any], page: str) -> None:
        super().__init__(report)
        self.page = page

    def _repr_html_(self) -> str:
        return f'<iframe sandbox srcdoc="{html.escape(self.page)}" style="width: 100%; height: 48rem"></iframe>'


def make_result(
    evidence: Evidence,
    *,
    models: tuple[str, str],
    splits: Mapping[str, Split],
    settings: dict[str, Any],
    curves: Curves,
    earlier: Sums,
) -> Result:
    """Return the report on the evidence, with its verdict and its page."""
    decision = decide(evidence, earlier)
    if settings.get("run", {}).get("picked_by") and evidence["ranking"] and "test" not in splits:
        decision["reasons"].append("The held-out rows also picked the step, which flatters their scores a little.")
    measured = {name: value for name, value in evidence.items() if name != "slices"}
    report = {
        "format": FORMAT,
        **decision,
        "slices": stats.without_resamples(decision["slices"]),
        "advice": advise(decision, evidence, settings),
        "models": without_secrets({"before": models[0], "after": models[1]}),
        **stats.without_resamples(measured),
        "data": {name: _data_facts(split) for name, split in splits.items()},
        "settings": json.loads(json.dumps(without_secrets(plain_value(settings))), parse_constant=str),  # no infinity
    }
    report = json.loads(json.dumps(report, allow_nan=False))
    page = fill(
        "page.html",
        report,
        other_reasons=_other_reasons(report),
        titles={name: fault.title for name, fault in FAULTS.items()} | {"tokens": "Length in tokens"},
        rule=RULE,
        export_summary=proof.summary(report["export"]),
        curves=curves,
    )
    return Result(report, page)


def write(folder: Path, result: Result) -> None:
    """Write the page, and then report.json, which marks the report as whole."""
    disk.write_text(folder / "report.html", result.page)
    disk.write_text(folder / "report.json", json.dumps(result, indent=2) + "\n")


def announce(folder: Path, report: dict[str, Any]) -> None:
    """Print the verdict in one sentence, the forecast, some replies side by side, and then the rest."""
    lines = [report["summary"]]
    if report["forecast"] and report["forecast"]["change"]:
        lines.append(f"Forecast: {stats.show(report['forecast']['change'], '+.0%')} liked replies")
    for sample in report["samples"][:IN_THE_TERMINAL]:
        texts = {
            "Prompt": sample["prompt"][-200:],
            "Before": sample["before"]["text"],
            "After": sample["after"]["text"],
        }
        lines += ["", *(f"{title + ':':<8}{_one_line(text)}" for title, text in texts.items())]
    lines += ["", *_other_reasons(report), *(f"Advice: {line}" for line in report["advice"])]
    lines += [f"Slice {name}: {part['verdict']}" for name, part in report["slices"].items()]
    lines += filter(None, [proof.summary(report["export"])])
    lines += [f"Warning: {problem}" for problem in report["problems"]]
    print(f"\nVerdict: {report['verdict']}", *(f"  {visible(line)}".rstrip() for line in lines), sep="\n")
    print(f"Report: {visible(folder / 'report.html')}", flush=True)


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 200 else f"{line[:200]}..."


def _other_reasons(report: dict[str, Any]) -> list[str]:
    return [reason for reason in report["reasons"] if reason.removesuffix(".") not in report["summary"]]


def fill(template: str, values: dict[str, Any], **more: object) -> str:
    """Return a page's template, filled in."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader("lit_align", part) for part in ("_report", "_sweep")]),
        autoescape=True,  # text from data and models stays text
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(show=stats.show, in_words=_in_words, by_label=by_label, by_reason=by_reason)
    environment.globals["plot"] = charts
    return environment.get_template(template).render(values, **more)


def _data_facts(split: Split) -> dict[str, Any]:
    """`from_source` is about the whole source, of which a split may be a part."""
    rows = {"rows": len(split), "prompts": len(np.unique(split.group))}
    if split[0].rejected is None:
        rows |= {"desirable": int(split.desirable.sum()), "undesirable": int((~split.desirable).sum())}
    source = {key: value for key, value in split.read_report.items() if key in _FROM_SOURCE}
    return {"source": split.read_report["source"], **rows, "from_source": source, "warnings": split.warnings}


def _in_words(value: object) -> str:
    """Return a setting's value as the page shows it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_in_words, value))
    if not isinstance(value, dict):
        return str(value)
    if "class_path" in value:
        arguments = _in_words(value.get("init_args") or {})
        return value["class_path"].rpartition(".")[2] + f" ({arguments})" * bool(arguments)
    return ", ".join(f"{key.replace('_', ' ')}: {_in_words(item)}" for key, item in value.items() if item is not None)
