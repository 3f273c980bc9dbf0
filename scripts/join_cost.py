"""Measure the join of a log of traces with a table of scores. Three in a hundred traces have a score.

python -m scripts.join_cost 1000000
"""

import argparse
import json
import os
import random
import resource
import tempfile
from pathlib import Path


def write_tables(folder: Path, count: int) -> None:
    """Write traces and scores with Langfuse's columns. A trace takes about 700 bytes."""
    rng = random.Random(0)
    with (folder / "traces.jsonl").open("w") as traces, (folder / "scores.jsonl").open("w") as scores:
        for number in range(count):
            trace_id = f"{rng.getrandbits(128):032x}"
            turns = [{"role": "system", "content": "Help the customer. " * 10}]
            turns.append({"role": "user", "content": f"Where is order {number}?"})
            reply = {"role": "assistant", "content": f"It left on day {number % 28}. " * 8}
            trace = {"id": trace_id, "timestamp": "2026-01-05T09:00:00Z", "name": "chat", "user_id": str(number % 999)}
            print(json.dumps(trace | {"input": json.dumps(turns), "output": json.dumps(reply)}), file=traces)
            if number % 100 < 3:
                score = {"trace_id": trace_id, "name": "thumbs", "source": "API", "value": rng.randint(0, 1)}
                print(json.dumps(score), file=scores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=int)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="It gives the tokenizer.")
    given = parser.parse_args()
    import datasets

    from lit_align import AlignmentModule, PreferenceDataModule

    with tempfile.TemporaryDirectory() as name:
        folder = datasets.config.HF_DATASETS_CACHE = Path(name)
        write_tables(folder, given.traces)
        spec = AlignmentModule(given.model).batch_spec
        data = PreferenceDataModule(folder / "traces.jsonl", feedback=folder / "scores.jsonl", spec=spec)
        start = os.times()
        data.setup("fit")
        end = os.times()
    own, worker = (resource.getrusage(who).ru_maxrss / 1e6 for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(f"{given.traces:,} traces, {sum(map(len, data.splits.values())):,} rows tokenized")
    print(f"CPU time {sum(end[:4]) - sum(start[:4]):.0f} s, wall time {end.elapsed - start.elapsed:.0f} s")
    print(f"peak memory {own:.2f} GB, and {worker:.2f} GB in a worker, most of which it shares")


if __name__ == "__main__":
    main()
