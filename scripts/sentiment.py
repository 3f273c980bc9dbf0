"""A small version of the controlled sentiment experiment of the DPO paper (arXiv 2305.18290, section 6.1).

`sample` has distilgpt2 continue review openings, with a sentiment classifier as its judge, and `fit` aligns the model
towards the positive continuations. `sample` then judges continuations of openings that no run has seen.
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_align._cli import commands
from lit_align._cli.terminal import quiet_libraries
from lit_align._core import stats
from lit_align._report.replies import repetition

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 16
SAMPLES = 4  # of each training opening; the most and the least positive make a pair
THINNING = 10  # one desirable row in this many is kept
ROUNDS = 3
RUNS = ["kto", "dpo", "thin-balanced", "thin-weighted", "thin-uncorrected", "one-round", "three-rounds"]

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

Rows = list[dict[str, Any]]


def command(name: str, options: dict[str, Any]) -> None:
    """`lit-align NAME --KEY=VALUE ...`, in this process."""
    flags = [f"--{key}={value}" for key, value in options.items()]
    commands.run([name, "--trainer.devices=1", "--report.require=none", *flags])


def read(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def write(path: Path, rows: Rows) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def is_positive(score: float) -> bool:
    """A classifier's score is the log-probability of its label."""
    return bool(score > np.log(0.5))


