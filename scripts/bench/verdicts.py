"""Measures how often the verdict and the forecast are right, on simulated products whose true rate is known.

From the checkout: python -m scripts.bench.verdicts. Each run adds a line to --output, and is skipped the next time.
"""

import argparse
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from lit_align import PreferenceDataModule
from scripts.bench import jobs, traps
from scripts.bench.deployment import Deployment
from scripts.bench.logs import Logging, Row, write_log
from scripts.bench.products import PRODUCTS, UNSEEN

Run = dict[str, Any]  # a line of the output
Candidate = tuple[str, Logging, Callable[[], Any]]  # a name, the log that judges the model, and what makes the model

PLAIN = Logging(thumbs=2000, unrated=400)
LOGS = {
    "plain": PLAIN,
    "noisy": replace(PLAIN, noise=0.3),
    "mostly up": replace(PLAIN, up_share=0.85),
    "pairs": replace(PLAIN, pairs=True),
    "another writer": replace(PLAIN, own=False),
    "300 thumbs": replace(PLAIN, thumbs=300),
    "random thumbs": replace(PLAIN, thumbs=600, noise=1),
    "thumbs by topic": replace(PLAIN, thumbs=600, follows="topic"),
}
SMALL = replace(PLAIN, thumbs=800)
OPPOSITE = replace(SMALL, follows="opposite")


class Trial:
    """One product and seed, with models of many kinds: improved, unchanged, taught the opposite and damaged."""

    def __init__(self, deployment: Deployment, seed: int) -> None:
        self.deployment, self.seed = deployment, seed
        self.log: Callable[[Logging], list[Row]] = cache(self._write_log)
        self.default: Callable[[Logging], Any] = cache(self.train)

    def _write_log(self, logging: Logging) -> list[Row]:
        return write_log(self.deployment, logging, 100 * self.seed + [*LOGS.values(), SMALL, OPPOSITE].index(logging))

    def train(self, logging: Logging, **model: Any) -> Any:
        """Return the policy after one epoch on a log. It holds out the rows that the verdict will rest on."""
        options: dict[str, Any] = {"data": {"batch_size": 32}, "trainer": {"limit_val_batches": 0}}
        return jobs.fit(self.deployment.model, self.log(logging), self.seed, model=model, **options).policy

    def part_of(self, logging: Logging, share: float) -> Any:
        """Return the starting model, with a share of the change that the default job makes to its weights."""
        model, trained = self._start(), self.default(logging).state_dict()
        model.load_state_dict({name: old.lerp(trained[name], share) for name, old in model.state_dict().items()})
        return model

    @torch.no_grad()
    def shaken(self, scale: float) -> Any:
        """Return the starting model with noise on its weights."""
        model, rng = self._start(), torch.Generator().manual_seed(self.seed)
        for weight in model.parameters():
            weight += scale * weight.std() * torch.randn(weight.shape, generator=rng)
        return model

    def _start(self) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.deployment.model)

    def candidates(self) -> Iterator[Candidate]:
        """Yield each model with the log that judges it."""
        for name, logging in LOGS.items():
            yield f"default job, {name}", logging, partial(self.default, logging)
        for share in (0.02, 0.1, 0.4, 1.5):
            yield f"{share:g} of the default job", PLAIN, partial(self.part_of, PLAIN, share)
        yield "1.5 of the default job, noisy", LOGS["noisy"], partial(self.part_of, LOGS["noisy"], 1.5)
        for share in (0.1, 0.5, 1.0, 1.5):
            yield f"{share:g} of a job on opposite thumbs", SMALL, partial(self.part_of, OPPOSITE, share)
        for rate in (3e-4, 3e-3):
            yield f"no anchor, at {rate:g}", SMALL, partial(self.train, SMALL, anchor=0, learning_rate=rate)
        for name in ("random thumbs", "thumbs by topic"):
            yield f"no anchor, {name}", LOGS[name], partial(self.train, LOGS[name], anchor=0, learning_rate=1e-3)
        for scale in (0.05, 0.2, 0.4):
            yield f"noise of {scale:g} on the weights", SMALL, partial(self.shaken, scale)

    def runs(self, folder: Path, done: set[str], only: str) -> Iterator[Run]:
        """Yield the result of each candidate and trap whose name matches `only`, and is not `done`."""
        deployment = self.deployment
        before = cache(lambda: deployment.truth(deployment.model))

        def judge(model: Any, data: PreferenceDataModule, **options: Any) -> Run:
            return jobs.judge(deployment.model, model, deployment.tokenizer, data, folder, **options)

        for name, logging, make in self.candidates():
            if name not in done and re.search(only, name):
                model = make()
                truth = deployment.truth(model)
                found = judge(model, PreferenceDataModule(self.log(logging)))
                changes = {"true": truth.liked - before().liked, "garbled": truth.garbled - before().garbled}
                yield {"name": name, "thumbs": logging.thumbs} | changes | found
        for trap in traps.TRAPS:
            if trap.__name__ not in done and re.search(only, trap.__name__):
                model, data, options = trap(deployment, self.default(PLAIN), self.log(SMALL), self.seed)
                yield {"name": trap.__name__, "trap": True} | judge(model, data, **options)


