"""Measures what people's labels teach SmolLM2-135M-Instruct about keeping to a passage, beside TRL at its defaults.

Each prompt holds "fact: PASSAGE" on its first line. An entailment model that training never sees says whether the
passage supports a fresh reply. Copying would please it, so copies are counted too. Each side runs one epoch, in bf16.
From the checkout: python -m scripts.bench.grounded grounded.train.jsonl grounded.val.jsonl
"""

import argparse
import json
import random
import re
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from scripts.bench import jobs
from scripts.bench.logs import Row

POLICY = "HuggingFaceTB/SmolLM2-135M-Instruct"
JUDGE = "facebook/bart-large-mnli"
NEW_TOKENS, BATCH = 48, 50


def start(rows: list[Row], folder: Path) -> Any:
    """Return the model before any training."""
    return AutoModelForCausalLM.from_pretrained(POLICY, dtype=torch.float32)


def ours(rows: list[Row], folder: Path) -> Any:
    """Return the model after a job with no settings. It holds out some of the rows, as any job does."""
    return jobs.fit(Path(POLICY), rows, 0, trainer={"precision": "bf16-mixed", "limit_val_batches": 0}).policy


def trl(rows: list[Row], folder: Path) -> Any:
    """Return the model after TRL's KTO. Gradient checkpointing, which changes no result, is off to save time."""
    from trl import KTOConfig, KTOTrainer

    config = KTOConfig(str(folder), num_train_epochs=1, use_cpu=True, gradient_checkpointing=False, save_strategy="no")
    policy = start(rows, folder)
    KTOTrainer(policy, start(rows, folder), config, train_dataset=Dataset.from_list(rows)).train()
    return policy


def answer(model: Any, prompts: list[str]) -> list[str]:
    """Return a reply to each prompt, which transformers samples at temperature 1."""
    torch.manual_seed(0)
    tokenizer, replies = AutoTokenizer.from_pretrained(POLICY, padding_side="left"), []
    model = model.eval().bfloat16()
    for at in range(0, len(prompts), BATCH):
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts[at : at + BATCH]]
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, use_cache=True)
        replies += tokenizer.batch_decode(ids[:, batch["input_ids"].size(1) :], skip_special_tokens=True)
    return replies


def assess(judge: Any, prompt: str, reply: str) -> dict[str, Any]:
    """Return whether the passage supports a reply, and whether the reply copies half of it in one piece."""
    passage = prompt.split("\n")[0].removeprefix("fact: ")
    given, written = (re.findall(r"\w+", text.lower()) for text in (passage, reply))
    supported = bool(written) and judge({"text": passage, "text_pair": reply})["label"] == "entailment"
    copy = SequenceMatcher(None, given, written).find_longest_match().size >= len(given) / 2
    return {"reply": reply, "supported": supported, "copy": copy, "words": len(written)}


def print_table(results: dict[str, list[dict[str, Any]]]) -> None:
    """Print each model's shares, with its change from the start and that change's 95% interval."""
    print("| model | supported | change | copies | supported, and no copy | words |\n|---|---|---|---|---|---|")
    for name, replies in results.items():
        supported, copy, words = (np.array([each[key] for each in replies]) for key in ("supported", "copy", "words"))
        change = 100.0 * supported - [100 * each["supported"] for each in results["start"]]
        interval = f"{change.mean():+.1f} ± {1.96 * change.std() / len(change) ** 0.5:.1f}"
        shares = f"{copy.mean():.1%} | {(supported & ~copy).mean():.1%}"
        print(f"| {name} | {supported.mean():.1%} | {interval} | {shares} | {words.mean():.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path, help="its passages are in no training row")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument(
        "--output", type=Path, default=Path("runs/grounded"), help="a model found here is not run again"
    )
    args = parser.parse_args()
    train, val = ([json.loads(line) for line in path.read_bytes().splitlines()] for path in (args.train, args.val))
    rows = random.Random(0).sample(train, args.rows)
    prompts = random.Random(0).sample(sorted({row["prompt"][0]["content"] for row in val}), args.prompts)
    prompts.sort(key=len)
    args.output.mkdir(parents=True, exist_ok=True)
    results = {}
    with jobs.scratch(short_rows=False) as folder:
        judge = pipeline("text-classification", JUDGE, dtype=torch.bfloat16, device="cpu")
        for model in (start, trl, ours):
            path = args.output / f"{model.__name__}.json"
            if not path.exists():
                replies = answer(model(rows, folder), prompts)
                path.write_text(json.dumps([assess(judge, *pair) for pair in zip(prompts, replies, strict=True)]))
            results[model.__name__] = json.loads(path.read_text())
    print_table(results)


if __name__ == "__main__":
    main()
