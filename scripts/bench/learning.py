"""What a job with no settings teaches the simulated products, beside TRL's KTO at the best of five rates.

Each figure is the mean of the seeds. Runs are appended to the results file as they end, and are not repeated. From the
checkout: python -m scripts.bench.learning [rates] [weeks] [products] [skewed] [rounds] [partners]
"""

import argparse
import json
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from statistics import mean
from tempfile import mkdtemp
from typing import Any

from datasets import Dataset
from transformers import AutoModelForCausalLM

from lit_align.losses import KTO
from scripts.bench import jobs
from scripts.bench.deployment import LONGEST_REPLY, Deployment, Truth
from scripts.bench.logs import Logging, Row, write_log
from scripts.bench.products import PRODUCTS

RATES = (1e-4, 5e-4, 2e-3)
TRL_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
SKEWED = 0.85  # the share of thumbs up
WEEKS = 3


@cache
def deployed(product: str) -> Deployment:
    return Deployment(product, jobs.MODELS)


class Bench:
    """Measures runs, or recalls them from the results file."""

    def __init__(self, results: Path, scratch: Path, thumbs: int, seeds: int, replies: int) -> None:
        self._results, self._scratch, self._thumbs, self._replies = results, scratch, thumbs, replies
        self.seeds = range(100, 100 + seeds)  # no default was tuned on these
        lines = results.read_text().splitlines() if results.exists() else []
        self._known = {name: Truth(*truth) for name, truth in map(json.loads, lines)}

    def _truth(self, product: str, run: str, train: Callable[[], Any]) -> Truth:
        name = f"{product}, {self._thumbs} thumbs, {self._replies} replies, {run}"
        if name not in self._known:
            self._known[name] = deployed(product).truth(train(), self._replies)
            with self._results.open("a") as file:
                print(json.dumps([name, self._known[name]]), file=file)
        return self._known[name]

    def _log(self, product: str, seed: int, up_share: float | None = None, model: Path | None = None) -> list[Row]:
        logging = Logging(self._thumbs, unrated=self._thumbs // 2, up_share=up_share)
        return write_log(deployed(product), logging, seed, model)

    def start(self, product: str) -> Truth:
        """Return what users get from the starting model."""
        return self._truth(product, "the start", lambda: deployed(product).model)

    def ours(self, product: str, seed: int, rate: float | None = None, up_share: float | None = None) -> Truth:
        """Return what they get after one epoch with no settings, or with the rate alone."""

        def train() -> Any:
            rows = self._log(product, seed, up_share)
            return jobs.fit(deployed(product).model, rows, seed, model={"learning_rate": rate}).policy

        return self._truth(product, f"rate {rate}, up {up_share}, seed {seed}", train)

    def all_partners(self, product: str, seed: int) -> Truth:
        """Return what they get where KTO's KL estimate scores every partner."""

        def train() -> Any:
            settings = {"loss": KTO(kl_estimate="full")}
            return jobs.fit(deployed(product).model, self._log(product, seed), seed, model=settings).policy

        return self._truth(product, f"all partners, seed {seed}", train)

    def week(self, product: str, seed: int, week: int) -> Truth:
        """Return what they get after so many weeks, each trained on the log that the last week's model wrote."""

        def model_of(week: int) -> Path:
            folder = self._scratch / f"{product}-{seed}-{week}" if week else deployed(product).model
            if not folder.exists():
                before = model_of(week - 1)
                jobs.fit(before, self._log(product, seed + 1000 * week, model=before), seed).save_pretrained(folder)
            return folder

        return self._truth(product, f"week {week}, seed {seed}", partial(model_of, week))

    def trl(self, product: str, seed: int, rate: float) -> Truth:
        """Return what they get from TRL's KTO, on all thumbs of the same log."""

        def train() -> Any:
            return fit_with_trl(deployed(product), self._log(product, seed), rate, seed, self._scratch)

        return self._truth(product, f"TRL, rate {rate}, seed {seed}", train)

    def rounds(self, product: str, seed: int) -> Truth:
        """Return what they get from three rounds: the model that `rounds` offers, or else the starting one."""

        def train() -> Path:
            folder, start = Path(mkdtemp(dir=self._scratch)), deployed(product).model
            (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self._log(product, seed)))
            flags = [f"--model.policy={start}", f"--data.train={folder / 'log.jsonl'}", f"--seed_everything={seed}"]
            jobs.run_here(["rounds", *flags, f"--output={folder / 'rounds'}", f"--max_new_tokens={LONGEST_REPLY}"])
            return Path(json.loads((folder / "rounds/rounds.json").read_text())["best"] or start)

        return self._truth(product, f"three rounds, seed {seed}", train)

    def gain(self, product: str, run: Callable[[int], Truth]) -> float:
        """Return the mean gain of a run over the seeds, in points."""
        return 100 * (mean(run(seed).liked for seed in self.seeds) - self.start(product).liked)

    def best_of_trl(self, product: str) -> tuple[float, float]:
        """Return TRL's best gain and its rate. The two rates that do best on the first seed get all seeds."""
        finalists = sorted(TRL_RATES, key=lambda rate: self.trl(product, self.seeds[0], rate).liked)[-2:]
        return max((self.gain(product, partial(self.trl, product, rate=rate)), rate) for rate in finalists)


