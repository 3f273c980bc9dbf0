"""Turn a checkpoint of any strategy, or an adapter, into a Hugging Face folder."""

from typing import TYPE_CHECKING, Any

from lit_align._cli.commands._flags import add_checkpoint
from lit_align._core.errors import UserError

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    add_checkpoint(parser)
    parser.add_argument("--output", type=str, required=True, help="The folder to write.")
    parser.add_argument("--merge", action="store_true", help="Merge a LoRA adapter into its model.")
    parser.add_argument(
        "--dtype", type=str | None, help="bfloat16, float16 or float32. By default the starting model's."
    )


def run(job: "Job") -> None:
    from lit_align._cli import ckpt_path
    from lit_align._core.storage import new_output
    from lit_align._export.from_files import export_checkpoint

    options = job.options
    if not (options.ckpt_path or options.merge or options.dtype):
        raise UserError("Name what to export: --ckpt_path PATH, `last` or `best`, or --model.policy ADAPTER --merge.")
    checkpoint = ckpt_path.resolve(options.ckpt_path, job.logs_root, options.weights_only, required=True)
    settings = job.module.run_state().settings
    with new_output(options.output, folder=True) as folder:
        export_checkpoint(
            settings, checkpoint, folder, merge=options.merge, dtype=options.dtype, weights_only=options.weights_only
        )