def print_tables(runs: list[Run]) -> None:
    """Print the verdicts by the true change, the forecast beside the truth, and the verdicts on the traps."""
    rated = [run for run in runs if "true" in run]
    rows: dict[str, Callable[[Run], bool]] = {
        "none, or a loss": lambda run: run["true"] <= 0,
        "a gain of 10 points or more, from 2,000 thumbs": lambda run: run["true"] >= 0.1 and run["thumbs"] == 2000,
        "a gain of 5 to 10 points, from 2,000 thumbs": lambda run: 0.05 <= run["true"] < 0.1 and run["thumbs"] == 2000,
        "a loss of 10 points or more": lambda run: run["true"] <= -0.1,
        "within 2 points of none": lambda run: abs(run["true"]) <= 0.02,
        "within 10 points of none": lambda run: abs(run["true"]) < 0.1,
        "any": lambda run: True,
    }
    groups = {title: list(filter(belongs, rated)) for title, belongs in rows.items()}
    groups |= {trap.__name__: [run for run in runs if run["name"] == trap.__name__] for trap in traps.TRAPS}
    print("| true change in liked replies, or trap | runs | `better` | `worse` |\n|---|---|---|---|")
    for title, group in groups.items():
        counts = [sum(run["verdict"] == verdict for run in group) for verdict in ("better", "worse")]
        print(f"| {title} | {len(group)} |", *(f"{count} ({count / max(len(group), 1):.0%}) |" for count in counts))
    truth, forecast = np.array([(run["true"], run["forecast"]) for run in rated if run["forecast"] is not None]).T
    gains = truth >= 0.02
    print(f"\nOver {len(truth)} forecasts, the correlation with the truth is {np.corrcoef(truth, forecast)[0, 1]:.2f}.")
    print(f"Of true gains of 2 points or more, they show {forecast[gains].sum() / truth[gains].sum():.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("runs/verdicts.jsonl"))
    parser.add_argument("--products", nargs="*", choices=PRODUCTS, default=list(UNSEEN))
    parser.add_argument("--seeds", nargs="*", type=int, default=[7])
    parser.add_argument("--only", default="", help="a regular expression for the names of the runs")
    args = parser.parse_args()
    args.output.parent.mkdir(parents=True, exist_ok=True)
    with jobs.scratch() as folder, args.output.open("a") as file:
        for seed in args.seeds:
            for product in args.products:
                which = {"product": product, "seed": seed}
                done = {run["name"] for run in _read(args.output) if which.items() <= run.items()}
                for run in Trial(Deployment(product, jobs.MODELS), seed).runs(folder, done, args.only):
                    print(json.dumps(which | run), file=file, flush=True)
    print_tables(_read(args.output))


def _read(path: Path) -> list[Run]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


if __name__ == "__main__":
    main()
