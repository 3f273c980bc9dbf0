"""Turns a verdict into an exit code, so that a pipeline ships only what it should."""

import sys
from typing import Any

EXIT_CODE = 3
_ACCEPTED = {"not_worse": ("better", "no evidence"), "better": ("better",)}


def exit_unless_met(verdict: str | None, require: str) -> None:
    """Exit with 3 if the verdict is lower than `report.require`. A report that failed has no verdict, and is lower."""
    if require != "none" and verdict not in _ACCEPTED[require]:
        found = f"the verdict is {verdict}" if verdict else "there is no verdict"
        print(f"Exiting with {EXIT_CODE}: {found}, and report.require is {require}.", file=sys.stderr)
        raise SystemExit(EXIT_CODE)


def exit_by_report(report: dict[str, Any] | None, require: str) -> None:
    """Exit with 1 if the same command may yet finish the report, and with 3 if its model should not be shipped."""
    status = report["status"] if report else "whole"
    if status == "retry":
        print("Exiting with 1: the report is not finished. Run the same command again.", file=sys.stderr)
        raise SystemExit(1)
    if status == "no replies" and require != "none":
        print(
            f"Exiting with {EXIT_CODE}: no reply could be looked at, and report.require is {require}.", file=sys.stderr
        )
        raise SystemExit(EXIT_CODE)
    exit_unless_met(report["verdict"] if report else None, require)
