"""A simulated product's log, with the thumbs that its users gave."""

import random
from dataclasses import dataclass
from typing import Any, Literal

from scripts.bench.deployment import Deployment, Turn

Row = dict[str, Any]

RETRY_CHANCE = {True: 0.02, False: 0.18}  # by whether the user was happy
EDIT_CHANCE = 0.03  # of a reply that left the user unhappy


@dataclass(frozen=True)
class Logging:
    """What real logs differ in."""

    thumbs: int = 2000  # or half as many pairs
    unrated: int = 1000  # chats that nobody rated
    up_share: float | None = None  # of the thumbs, where happy users vote more or less often than others
    noise: float = 0.0  # the share of thumbs that are a coin's toss
    follows: Literal["reply", "topic", "opposite"] = "reply"  # what decides a thumb
    pairs: bool = False
    own: bool = True  # the deployed model wrote the replies. Otherwise a writer with another habit did
    signals: bool = False  # unhappy users sometimes retry or edit


def write_log(deployment: Deployment, logging: Logging, seed: int, model: Any = None) -> list[Row]:
    """Return the rows of a log. By default the model that the product started from wrote it."""
    rng, product = random.Random(seed), deployment.product
    count = logging.thumbs // 2 if logging.pairs else logging.thumbs * (3 if logging.up_share else 1) + logging.unrated
    topics = rng.choices(list(product.questions), k=count)
    openings = [deployment.opening(rng, topic) for topic in topics]
    each = 2 if logging.pairs or logging.signals else 1
    if logging.own:
        replies = deployment.answer(model or deployment.model, openings, each, seed)
    else:  # the shorter of two replies
        replies = [min([product.reply(rng, topic) for _ in "ab"], key=len) for topic in topics for _ in range(each)]
    wanted = {True: logging.thumbs, False: logging.thumbs}
    if logging.up_share:
        wanted = {True: round(logging.up_share * logging.thumbs), False: round((1 - logging.up_share) * logging.thumbs)}
    rows, rated = [], 0
    for number, (topic, opening) in enumerate(zip(topics, openings, strict=True)):
        texts = [text.replace("<|im_start|>", "") or "." for text in replies[number * each : (number + 1) * each]]
        happy = [rng.random() < _chance(deployment, logging, topic, text) for text in texts]
        row: Row = {"topic": topic}
        if deployment.tools:
            row["tools"] = deployment.tools
        answers: list[Turn] = [{"role": "assistant", "content": text} for text in texts]
        if logging.pairs:
            winner = rng.randrange(2) if happy[0] == happy[1] else happy.index(True)
            rows.append(row | {"prompt": opening, "chosen": [answers[winner]], "rejected": [answers[1 - winner]]})
            continue
        if number >= logging.unrated:
            if rated == logging.thumbs or not wanted[happy[0]]:
                continue
            answers[0]["rating"] = "up" if happy[0] else "down"
            wanted[happy[0]] -= 1
            rated += 1
        turns = [*opening, answers[0]]
        if logging.signals:
            turns = _with_signals(deployment, rng, topic, opening, answers, happy[0])
        rows.append(row | {"messages": turns})
    rng.shuffle(rows)
    return rows


def _chance(deployment: Deployment, logging: Logging, topic: str, reply: str) -> float:
    """Return the chance that a user is happy with a reply."""
    chance = deployment.product.rate(topic, reply)[1]
    if logging.follows == "topic":
        chance = 0.9 if list(deployment.product.questions).index(topic) % 2 else 0.4
    if logging.follows == "opposite":
        chance = 1 - chance
    return logging.noise / 2 + (1 - logging.noise) * chance


def _with_signals(
    deployment: Deployment, rng: random.Random, topic: str, opening: list[Turn], answers: list[Turn], happy: bool
) -> list[Turn]:
    """Return a chat as a tree, in which the user may edit the first answer, or ask for the second, and then goes on."""
    turns = [turn | {"id": f"m{at}", "parent_id": f"m{at - 1}" if at else None} for at, turn in enumerate(opening)]
    question = turns[-1]["id"]
    turns.append(answers[0] | {"id": "first", "parent_id": question})
    if not happy and rng.random() < EDIT_CHANCE:
        drafts = [deployment.product.reply(rng, topic) for _ in range(8)]
        turns[-1]["edited_content"] = max(drafts, key=lambda draft: deployment.product.rate(topic, draft)[1])
    if rng.random() < RETRY_CHANCE[happy]:
        turns.append(answers[1] | {"id": "second", "parent_id": question})
    return [*turns, {"role": "user", "content": "Thanks.", "id": "last", "parent_id": turns[-1]["id"]}]
