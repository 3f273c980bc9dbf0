"""Show what would be trained on. Loads the tokenizer and no weights."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON, for programs.")
    parser.add_argument("--dump", type=str, help="Write the kept training examples here, as JSONL.")


def run(job: "Job") -> None:
    from lit_align._data.inspection import inspect_data

    inspect_data(job.data.settings, job.module.batch_spec, as_json=job.options.json, dump=job.options.dump)
