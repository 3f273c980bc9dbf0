"""Measures the forecast and the default rate on a pretrained model, whose users like positive continuations.

distilgpt2 continues the openings of reviews. A sentiment classifier that training never sees gives each continuation a
chance of a thumb up, from 0.15 to 0.85. All runs in bf16. From the checkout: python -m scripts.bench.sentiment
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from lit_align import PreferenceDataModule
from scripts.bench import jobs
from scripts.bench.logs import Row

POLICY = "distilbert/distilgpt2"
RATER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS, THUMBS, NOISE, BATCH = 10, 1000, 0.3, 100
SUBJECTS = (
    "movie film story plot acting cast script ending music dialogue director sequel series show book album game play "
    "episode documentary novel soundtrack remake finale performance screenplay musical trailer production animation"
)
FRAMES = [
    "The {} was", "This {} is", "I thought the {} was", "Overall, the {} is", "In my opinion the {}",
    "To be honest, this {}", "My review: the {}", "I found the {}", "As for the {}, it", "For me, the {} felt",
    "Critics say the {} is", "What a {}. It", "In the end, the {}", "I have to say the {}", "The new {} has",
    "After this {}, I", "Frankly, the {} seems", "The whole {} feels", "My friends said the {}", "About the {}: I",
]  # fmt: skip
OPENINGS = [frame.format(subject) for subject in SUBJECTS.split() for frame in FRAMES]


class Reviews:
    """The product: what a model writes, and what the hidden rater makes of it."""

    def __init__(self) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(POLICY, padding_side="left", pad_token="<|endoftext|>")
        self._rater = AutoModelForSequenceClassification.from_pretrained(RATER)
        self._rater_tokenizer = AutoTokenizer.from_pretrained(RATER)

    @torch.no_grad()
    @torch.autocast("cpu", torch.bfloat16)
    def sample(self, model: Any, count: int, seed: int) -> list[Row]:
        """Return so many continuations at temperature 1, each with its `chance` of a thumb up."""
        torch.manual_seed(seed)
        openings, rows = random.Random(seed).choices(OPENINGS, k=count), []
        for start in range(0, count, BATCH):
            prompts = openings[start : start + BATCH]
            batch = self.tokenizer(prompts, padding=True, return_tensors="pt")
            options = {"do_sample": True, "top_k": 0, "pad_token_id": self.tokenizer.eos_token_id}
            ids = model.eval().generate(**batch, max_new_tokens=NEW_TOKENS, **options)[:, batch.input_ids.size(1) :]
            replies = self.tokenizer.batch_decode(ids, skip_special_tokens=True)
            texts = self._rater_tokenizer(list(map(str.__add__, prompts, replies)), padding=True, return_tensors="pt")
            chances = NOISE / 2 + (1 - NOISE) * self._rater(**texts).logits.float().softmax(1)[:, 1]
            for prompt, reply, chance in zip(prompts, replies, chances.tolist(), strict=True):
                rows.append({"prompt": prompt, "completion": reply, "ended": False, "chance": chance})
        return rows

    def truth(self, model: Any) -> float:
        """Return the mean chance of a thumb up, over 1,000 fresh continuations. It is good to about 2 points."""
        return sum(row["chance"] for row in self.sample(model, 1000, seed=1)) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/sentiment.jsonl"), help="gets a line for each run")
    parser.add_argument("--factors", nargs="*", type=float, default=[0.25, 4], help="of the default rate, to try too")
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with jobs.scratch() as folder, args.output.open("w") as file:
        reviews, start, rng = Reviews(), AutoModelForCausalLM.from_pretrained(POLICY), random.Random(0)
        written, before = reviews.sample(start, THUMBS, seed=0), reviews.truth(start)
        written = [row for row in written if row["completion"].strip()]

        def run(name: str, rows: list[Row], rate: float | None) -> float:
            options: dict[str, Any] = {
                "data": {"batch_size": 16},
                "trainer": {"limit_val_batches": 0, "precision": "bf16-mixed"},
            }
            module = jobs.fit(Path(POLICY), rows, 0, model={"learning_rate": rate}, **options)
            found = {"name": name, "rate": module.learning_rate, "true": reviews.truth(module.policy) - before}
            models = POLICY, module.policy, reviews.tokenizer
            with torch.autocast("cpu", torch.bfloat16):
                found |= jobs.judge(*models, PreferenceDataModule(rows), folder, max_new_tokens=NEW_TOKENS)
            print(json.dumps(found), file=file, flush=True)
            print(found, flush=True)
            return module.learning_rate

        thumbs = [row | {"label": rng.random() < row["chance"]} for row in written]
        default = run("no settings", thumbs, None)
        run("random thumbs", [row | {"label": rng.random() < 0.5} for row in written], None)
        for factor in args.factors:
            run(f"{factor:g} times the rate", thumbs, factor * default)


if __name__ == "__main__":
    main()
