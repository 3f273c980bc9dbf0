"""Report whether model.policy is better than model.reference, on data.test."""

from typing import TYPE_CHECKING, Any

from lit_align._cli.gate import exit_unless_met
from lit_align._core.errors import UserError

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    parser.add_argument("--output", type=str, help="The report's folder. By default a new run folder.")


def run(job: "Job") -> None:
    import torch

    from lit_align._api import compare_with, loading_of
    from lit_align._lightning.run_folder import new_folder

    model, devices = job.options.model, job.devices()
    if model.reference is None:
        raise UserError("compare needs two models: --model.reference BEFORE --model.policy AFTER.")
    on_gpu = devices["accelerator"] != "cpu" and torch.cuda.is_available()
    loading = loading_of(job.module, torch.device("cuda" if on_gpu else "cpu"), devices["precision"])
    output = job.options.output or new_folder(job.logs_root)
    result = compare_with(str(model.reference), str(model.policy), job.data.settings, job.report, loading, output)
    exit_unless_met(result["verdict"], job.report.options.require)
