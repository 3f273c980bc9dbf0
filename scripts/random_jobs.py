"""Seeded random jobs on real CPU ranks. Each must end on the one-process result, or on the same clear error.

They draw a strategy, ranks, the batching, the data and its hold-out, and where the results go. Some are stopped by a
signal or killed, and then resumed, perhaps after an edit. For some, the log grows at start-up. From the checkout:
python -m scripts.random_jobs [--jobs 300] [--seed 0]
"""

import argparse
import gc
import os
import random
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

EARLY_STOPPING = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "min_delta": 1, "patience": 1}}
BEST = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/loss"}}
PLATEAU = {
    "class_path": "torch.optim.lr_scheduler.ReduceLROnPlateau",
    "init_args": {"patience": 0, "threshold": 0.99, "factor": 0.5},
}


class Job(NamedTuple):
    """One random job."""

    world: int
    spread: dict[str, Any]  # its options on that many ranks
    alone: dict[str, Any]  # and in one process
    mishap: dict[str, Any] | None  # a callback that stops its first attempt
    edit: str | None  # what happens to its log before it resumes: "touched", "moved" or "relabelled"
    appended: list[dict[str, Any]]  # rows that its log gets while the ranks start
    in_bucket: bool


def draw(seed: int, policy: str, folder: Path) -> Job:
    from tests import ranks, tiny

    rng = random.Random(seed)
    world, batch, accumulation = rng.choice([1, 2, 2, 2, 3, 4]), rng.randint(1, 5), rng.randint(1, 3)
    size = rng.choice([rng.randint(1, 3), rng.randint(4, 12), rng.randint(4, 12), rng.randint(13, 30)])
    step = rng.choice([None, rng.randint(1, 16)])
    budget = rng.choice([None, None, rng.randint(30, 120), rng.randint(120, 600)])  # a row has 35 to 100 tokens
    job: dict[str, Any] = {"model.policy": policy, "seed_everything": seed, "trainer.max_epochs": rng.randint(1, 2)}
    if rng.random() < 0.3:
        rows, job["model.loss"] = tiny.pairs(size, seed), "DPO"
    else:
        good = round(size * rng.choice([0, 0.1, 0.3, 0.5, 0.8, 0.95, 1]))
        rows = tiny.thumbs(good, size - good, seed)
        can_balance = 0 < good < size or rng.random() < 0.1  # the others are refused
        job["data.balance"] = rng.choice(["auto", "oversample", "undersample", "none"]) if can_balance else "none"
        job["model.loss.kl_from"] = (
            "previous_step" if accumulation > 1 or step or budget or rng.random() < 0.3 else "batch"
        )
        job["model.loss.kl_estimate"] = rng.choice(["full", "adaptive"])
    if size > 3 and rng.random() < 0.25:
        rows = _as_chats(rows)
        job["data.group_by_conversation"] = rng.random() < 0.7
        job["data.rating_covers"] = rng.choice(["turn", "exchange"])
        job["data.signals"] = [None, ["retry"], ["retry", "edit"]][seed % 3]
    elif rng.random() < 0.2:  # some rows have an image, behind the same words
        job["model.policy"] = str(folder / "smolvlm")
        job["model.processor_kwargs"] = {"do_image_splitting": False}
        job["data.image_root"] = str(folder.parent) if seed % 2 else None
        rows = [row | {"prompt": "See.", "image": f"{at % 5}.png"} if at % 3 else row for at, row in enumerate(rows)]
    rows = [row | {"user": at // 2, "day": at, "topic": "ab"[at % 2], "weight": 1.5} for at, row in enumerate(rows)]
    if seed % 5 == 0 and "label" in rows[0]:  # some rows take their labels from a table of scores
        rows = [row | {"id": at} for at, row in enumerate(rows)]
        scores = [{"target": row["id"], "name": "thumbs", "value": row["label"]} for row in rows[::2]]
        job["data.feedback"] = str(ranks.write_rows(folder / f"{seed}scores.jsonl", scores))
        job |= {"data.feedback_key": "target", "data.feedback_name": "thumbs"}
    job["data.train"] = str(ranks.write_rows(folder / f"{seed}.jsonl", rows))
    if size > 7 and rng.random() < 0.3:
        sets = {"a": rows[::2], "b": rows[1::2]}
        job["data.train"] = {name: str(ranks.write_rows(folder / f"{seed}{name}.jsonl", sets[name])) for name in sets}
        job["data.mix"] = rng.choice([None, {"a": 0.7, "b": 0.3}, {"a": 1, "b": rng.randint(1, 9)}])
    job |= {
        "data.val_fraction": rng.choice([0, 0.3, 0.3, None]),
        "data.group_by_prompt": rng.choice([None, None, True, False]),
        "model.lora": {"r": 2} if rng.random() < 0.2 else None,
        "model.cache_reference": rng.random() < 0.3,
        "model.gradient_checkpointing": rng.choice([False, False, False, True, 0.5, "offload"]),
        "trainer.gradient_clip_val": rng.choice([0, 0.5]),
        "trainer.enable_checkpointing": rng.random() < 0.5,
    }
    job["model.anchor"] = [None, None, 0, 0.05][seed % 4]
    job["model.lr_scheduler"] = ["constant", None, None][seed % 3]  # None leaves each of these two to its default
    job["model.learning_rate"] = 0.05 if seed % 7 else None
    job |= _draw_reading(rng, holds_out=job["data.val_fraction"] != 0)
    job["trainer.callbacks"] = []
    if size > 7 and job["data.val_fraction"]:  # there is a validation to watch
        job["keep_best"] = "val/loss" if job["trainer.enable_checkpointing"] and rng.random() < 0.6 else None
        job["trainer.max_epochs"] = rng.randint(2, 4)
        job["trainer.callbacks"] += [EARLY_STOPPING] * (rng.random() < 0.5)
        job["trainer.callbacks"] += [BEST] * (job["trainer.enable_checkpointing"] and rng.random() < 0.5)
        job["model.lr_scheduler"] = PLATEAU if rng.random() < 0.4 else "constant"
    (name,) = rng.choices([None, "Terminate", "Interrupt", "TerminateInValidation", "Die"], [60, 15, 7, 12, 6])
    when = {"step": rng.randint(0, 2), "ranks": rng.sample(range(world), rng.randint(1, world))}
    spread = {
        "trainer.strategy": rng.choice(ranks.STRATEGIES),
        "trainer.accumulate_grad_batches": None if step else accumulation,
    }
    spread |= {"data.batch_size": batch, "data.global_batch_size": step, "data.max_tokens": budget}
    if rng.random() < 0.1 and not budget:  # no size is set
        batch, spread["data.batch_size"] = 8, None
    one_log = isinstance(job["data.train"], str)
    return Job(
        world,
        job | spread | {"ckpt_path": "last"},
        job | {"data.batch_size": step or batch * world * accumulation},
        {"class_path": f"tests.mishaps.{name}", "init_args": when} if name else None,
        edit=rng.choice([None, "touched", "moved", "relabelled"]) if one_log else None,
        appended=rows[:2] if one_log and name is None and rng.random() < 0.2 else [],
        in_bucket=rng.random() < 0.15,
    )


def _as_chats(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the rows as logs of two exchanges each. A pair becomes a retry."""
    chats = []
    for start in range(0, len(rows), 2):
        turns: list[dict[str, Any]] = []
        for row in rows[start : start + 2]:
            question = len(turns)
            turns.append({"role": "user", "content": row["prompt"], "parent_id": question - 1 if question else None})
            replies = (
                [(row["rejected"], False), (row["chosen"], True)]
                if "chosen" in row
                else [(row["completion"], row["label"])]
            )
            turns += [
                {"role": "assistant", "content": text, "rating": good, "parent_id": question} for text, good in replies
            ]
        turns[1]["edited_content"] = "ok"
        if len(turns) == 6 and start % 4:  # of two pairs, the first is sometimes left to its signals
            turns[1]["rating"] = turns[2]["rating"] = None
        if start % 3 == 0:  # an exchange that nobody rated, for the anchor
            turns.append({"role": "user", "content": f"And {start}?", "parent_id": len(turns) - 1})
            turns.append({"role": "assistant", "content": "so", "parent_id": len(turns) - 1})
        chats.append({"messages": [turn | {"id": at} for at, turn in enumerate(turns)]})
    return chats


def _draw_reading(rng: random.Random, *, holds_out: bool) -> dict[str, Any]:
    """Return the settings that decide how rows are read, held out and judged."""
    choices = {
        "data.slice_by": "topic",
        "data.extra_columns": ["weight"],
        "data.encoding": "cp1252",
        "data.unrated": "desirable",
        "data.max_length": 90,
        "report.retain": "demo[:4]",
    }
    if holds_out:
        choices |= {"data.hold_out_by": "user", "data.hold_out_latest": "day"}
    drawn = {name: value for name, value in choices.items() if rng.random() < 0.15}
    if rng.random() < 0.1:
        drawn |= {"report.judge": "tests.report.judges.vowels", "report.prompts": 2, "report.max_new_tokens": 2}
        drawn["report.temperature"] = rng.choice([0.7, 1])
        drawn["report.judge_length"] = rng.choice(["control", "keep"])
    return drawn


def in_store(environment: dict[str, str], work: Callable[..., Any], root: str, options: dict[str, Any]) -> Any:
    os.environ |= environment
    return work(root, options)


def attempt(job: Job, start: Callable[..., list[Any]]) -> tuple[list[Any], str]:
    """Return each rank's result in the end, and how the first attempt was stopped."""
    from tests import mishaps, ranks

    if job.appended:
        return start(partial(mishaps.run_while_the_log_grows, more=job.appended), job.spread), ", on a growing log"
    if job.mishap is None:
        return start(ranks.run, job.spread), ""
    callbacks = {"trainer.callbacks": [*job.spread["trainer.callbacks"], job.mishap]}
    try:
        first = start(ranks.run, job.spread | callbacks)
    except AssertionError as error:  # a rank has ended, or the ranks hang
        if not job.mishap["class_path"].endswith("Die") or "the ranks hang" in str(error):
            raise
        return start(ranks.run, job.spread), ", after a kill"
    assert len({rank.code for rank in first}) == 1, "the ranks ended in different ways"
    if first[0].code not in (130, 143):  # it ended before the mishap was due
        return first, ""
    options = dict(job.spread)
    if job.edit:
        log = Path(options["data.train"])
        rows = log.read_text()
        if job.edit == "relabelled":
            log.write_text(re.sub(r'("(completion|chosen|content)": ")', r"\1So ", rows))
            assert all("data" in str(rank.error) for rank in start(ranks.run, options)), "other rows were resumed"
        if job.edit == "moved":
            options["data.train"] = str(log.with_suffix(".moved.jsonl"))
        Path(options["data.train"]).write_text(rows)
    return start(ranks.run, options), ", after a signal"


def outcome(job: Job, processes: Any, store: Any, folder: Path) -> str:
    """Run a job in one process and on its ranks, and return how they compare."""
    from tests import ranks

    alone = ranks.run(folder / "alone", job.alone)
    gc.collect()
    gc.freeze()  # a run forces several collections, and each would walk all that earlier jobs left
    root = f"s3://logs/{folder.name}" if job.in_bucket else str(folder / "spread")

    def start(work: Callable[..., Any], options: dict[str, Any]) -> list[Any]:
        return processes.run(partial(in_store, store.environment, work, root, options))

    spread, stop = attempt(job, start)
    if job.in_bucket and not spread[0].error:
        store.files.get(root, str(folder / "spread"), recursive=True)
        spread[0] = spread[0]._replace(root=folder / "spread")
    return judge(spread, alone) + stop


def judge(spread: list[Any], alone: Any) -> str:
    from tests.ranks import assert_same

    if alone.error:
        assert all(rank.error == alone.error for rank in spread), [rank.error for rank in spread]
        return "the same clear error"
    assert_same(spread[0], alone)
    return "the one-process result"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0, help="the first job's seed; the others count up from it")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3, 4], help="only the jobs on so many ranks")
    parser.add_argument("--only", type=int, nargs="+", help="these seeds, in place of --jobs and --seed")
    arguments = parser.parse_args()
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ |= {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}  # before `datasets` loads
        from lit_align._cli.process import quiet_libraries
        from tests import ranks, servers, tiny, vision

        quiet_libraries()
        policy = tiny.save(folder / "model")
        vision.save(folder / "smolvlm")
        for number in range(5):
            (folder / f"{number}.png").write_bytes(vision.png(number))
        seeds = arguments.only or range(arguments.seed, arguments.seed + arguments.jobs)
        jobs = {seed: job for seed in seeds if (job := draw(seed, policy, folder)).world in arguments.ranks}
        for world in sorted({job.world for job in jobs.values()}):
            with closing(ranks.Ranks(world)) as processes, servers.s3() as store:
                for seed, job in ((seed, job) for seed, job in jobs.items() if job.world == world):
                    try:
                        outcomes[outcome(job, processes, store, folder / f"job{seed}")] += 1
                    except AssertionError as error:
                        outcomes["wrong"] += 1
                        print(f"seed {seed}, {job}:\n{error}")
                    if outcomes.total() % 10 == 0 or outcomes.total() == len(jobs):
                        print(f"{outcomes.total()} of {len(jobs)}: {dict(outcomes)}", flush=True)
    sys.exit(1 if outcomes["wrong"] else 0)


if __name__ == "__main__":
    main()
