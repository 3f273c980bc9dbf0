"""Measure what long conversations cost to prepare, and whether keeping each in one step costs learning.

The chats are in the made-up language of verdict_rates.py, with its planted preference. From the checkout:
python -m scripts.conversations [--write chats.jsonl]
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import lightning as L
import numpy as np

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._cli.terminal import quiet_libraries
from lit_align._core.batch import BatchSpec
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._models.tokenizer import load_tokenizer
from lit_align.losses import KTO
from scripts.verdict_rates import REAL, Bench
from tests import tiny

RATED_TURNS = 16
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ ' </s>' if m.role == 'assistant' }}{% endfor %}"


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


def planted_chats(bench: Bench, count: int) -> list[dict[str, Any]]:
    rows = bench.language.rows(bench.rng, count * RATED_TURNS, False, REAL)
    exchanges = [
        [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"], "rating": row["label"]},
        ]
        for row in rows
    ]
    return [{"messages": sum(exchanges[at : at + RATED_TURNS], [])} for at in range(0, len(rows), RATED_TURNS)]


def print_learning(folder: Path) -> None:
    bench = Bench(folder, seed=0, held_out=0)
    config = Path(bench.start, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 1024}))
    train, val = planted_chats(bench, 128), planted_chats(bench, 64)
    for grouped in (False, True):
        aurocs = []
        for seed in range(3):
            L.seed_everything(seed, verbose=False)
            module = AlignmentModule(bench.start, chat_template=TEMPLATE, loss=KTO(0.5), learning_rate=1e-3)
            data = PreferenceDataModule(train, val=val, batch_size=32, group_by_conversation=grouped)
            trainer = L.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
            trainer.fit(module, data)
            aurocs.append(trainer.callback_metrics["val/rewards/auroc"].item())
        print(f"group_by_conversation={grouped}: held-out AUROC {np.round(aurocs, 3)}", flush=True)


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
        print_learning(Path(folder))


if __name__ == "__main__":
    main()
