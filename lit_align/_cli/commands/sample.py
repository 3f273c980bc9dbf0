"""Generate replies to the prompts of data.train, and score them as new training rows."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    add = parser.add_argument
    add("--output", type=str, required=True, help="The JSONL file to write. The same command continues after a stop.")
    add("--n", type=int, default=4, help="Replies to each prompt.")
    add("--judge", type=str | None, help="A classifier, a reward model, or the import path of f(prompts, replies).")
    add("--judge_label", type=str | None, help="The classifier's label that means good. By default its last.")
    add("--max_new_tokens", type=int, default=256, help="The longest reply.")
    add("--temperature", type=float, default=1.0, help="Lower gives likelier replies.")
    add("--top_p", type=float, default=1.0, help="Draw from the likeliest tokens that sum to this.")
    add("--batch_tokens", type=int, default=16384, help="The most tokens in a batch's prompts and replies together.")


def run(job: "Job") -> None:
    from lit_align._generation.sample import sample

    sample(job.options, job.module.run_state().settings, job.module.batch_spec, job.data.settings, job.devices())
