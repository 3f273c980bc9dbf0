"""A small version of the controlled sentiment experiment of the DPO paper (arXiv 2305.18290, section 6.1).

distilgpt2 continues review openings, a sentiment classifier labels the continuations, and each run aligns the model
towards the positive ones. The same classifier then judges new continuations of openings that no run has seen.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align.losses import DPO, KTO

POLICY = "distilbert/distilgpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 16
SAMPLES = 4  # of each training opening; the most and the least positive make a pair
THINNING = 10  # one desirable row in this many is kept
RUNS = ["kto", "dpo", "thin-balanced", "thin-weighted", "thin-uncorrected"]

SUBJECTS = {
    "train": "movie film story plot acting cast script ending music dialogue director sequel series show book album "
    "game play episode documentary",
    "test": "novel soundtrack remake finale performance screenplay musical trailer production animation",
}
FRAMES = [
    "The {} was", "This {} is", "I thought the {} was", "Overall, the {} is", "In my opinion the {}",
    "To be honest, this {}", "My review: the {}", "I found the {}", "As for the {}, it", "For me, the {} felt",
    "Critics say the {} is", "What a {}. It", "In the end, the {}", "I have to say the {}", "The new {} has",
    "After this {}, I", "Frankly, the {} seems", "The whole {} feels", "My friends said the {}", "About the {}: I",
]  # fmt: skip


def openings(part: str) -> list[str]:
    return [frame.format(subject) for subject in SUBJECTS[part].split() for frame in FRAMES]


def settings(run: str, args: argparse.Namespace) -> tuple[float, float]:
    """The learning rate and beta."""
    return (args.dpo_rate, args.dpo_beta) if run == "dpo" else (args.kto_rate, args.kto_beta)


class Experiment:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.tokenizer = AutoTokenizer.from_pretrained(POLICY)
        self.start = AutoModelForCausalLM.from_pretrained(POLICY).eval()
        self.classifier = pipeline("text-classification", CLASSIFIER, device="cpu")

    @torch.no_grad()
    def sample(self, model: Any, prompts: list[str]) -> list[dict[str, Any]]:
        """Plain sampling at temperature 1, so that the summed token KL estimates the KL between whole continuations."""
        torch.manual_seed(self.seed)
        encoded, end = self.tokenizer(prompts).input_ids, self.tokenizer.eos_token_id
        rows: list[dict[str, Any]] = [{"prompt": prompt, "kl": 0.0} for prompt in prompts]
        for length in sorted({len(ids) for ids in encoded}):  # equal lengths need no padding
            alike = [i for i, ids in enumerate(encoded) if len(ids) == length]
            for batch in (alike[at : at + 64] for at in range(0, len(alike), 64)):
                inputs = torch.tensor([encoded[i] for i in batch])
                output = model.generate(
                    inputs,
                    attention_mask=torch.ones_like(inputs),
                    do_sample=True,
                    top_k=0,
                    max_new_tokens=NEW_TOKENS,
                    pad_token_id=end,
                    output_logits=True,
                    return_dict_in_generate=True,
                )
                if model is not self.start:
                    ours = torch.stack(output.logits, 1).log_softmax(-1)
                    theirs = self.start(output.sequences[:, :-1], logits_to_keep=ours.shape[1]).logits.log_softmax(-1)
                    kl = (ours.exp() * (ours - theirs)).sum(-1)
                for j, ids in enumerate(output.sequences[:, length:].tolist()):
                    ids = ids[: ids.index(end)] if end in ids else ids
                    rows[batch[j]] |= {"ids": ids, "text": self.tokenizer.decode(ids)}
                    if model is not self.start:
                        rows[batch[j]]["kl"] = kl[j, : len(ids) + 1].sum().item()
        labels = self.classifier([row["prompt"] + row["text"] for row in rows], batch_size=32)
        for row, label in zip(rows, labels, strict=True):
            row["positive"] = label["score"] if label["label"] == "POSITIVE" else 1 - label["score"]
        return rows

    def pairs(self) -> list[dict[str, str]]:
        rows = self.sample(self.start, [opening for opening in openings("train") for _ in range(SAMPLES)])
        pairs = []
        for at in range(0, len(rows), SAMPLES):
            worst, *_, best = sorted(rows[at : at + SAMPLES], key=lambda row: row["positive"])
            if worst["positive"] < 0.5 < best["positive"]:
                pairs.append({"prompt": best["prompt"], "chosen": best["text"], "rejected": worst["text"]})
        return pairs

    def align(self, run: str, pairs: list[dict[str, str]], args: argparse.Namespace) -> Any:
        """Every run takes the same number of steps, with the same number of replies in each."""
        L.seed_everything(self.seed)
        rows: list[dict[str, Any]] = pairs
        if run.startswith("thin"):
            kept = random.sample(pairs, len(pairs) // THINNING)
            rows = [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": True} for pair in kept]
            rows += [{"prompt": pair["prompt"], "completion": pair["rejected"], "label": False} for pair in pairs]
        weight = THINNING if run == "thin-weighted" else 1
        rate, beta = settings(run, args)
        loss = DPO(beta, sft_weight=args.dpo_sft_weight) if run == "dpo" else KTO(beta, desirable_weight=weight)
        module = AlignmentModule(POLICY, loss=loss, learning_rate=rate, cache_reference=True)
        data = PreferenceDataModule(
            rows,
            val_fraction=0,
            batch_size=8 if run == "dpo" else 16,
            balance="none" if run in ("thin-weighted", "thin-uncorrected") else "oversample",
        )
        L.Trainer(max_steps=args.steps, devices=1, barebones=True).fit(module, datamodule=data)
        return module.policy.cpu().eval()


def measure(rows: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    trigrams = [list(zip(row["ids"], row["ids"][1:], row["ids"][2:], strict=False)) for row in rows]
    return {
        "positive": np.array([100.0 * (row["positive"] > 0.5) for row in rows]),
        "kl": np.array([row["kl"] for row in rows]),
        "repetition": np.array([100 * (1 - len(set(grams)) / len(grams)) if grams else 0 for grams in trigrams]),
        "tokens": np.array([len(row["ids"]) for row in rows]),
    }


def with_interval(values: np.ndarray) -> str:
    """Each value is from another opening, so a bootstrap over values resamples by prompt."""
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(1)
    return "{:.1f} ({:.1f} to {:.1f})".format(values.mean(), *np.quantile(means, [0.025, 0.975]))


def print_table(results: dict[str, dict[str, np.ndarray]]) -> None:
    print("| run | positive, % | KL from the start, nats | repeated trigrams, change in points | tokens |")
    print("|---|---|---|---|---|")
    for run, result in results.items():
        columns = result["positive"], result["kl"], result["repetition"] - results["start"]["repetition"]
        print(f"| {run} | {' | '.join(map(with_interval, columns))} | {result['tokens'].mean():.1f} |")
    print(f"Repeated trigrams at the start: {results['start']['repetition'].mean():.1f}%")
    gain = {run: (result["positive"] - results["start"]["positive"]).mean() for run, result in results.items()}
    for run in (run for run in gain if run.startswith("thin") and gain.get("kto")):
        print(f"{run} keeps {gain[run] / gain['kto']:.0%} of KTO's gain")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("sentiment"), help="finished work in here is reused")
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--kto-rate", type=float, default=1e-4, help="the learning rate of the KTO runs")
    parser.add_argument("--kto-beta", type=float, default=0.1)
    parser.add_argument("--dpo-rate", type=float, default=3e-5)
    parser.add_argument("--dpo-beta", type=float, default=0.5)
    parser.add_argument("--dpo-sft-weight", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    experiment, unseen = Experiment(args.seed), openings("test")

    def stored(name: str, make: Any) -> Any:
        path = args.output / f"{name}.seed{args.seed}.json"
        if not path.exists():
            path.write_text(json.dumps(make()))
        return json.loads(path.read_text())

    pairs = stored("pairs", experiment.pairs)
    results = {"start": measure(stored("start", lambda: experiment.sample(experiment.start, unseen)))}
    for run in args.runs:
        name = "{}.steps{}.lr{:g}.beta{:g}".format(run, args.steps, *settings(run, args))
        name += f".sft{args.dpo_sft_weight:g}" * (run == "dpo")
        rows = stored(name, lambda run=run: experiment.sample(experiment.align(run, pairs, args), unseen))
        results[run] = measure(rows)
    print(f"\n{len(pairs)} training pairs, {len(unseen)} unseen openings; 95% intervals in brackets\n")
    print_table(results)


if __name__ == "__main__":
    main()
