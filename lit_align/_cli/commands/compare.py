"""Report whether model.policy is better than model.reference, on data.test."""

from typing import TYPE_CHECKING, Any

from lit_align._core.errors import UserError

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    parser.add_argument("--output", type=str, help="The report's folder. By default a new run folder.")


def run(job: "Job") -> None:
    from lit_align._core.storage import new_output
    from lit_align._lightning.run_folder import new_folder
    from lit_align._models.placement import Placement
    from lit_align._report.compare import compare

    model = job.options.model
    if model.reference is None:
        raise UserError("compare needs two models: --model.reference BEFORE --model.policy AFTER.")
    with new_output(job.options.output or new_folder(job.logs_root), folder=True) as folder:
        compare(
            str(model.reference),
            str(model.policy),
            job.data.settings,
            str(folder),
            job.report.options,
            tokenizer=model.tokenizer,
            chat_template=model.chat_template,
            quantize=model.quantize,
            model_kwargs=model.model_kwargs,
            chat_template_kwargs=model.chat_template_kwargs,
            supervised=job.module.batch_spec.supervised,
            dtype=Placement(precision=job.devices()["precision"]).compute_dtype,
        )
