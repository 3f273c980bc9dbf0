"""Measure what long conversations cost to prepare.

From the checkout: python -m scripts.conversations [--write chats.jsonl]
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets

from lit_align._cli.terminal import quiet_libraries
from lit_align._core.batch import BatchSpec
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._models.tokenizer import load_tokenizer
from tests import tiny

RATED_TURNS = 16


def worded_chat(exchanges: int, rng: random.Random) -> dict[str, Any]:
    """Return a chat with questions of 5 to 15 words, and rated replies of 10 to 30."""
    turns: list[dict[str, Any]] = []
    for _ in range(exchanges):
        question, reply = (" ".join(rng.choices(tiny.WORDS, k=rng.randint(k, 3 * k))) for k in (5, 10))
        turns += [
            {"role": "user", "content": question},
            {"role": "assistant", "content": reply, "rating": rng.random() < 0.5},
        ]
    return {"messages": turns}


def print_preparation() -> None:
    spec = BatchSpec(load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), paired=False, needs_kl=True)
    for turns in (100, 100, 1000):  # the first is a warm-up
        rows = [worded_chat(turns // 2, random.Random()) for _ in range(5)]
        began = time.process_time()
        split = prepare(DataSettings(rows, val_fraction=0), spec)["train"]
        seconds, size = time.process_time() - began, split.table.paths[0].stat().st_size
        print(f"5 chats of {turns:,} turns: {seconds:.2f} s of CPU, {size / 1e6:.2f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--write", type=Path, help="only write chats of 16 rated turns here, for benchmark.py")
    given = parser.parse_args()
    if given.write:
        rng = random.Random(0)
        given.write.write_text("".join(json.dumps(worded_chat(RATED_TURNS, rng)) + "\n" for _ in range(32)))
        return
    quiet_libraries()
    with tempfile.TemporaryDirectory() as folder:
        datasets.config.HF_DATASETS_CACHE = Path(folder)
        print_preparation()


if __name__ == "__main__":
    main()