def fit_with_trl(deployment: Deployment, rows: list[Row], rate: float, seed: int, folder: Path) -> Any:
    """Return the model after one epoch at TRL's defaults, but for the rate and for fp32 on the CPU."""
    import trl

    examples = []
    for *turns, reply in (row["messages"] for row in rows):
        if "rating" in reply:
            prompt = deployment.tokenizer.apply_chat_template(
                turns, tools=deployment.tools, tokenize=False, add_generation_prompt=True
            )
            examples.append({"prompt": prompt, "completion": reply["content"], "label": reply["rating"] == "up"})
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    config = trl.KTOConfig(str(folder), learning_rate=rate, num_train_epochs=1, seed=seed, **plain)
    policy, reference = (AutoModelForCausalLM.from_pretrained(deployment.model) for _ in range(2))
    with jobs.silence():
        data = Dataset.from_list(examples)
        trl.KTOTrainer(policy, reference, config, train_dataset=data, processing_class=deployment.tokenizer).train()
    policy.config.use_cache = True  # its Trainer turns this off
    return policy.eval()


def show(name: str, truths: list[Truth]) -> None:
    shares = (mean(getattr(truth, field) or 0 for truth in truths) for field in Truth._fields)
    print(f"| {name} | " + " | ".join(f"{share:.1%}" for share in shares) + " |", flush=True)


def rates(bench: Bench, _: list[str]) -> None:
    print("| `support` | liked | right | garbled | calls |\n|---|---|---|---|---|")
    show("the start", [bench.start("support")])
    for rate in (None, *RATES):
        show(f"{rate:g}" if rate else "no settings", [bench.ours("support", seed, rate) for seed in bench.seeds])


def weeks(bench: Bench, _: list[str]) -> None:
    print("| `support` | liked | right | garbled | calls |\n|---|---|---|---|---|")
    for week in range(1, WEEKS + 1):
        show(f"week {week}", [bench.week("support", seed, week) for seed in bench.seeds])


def products(bench: Bench, names: list[str]) -> None:
    """Print the gains in points."""
    print("| product | liked at the start | no settings | TRL at its best rate |\n|---|---|---|---|")
    for name in names:
        ours = bench.gain(name, partial(bench.ours, name))
        theirs, rate = bench.best_of_trl(name)
        print(f"| `{name}` | {bench.start(name).liked:.1%} | {ours:+.1f} | {theirs:+.1f} at {rate:g} |", flush=True)


def show_gains(title: str, bench: Bench, names: list[str], run: Callable[[str, int], Truth]) -> None:
    print(f"| product | {title} |\n|---|---|")
    for name in names:
        print(f"| `{name}` | {bench.gain(name, partial(run, name)):+.1f} |", flush=True)


def skewed(bench: Bench, names: list[str]) -> None:
    show_gains(f"{SKEWED:.0%} thumbs up", bench, names, partial(bench.ours, up_share=SKEWED))


def rounds(bench: Bench, names: list[str]) -> None:
    show_gains("three rounds", bench, names, bench.rounds)


def partners(bench: Bench, names: list[str]) -> None:
    show_gains("all KL partners", bench, names, bench.all_partners)


def main() -> None:
    tables = {table.__name__: table for table in (rates, weeks, products, skewed, rounds, partners)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(tables), help=", ".join(tables))
    parser.add_argument("--products", nargs="+", default=list(PRODUCTS))
    parser.add_argument("--thumbs", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--replies", type=int, default=10_080, help="that each true rate rests on")
    parser.add_argument("--results", type=Path, default=jobs.MODELS / "learning.jsonl")
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    with jobs.scratch() as scratch:
        bench = Bench(arguments.results, scratch, arguments.thumbs, arguments.seeds, arguments.replies)
        for name in arguments.tables:
            tables[name](bench, arguments.products)
            print()


if __name__ == "__main__":
    main()
