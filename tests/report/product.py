"""A product whose true rate of thumbs up is a formula. Its model draws letters, and users like the letter a."""

import math
import random

from tests import tiny

LETTERS = "abcdefgh"
END = 0.15  # the chance that a reply ends, at each token


def save(folder, a=1 / 8, junk=0.0, end=END):
    """A model whose letters are `a` with this chance, whatever came before. `junk` is the chance of a digit."""
    model, tokenizer = tiny.model("phi"), tiny.tokenizer()
    chances = {letter: (1 - end - junk) * (a if letter == "a" else (1 - a) / 7) for letter in LETTERS}
    chances |= {"<|im_end|>": end, "7": junk + 1e-9}
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.fill_(-30)
    for token, chance in chances.items():
        model.lm_head.bias.data[tokenizer.convert_tokens_to_ids(token)] = math.log(chance)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def true_gain(a):
    """A reply's chance of a thumb up is 0.1, and 0.9 times its share of a. An empty one has no share."""
    return 0.9 * (a - 1 / 8) * (1 - END)


def log(count, seed=0, follows="reply"):
    """Thumbs on replies like the model's. They may follow the `reply`, only the `topic`, or `nothing`."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        topic, a = rng.choice(["cat", "sea"]), rng.random()
        length = 1 + int(rng.expovariate(END))
        reply = "".join(rng.choices(LETTERS, [7 * a, *[1 - a] * 7], k=min(length, 12)))
        chances = {"reply": 0.1 + 0.9 * reply.count("a") / len(reply), "topic": 0.2 + 0.7 * (topic == "cat")}
        liked = rng.random() < chances.get(follows, 0.5)
        rows.append({"prompt": f"{seed}{number} {topic}", "completion": reply, "label": liked, "topic": topic})
    return rows
