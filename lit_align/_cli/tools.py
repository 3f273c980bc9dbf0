"""The commands that run in one plain process, whatever devices the config asks for."""

from lit_align._cli import ckpt_path
from lit_align._cli.job import Job
from lit_align._cli.outputs import export_checkpoint, require_new
from lit_align._data.inspection import inspect_data
from lit_align._errors import UserError
from lit_align._lightning.run_folder import new_folder
from lit_align._models.placement import Placement
from lit_align._report.compare import compare as compare_models


def inspect(job: Job) -> None:
    inspect_data(job.data.settings, job.module.batch_spec, as_json=job.options.json, dump=job.options.dump)


def export(job: Job) -> None:
    options = job.options
    if not (options.ckpt_path or options.merge or options.dtype):
        raise UserError("Name what to export: --ckpt_path PATH, `last` or `best`, or --model.policy ADAPTER --merge.")
    checkpoint = ckpt_path.resolve(options.ckpt_path, job.logs_root, options.weights_only, required=True)
    export_checkpoint(
        job.module,
        checkpoint,
        options.output,
        merge=options.merge,
        weights_only=options.weights_only,
        dtype=options.dtype,
    )


def compare(job: Job) -> None:
    model = job.options.model
    if model.reference is None:
        raise UserError("compare needs two models: --model.reference BEFORE --model.policy AFTER.")
    require_new(job.options.output)
    output = job.options.output or new_folder(job.logs_root)
    shared = {name: model[name] for name in ("tokenizer", "chat_template", "quantize", "model_kwargs")}
    shared |= {
        "chat_template_kwargs": model.chat_template_kwargs,
        "supervised": job.module.batch_spec.supervised,
        "dtype": Placement(precision=str(job.options.trainer.precision)).compute_dtype,
    }
    compare_models(
        str(model.reference), str(model.policy), job.data.settings, str(output), job.report.options, **shared
    )
