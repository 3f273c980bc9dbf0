"""Log the metrics of data.val."""

from typing import TYPE_CHECKING, Any

from lit_align._cli.commands._flags import add_checkpoint

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    add_checkpoint(parser)
    parser.add_argument("--verbose", type=bool, default=True, help="Print the metrics.")


def run(job: "Job") -> None:
    from lit_align._cli.training import evaluate

    evaluate(job, "validate", [], verbose=job.options.verbose)
