"""Measure what saving to a slow bucket adds to a run, against a local disk.

The bucket is moto's S3 API on loopback, slowed down, in a process of its own. From the checkout:
python -m scripts.bucket_cost
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from tests import ranks, servers, tiny

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}


def seconds_of(root: object, options: dict[str, object]) -> float:
    """Return the time of a whole `fit`, with its export and report."""
    began = time.perf_counter()
    result = ranks.run(root, options)
    assert result.error is None, result.error
    return time.perf_counter() - began


def serve(latency: float, speed: float, answers: Connection) -> None:
    """Send the environment that leads to a slow store, and keep the store up."""
    with servers.s3() as store:
        store.latency, store.bytes_per_second = latency, speed * 1e6
        answers.send(store.environment)
        answers.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency", type=float, default=0.03, help="seconds for each request")
    parser.add_argument("--speed", type=float, default=20, help="MB a second")
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--save-every", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(given.latency, given.speed, theirs), daemon=True).start()
    os.environ.update(ours.recv())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        options = {
            "model.policy": tiny.save(folder / "model", **SIZES),
            "model.optimizer": "adamw",
            "model.learning_rate": 1e-5,
            "data.train": ranks.write_rows(folder / "rows.jsonl", tiny.thumbs(1500, 1500)),
            "data.val_fraction": 0,
            "data.batch_size": 24,
            "save_every": given.save_every,
        }
        for root in (folder / "warm-up", "s3://logs/warm-up"):
            seconds_of(root, options | {"trainer.max_steps": 2})
        options["trainer.max_steps"] = given.steps
        ratios = []
        for number in range(given.rounds):
            local, bucket = seconds_of(folder / str(number), options), seconds_of(f"s3://logs/{number}", options)
            ratios.append(bucket / local)
            print(f"disk {local:.1f} s, bucket {bucket:.1f} s", flush=True)
        size = next(folder.glob("0/*/*/checkpoints/*.ckpt")).stat().st_size
        print(f"The bucket adds {statistics.median(ratios) - 1:.1%}. A checkpoint has {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
