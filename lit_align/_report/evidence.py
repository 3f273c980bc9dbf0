"""All that a verdict rests on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

from lit_align._core.errors import UserError
from lit_align._core.stats import Estimate
from lit_align._report.answers import Forecast, Sample
from lit_align._report.phrases import Phrase
from lit_align._report.ranking import Ranking
from lit_align._report.win_rate import Judged

# A report is whole, or lacks a part that the same command may yet finish, or could not look at any reply.
Status = Literal["whole", "retry", "no replies"]


class HeldOutCounts(TypedDict):
    """How many held-out rows were scored."""

    rows: int
    total_rows: int
    trained_on: int  # left out, because the training data holds them too
    prompts: int
    finite: bool
    digest: str  # of the prompts


class Retained(TypedDict):
    """What became of the likelihood of `report.retain`."""

    rows: int
    logp_per_token_change: Estimate | None  # None if the scores are not finite


class Evidence(TypedDict):
    """What two models showed. What was not measured is None."""

    supervised: bool
    status: Status
    held_out: HeldOutCounts | None
    ranking: Ranking | None
    slices: dict[str, Ranking]
    retain: Retained | None
    replies: dict[str, Any] | None  # as `Answers.sample` gives them
    forecast: Forecast | None
    judge: Judged | None
    phrases: dict[str, list[Phrase]] | None
    samples: list[Sample]
    export: dict[str, Any] | None
    problems: list[str]  # parts that failed
    doubts: list[str]  # why the verdict cannot be `better`, whatever the figures say


def nothing(*, supervised: bool = False) -> Evidence:
    """Return the evidence before anything is measured."""
    return Evidence(
        supervised=supervised,
        status="whole",
        held_out=None,
        ranking=None,
        slices={},
        retain=None,
        replies=None,
        forecast=None,
        judge=None,
        phrases=None,
        samples=[],
        export=None,
        problems=[],
        doubts=[],
    )


@contextmanager
def checking(part: str, evidence: Evidence, status: Status = "retry") -> Iterator[None]:
    """Leave the rest of the report standing if this part fails."""
    try:
        yield
    except Exception as error:
        note_missing(evidence, f"{part} failed, and is left out: {describe(error)}", status)


def note_missing(evidence: Evidence, problem: str, status: Status) -> None:
    """Note that a check did not run. The verdict then cannot be `better`."""
    if evidence["status"] == "whole":
        evidence["status"] = status
        evidence["doubts"].append("A check did not run, so harm cannot be ruled out.")
    evidence["problems"].append(problem)


def describe(error: Exception) -> str:
    """Return an error as a part of a sentence."""
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
