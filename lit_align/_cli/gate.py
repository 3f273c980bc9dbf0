"""Turns a verdict into an exit code, so that a pipeline ships only what it should."""

import sys
from collections.abc import Mapping

EXIT_CODE = 3
_ACCEPTED = {"not_worse": ("better", "no evidence"), "better": ("better",)}


def exit_unless_met(report: Mapping[str, object], require: str) -> None:
    """Exit with 1 if the same command may yet finish the report, and with 3 if its model should not be shipped.

    A report that failed has no verdict, which is lower than `report.require`.
    """
    status, verdict = report.get("status"), report.get("verdict")
    if status == "retry":
        print("Exiting with 1: the report is not finished. Run the same command again.", file=sys.stderr)
        raise SystemExit(1)
    found = f"the verdict is {verdict}" if verdict else "there is no verdict"
    if status == "no replies":
        verdict, found = None, "no reply could be looked at"
    if require != "none" and verdict not in _ACCEPTED[require]:
        print(f"Exiting with {EXIT_CODE}: {found}, and report.require is {require}.", file=sys.stderr)
        raise SystemExit(EXIT_CODE)
