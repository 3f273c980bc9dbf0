"""Generate replies to the prompts of data.train, and score them as new training rows."""

from typing import TYPE_CHECKING, Any

from lit_align._cli.commands._flags import add_sampling

if TYPE_CHECKING:
    from lit_align._cli.job import Job

ON_THE_SERVER = "(on the server)"  # stands for model.policy, which --server does not need


def add_arguments(parser: Any) -> None:
    text = "The JSONL file to write. The same command continues after a stop."
    parser.add_argument("--output", type=str, required=True, help=text)
    add_sampling(parser)


def run(job: "Job") -> None:
    from lit_align._generation.sample import sample

    knows_model = job.options.model.policy != ON_THE_SERVER
    settings, spec = (job.module.run_state().settings, job.module.batch_spec) if knows_model else (None, None)
    sample(job.options, settings, spec, job.data.settings, job.devices())
