"""Judges that the tests name by their import path."""

calls = []


def vowels(prompts, replies):
    calls.append((prompts, replies))
    return [sum(map(reply.count, "aeiou")) + len(reply) / 100 for reply in replies]


def one_short(prompts, replies):
    return [0] * (len(replies) - 1)


def not_finite(prompts, replies):
    return [float("nan")] * len(replies)


def words(prompts, replies):
    return ["good"] * len(replies)


def wanted_letters(prompts, replies, rows):
    return [sum(map(reply.count, row["letters"])) for reply, row in zip(replies, rows, strict=True)]


def other_letters(prompts, replies, rows):
    return [-score for score in wanted_letters(prompts, replies, rows)]


async def all_but_the_first(prompts, replies):
    return [None, *map(len, replies[1:])]


answered = 1.0  # the share of replies that `unsteady` scores


def unsteady(prompts, replies):
    return [reply.count("a") if at < answered * len(replies) else None for at, reply in enumerate(replies)]
