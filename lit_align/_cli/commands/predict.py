"""Write each row's reward, to find wrong labels."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from lit_align._cli.commands._flags import add_checkpoint

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    add_checkpoint(parser)
    parser.add_argument("--output", type=str, help="The file to write. By default predictions.jsonl in the run folder.")


def run(job: "Job") -> None:
    from lit_align._cli.outputs import WritePredictions
    from lit_align._cli.training import evaluate
    from lit_align._core.ranks import is_first_rank
    from lit_align._core.storage import new_output

    output = job.options.output
    with new_output(output, folder=False) if output and is_first_rank() else nullcontext():
        evaluate(job, "predict", [WritePredictions(output)], return_predictions=False)