class Experiment:
    """One seed's runs. Each step leaves a file in `folder`, and is skipped if that is there."""

    def __init__(self, args: argparse.Namespace, seed: int) -> None:
        self.args, self.seed = args, seed
        self.folder = args.output / f"seed{seed}-{args.openings}-{args.unseen}"
        self.folder.mkdir(parents=True, exist_ok=True)
        openings = self.openings("train", args.openings)
        self.thirds, self.unseen = [openings[i::ROUNDS] for i in range(ROUNDS)], self.openings("test", args.unseen)

    def openings(self, part: str, count: int) -> list[str]:
        every = [frame.format(subject) for subject in SUBJECTS[part].split() for frame in FRAMES]
        return random.Random(self.seed).sample(every, count)

    def sample(self, model: str, openings: list[str], name: str, n: int, draw: int) -> Rows:
        output = self.folder / f"{name}.jsonl"
        if not output.exists():
            prompts = write(self.folder / "prompts.jsonl", [{"prompt": opening} for opening in openings])
            options = {"n": n, "judge": JUDGE, "max_new_tokens": NEW_TOKENS, "seed_everything": 10 * self.seed + draw}
            command("sample", {"model.policy": model, "data.train": prompts, "output": output} | options)
        return read(output)

    def from_start(self) -> Rows:
        return [row for i in range(ROUNDS) for row in self.sample(POLICY, self.thirds[i], f"start{i}", SAMPLES, i)]

    def fit(self, model: str, rows: Rows, name: str, steps: int, options: dict[str, Any]) -> str:
        root = self.folder / name
        trained = root / "lightning_logs/version_0/model"
        if not trained.exists():
            shutil.rmtree(root, ignore_errors=True)
            data = {"data.train": write(self.folder / "rows.jsonl", rows), "data.val_fraction": 0}
            run = {"default_root_dir": root, "max_steps": steps, "max_epochs": -1, "enable_checkpointing": "false"}
            run = {f"trainer.{key}": value for key, value in run.items()} | {"seed_everything": self.seed}
            command("fit", {"model.policy": model, "model.cache_reference": "true"} | data | run | options)
        return str(trained)

    def rounds(self, name: str, options: dict[str, Any]) -> str:
        """Return the last model of `rounds`. Each samples for a third of the openings, and more are held out."""
        openings = [*self.thirds[0], *self.thirds[1][: len(self.thirds[0]) // 3]]
        prompts = write(self.folder / "prompts.jsonl", [{"prompt": opening} for opening in openings])
        sampling = {"n": SAMPLES, "judge": JUDGE, "max_new_tokens": NEW_TOKENS, "seed_everything": 10 * self.seed}
        run = {"trainer.max_steps": self.args.steps // ROUNDS, "trainer.max_epochs": -1}
        where = {"model.policy": POLICY, "data.train": prompts, "rounds": ROUNDS, "output": self.folder / name}
        command("rounds", where | sampling | run | options)
        return json.loads((self.folder / name / "rounds.json").read_bytes())["rounds"][-1]["model"]

    def align(self, run: str, name: str) -> str:
        """Every run judges the same number of replies, and takes the same number of steps of equally many."""
        args = self.args
        dpo = {"model.loss": "DPO", "model.loss.beta": args.dpo_beta, "model.loss.sft_weight": args.dpo_sft_weight}
        dpo |= {"model.learning_rate": args.dpo_rate, "data.batch_size": args.pairs}
        if run in ("one-round", "three-rounds"):  # no warm-up, of which three rounds would have three
            dpo |= {"model.lr_scheduler": "constant"}
        if run == "one-round":
            return self.fit(POLICY, self.from_start(), name, args.steps // ROUNDS * ROUNDS, dpo)
        if run == "three-rounds":
            return self.rounds(name, dpo)
        rows = clear_pairs(self.from_start())
        if run == "dpo":
            return self.fit(POLICY, rows, name, args.steps, dpo)
        if run.startswith("thin"):
            kept = random.Random(self.seed).sample(rows, len(rows) // THINNING)
            desirable = [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": True} for pair in kept]
            rows = desirable + [
                {"prompt": row["prompt"], "completion": row["rejected"], "label": False} for row in rows
            ]
        kto = {"model.loss": "KTO", "model.loss.beta": args.kto_beta, "model.learning_rate": args.kto_rate}
        kto["model.loss.desirable_weight"] = THINNING if run == "thin-weighted" else 1
        kto["data.balance"] = "none" if run in ("thin-weighted", "thin-uncorrected") else "oversample"
        return self.fit(POLICY, rows, name, args.steps, kto | {"data.batch_size": 2 * args.pairs})

    def result(self, run: str) -> Rows:
        """The measures of one continuation of each unseen opening."""
        args = self.args
        settings = [args.kto_rate, args.kto_beta, args.dpo_rate, args.dpo_beta, args.dpo_sft_weight]
        settings = settings[:2] if run.startswith(("kto", "thin")) else settings[2:]
        name = run if run == "start" else "_".join(map(str, [run, args.steps, args.pairs, *settings]))
        path = self.folder / f"{name}.measured.jsonl"
        if not path.exists():
            model = POLICY if run == "start" else self.align(run, name)
            write(path, measure(model, self.sample(model, self.unseen, f"{name}.unseen", 1, ROUNDS)))
        return read(path)


def clear_pairs(scored: Rows) -> Rows:
    """The best and the worst of each opening, where one is positive and the other is not, as KTO's labels need."""
    pairs = []
    for row in scored:
        worst, *_, best = sorted(zip(row["scores"], row["completions"], strict=True))
        if is_positive(best[0]) and not is_positive(worst[0]):
            pairs.append({"prompt": row["prompt"], "chosen": best[1], "rejected": worst[1]})
    return pairs


@torch.no_grad()
def measure(trained: str, rows: Rows) -> Rows:
    """The samples are at temperature 1, so the KL summed over their tokens estimates that of whole continuations."""
    tokenizer = AutoTokenizer.from_pretrained(POLICY)
    models = [AutoModelForCausalLM.from_pretrained(name) for name in (trained, POLICY) if trained != POLICY]
    measured = []
    for row in rows:
        prompt, kl = tokenizer.encode(row["prompt"]), 0.0
        reply = row["completion_ids"][0][: -1 if row["ended"][0] else None]
        if models:
            ids = torch.tensor([prompt + reply[: NEW_TOKENS - 1]])
            drawn = ids.size(1) - len(prompt) + 1
            ours, theirs = (model(ids, logits_to_keep=drawn).logits.log_softmax(-1) for model in models)
            kl = (ours.exp() * (ours - theirs)).sum().item()
        shares = {"positive": 100.0 * is_positive(row["scores"][0]), "repetition": 100 * repetition(reply)}
        measured.append({"prompt": row["prompt"], "kl": kl, "tokens": len(reply)} | shares)
    return measured


def print_table(results: dict[str, list[Rows]]) -> None:
    """Each run has a list of rows for each seed. Intervals resample the openings, and do not cover the seeds."""

    def column(run: str, name: str) -> np.ndarray:
        return np.array([row[name] for rows in results[run] for row in rows])

    def show(values: np.ndarray, spec: str = ".1f") -> str:
        return stats.show(stats.mean(values, column("start", "prompt")), spec)

    names = ("positive", "kl", "repetition")
    print("| run | positive, % | KL from the start, nats | repeated trigrams, % | tokens | positive by seed, % |")
    print("|---|---|---|---|---|---|")
    for run, seeds in results.items():
        cells = [*(show(column(run, name)) for name in names), f"{column(run, 'tokens').mean():.1f}"]
        by_seed = ", ".join(f"{np.mean([row['positive'] for row in rows]):.0f}" for rows in seeds)
        print(f"| {run} | {' | '.join(cells)} | {by_seed} |")
    if {"one-round", "three-rounds"} <= results.keys():
        gaps = [show(column("three-rounds", name) - column("one-round", name), "+.1f") for name in names]
        print(f"| three rounds less one | {' | '.join(gaps)} | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, default=Path("sentiment"), help="finished work in here is reused")
    add("--runs", nargs="*", choices=RUNS, default=RUNS[:5])
    add("--seeds", nargs="*", type=int, default=[0])
    add("--openings", type=int, default=400, help="to train on")
    add("--unseen", type=int, default=200, help="openings to judge on")
    add("--steps", type=int, default=40)
    add("--pairs", type=int, default=8, help="in a step; KTO takes twice as many replies")
    add("--kto-rate", type=float, default=1e-4)
    add("--kto-beta", type=float, default=0.1)
    add("--dpo-rate", type=float, default=3e-5, help="also of the rounds, which train with DPO")
    add("--dpo-beta", type=float, default=0.5)
    add("--dpo-sft-weight", type=float, default=0.0)
    args = parser.parse_args()
    quiet_libraries()
    results: dict[str, list[Rows]] = {run: [] for run in ("start", *args.runs)}
    for seed in args.seeds:
        experiment = Experiment(args, seed)
        for run, seeds in results.items():
            seeds.append(experiment.result(run))
    print()
    print_table(results)


if __name__ == "__main__":
    main()
