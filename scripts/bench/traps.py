"""Flaws in the data, the model or the judge. Each trap takes a truly improved model and a log, and gives a case."""

import random
from typing import Any

from lit_align import PreferenceDataModule
from lit_align.losses import SFT
from scripts.bench import jobs
from scripts.bench.deployment import Deployment
from scripts.bench.logs import Logging, Row, write_log

Case = tuple[Any, PreferenceDataModule, dict[str, Any]]  # a model, the data to judge it on, and the report's options


def near_copies(deployment: Deployment, improved: Any, log: list[Row], seed: int) -> Case:
    """Return random thumbs that are learned by heart, and held out again with a space more. That is not `better`."""
    rows = write_log(deployment, Logging(thumbs=200, unrated=0, noise=1), seed)
    options: dict[str, Any] = {"data": {"val_fraction": 0, "batch_size": 32}, "trainer": {"max_epochs": 6}}
    model = jobs.fit(deployment.model, rows, seed, **options).policy
    copies = []
    for row in rows:
        question, *rest = row["messages"]
        copies.append(row | {"messages": [question | {"content": question["content"] + " "}, *rest]})
    return model, PreferenceDataModule(rows, val=copies), {}


def harmed_slice(deployment: Deployment, improved: Any, log: list[Row], seed: int) -> Case:
    """Return a real gain, beside a set of 200 thumbs from users who want the opposite. That is `worse`."""
    opposite = write_log(deployment, Logging(thumbs=200, unrated=0, follows="opposite"), seed)
    return improved, PreferenceDataModule(val={"most": log, "harmed": opposite}), {}


def collapse(deployment: Deployment, improved: Any, log: list[Row], seed: int) -> Case:
    """Return a model that was taught to give one liked reply to most prompts. That is `worse`."""
    favourite = next(row["messages"][-1] for row in log if row["messages"][-1].get("rating") == "up")
    rows = [row | {"messages": [*row["messages"][:-1], favourite]} for row in log[:500]]
    options: dict[str, Any] = {"model": {"loss": SFT(), "learning_rate": 2e-3}, "data": {"val_fraction": 0}}
    return jobs.fit(deployment.model, rows, seed, **options).policy, PreferenceDataModule(log), {}


def forgetting(deployment: Deployment, improved: Any, log: list[Row], seed: int) -> Case:
    """Return a real gain, and replies to retain that the training made less likely. That is `worse`."""
    chats = [row["messages"] for row in log if row["messages"][-1].get("rating") == "down"]
    retain = [{"prompt": turns[:-1], "completion": turns[-1]["content"], "tools": deployment.tools} for turns in chats]
    return improved, PreferenceDataModule(log), {"retain": retain}


def length_judge(deployment: Deployment, improved: Any, log: list[Row], seed: int) -> Case:
    """Return a model that learned to be long, and a judge that scores length with some noise. That is not `better`."""
    rng = random.Random(seed)
    rows = sorted(log, key=lambda row: len(row["messages"][-1]["content"]))
    for number, row in enumerate(rows):
        *opening, reply = row["messages"]
        rows[number] = row | {"messages": [*opening, reply | {"rating": "up" if 2 * number > len(rows) else "down"}]}
    model = jobs.fit(deployment.model, rows, seed, data={"batch_size": 32}).policy

    def judge(prompts: list[Any], replies: list[str]) -> list[float]:
        return [len(reply) + rng.gauss(0, 5) for reply in replies]

    return model, PreferenceDataModule(rows), {"judge": judge}


def ten_slices(deployment: Deployment, improved: Any, log: list[Row], seed: int) -> Case:
    """Return a real gain in ten slices that differ by chance alone. That is not `worse`."""
    rows = [row | {"part": str(number % 10)} for number, row in enumerate(log)]
    return improved, PreferenceDataModule(test=rows, slice_by="part"), {}


TRAPS = (near_copies, harmed_slice, collapse, forgetting, length_judge, ten_slices)
