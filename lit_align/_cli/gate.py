"""Turns a verdict into an exit code, so that a pipeline ships only what it should."""

import sys

EXIT_CODE = 3
_ACCEPTED = {"not_worse": ("better", "no evidence"), "better": ("better",)}


def exit_unless_met(verdict: str | None, require: str) -> None:
    """Exit with 3 if the verdict is lower than `report.require`. A report that failed has no verdict, and is lower."""
    if require != "none" and verdict not in _ACCEPTED[require]:
        found = f"the verdict is {verdict}" if verdict else "there is no verdict"
        print(f"Exiting with {EXIT_CODE}: {found}, and report.require is {require}.", file=sys.stderr)
        raise SystemExit(EXIT_CODE)
