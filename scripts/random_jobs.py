"""Seeded random jobs on real CPU ranks. Each must end on the one-process result, or on the same clear error.

From the checkout: python -m scripts.random_jobs [--jobs 200] [--seed 0]
"""

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

JOBS_PER_LAUNCH = 25
SECONDS_PER_JOB = 30


def draw(seed: int, policy: str, folder: Path) -> tuple[int, dict[str, Any], dict[str, Any]]:
    """A number of ranks, a job spread over them, and the same job in one process."""
    from tests import ranks, tiny

    rng = random.Random(seed)
    world, batch, accumulation = rng.choice([1, 2, 2, 2, 3, 4]), rng.randint(1, 5), rng.randint(1, 3)
    size = rng.choice([1, 2, 3, rng.randint(4, 12), rng.randint(13, 30)])
    job: dict[str, Any] = {"model.policy": policy, "seed_everything": seed, "trainer.max_epochs": rng.randint(1, 2)}
    if rng.random() < 0.3:
        rows, job["model.loss"] = tiny.pairs(size, seed), "DPO"
    else:
        good = round(size * rng.choice([0, 0.1, 0.3, 0.5, 0.8, 0.95, 1]))
        rows = tiny.thumbs(good, size - good, seed)
        job["data.balance"] = rng.choice(["oversample", "undersample", "none", "none"])
        job["model.loss.kl_from"] = "previous_step" if accumulation > 1 or rng.random() < 0.3 else "batch"
    job |= {
        "data.train": ranks.write_rows(folder / f"{seed}.jsonl", rows),
        "data.val_fraction": rng.choice([0, 0.3]),
        "data.group_by_prompt": rng.random() < 0.2,
        "model.lora": {"r": 2} if rng.random() < 0.2 else None,
        "model.cache_reference": rng.random() < 0.3,
        "model.gradient_checkpointing": rng.random() < 0.3,
        "trainer.gradient_clip_val": rng.choice([0, 0.5]),
        "trainer.enable_checkpointing": rng.random() < 0.3,
    }
    spread = {"trainer.strategy": rng.choice(ranks.STRATEGIES), "trainer.accumulate_grad_batches": accumulation}
    return world, job | spread | {"data.batch_size": batch}, job | {"data.batch_size": batch * world * accumulation}


def judge(spread: list[Any], alone: Any) -> str:
    from tests.ranks import assert_same

    if alone.error:
        assert all(rank.error == alone.error for rank in spread), [rank.error for rank in spread]
        return "the same clear error"
    assert_same(spread[0], alone)
    return "the one-process result"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="the first job's seed; the others count up from it")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}  # before `datasets` loads
        from lit_align._cli.process import _quiet_libraries
        from tests import ranks, tiny

        _quiet_libraries()
        policy = tiny.save(folder / "model")
        jobs = {seed: draw(seed, policy, folder) for seed in range(arguments.seed, arguments.seed + arguments.jobs)}
        for world in sorted({job[0] for job in jobs.values()}):
            seeds = [seed for seed, job in jobs.items() if job[0] == world]
            for start in range(0, len(seeds), JOBS_PER_LAUNCH):
                part = seeds[start : start + JOBS_PER_LAUNCH]
                calls = {seed: partial(ranks.run, folder / f"spread{seed}", jobs[seed][1]) for seed in part}
                for seed, result in ranks.launch(calls, world, 60 + SECONDS_PER_JOB * len(part)).items():
                    try:
                        outcomes[judge(result, ranks.run(folder / f"alone{seed}", jobs[seed][2]))] += 1
                    except AssertionError as error:
                        outcomes["wrong"] += 1
                        print(f"seed {seed}, {world} ranks, {jobs[seed][1]}:\n{error}")
                print(f"{outcomes.total()} of {len(jobs)}: {dict(outcomes)}", flush=True)
    sys.exit(1 if outcomes["wrong"] else 0)


if __name__ == "__main__":
    main()
