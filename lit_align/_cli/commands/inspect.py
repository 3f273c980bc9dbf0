"""Show what would be trained on. Loads the tokenizer and no weights."""

import json
from typing import TYPE_CHECKING, Any

from lit_align._core.errors import visible
from lit_align._core.storage import located

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="Print JSON, for programs.")
    parser.add_argument("--dump", type=str, help="Write the kept training examples here, as JSONL.")


def run(job: "Job") -> None:
    from lit_align._api import inspect
    from lit_align._data.inspection import dump

    trainer = job.options.trainer
    inspection = inspect(job.module, job.data, devices=job.world_size(), accumulation=trainer.accumulate_grad_batches)
    if job.options.dump is not None:
        dump(job.data.splits, located(job.options.dump).expanduser())
    print(json.dumps(inspection, indent=2) if job.options.json else inspection)
    if job.options.dump is not None and not job.options.json:
        print(f"Wrote the {len(job.data.splits['train']):,} training rows to {visible(job.options.dump)}")
