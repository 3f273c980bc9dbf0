"""What three rounds from thumbs alone teach the simulated products, with no settings.

The logs and seeds are those of `learning.py`, whose table has TRL's gain on them. The model that counts is the one that
`rounds` offers, or else the starting one. From the checkout: python -m scripts.bench.rounds [--products support]
"""

import argparse
import contextlib
import io
import json
from pathlib import Path
from statistics import mean
from tempfile import mkdtemp
from unittest.mock import patch

from lit_align._cli import commands
from scripts.bench import jobs
from scripts.bench.deployment import LONGEST_REPLY, Truth
from scripts.bench.learning import Bench, deployed
from scripts.bench.products import PRODUCTS


def run_here(arguments: list[str]) -> None:
    """Run a command in this process, which spares it the imports."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        commands.run([*arguments, "--report.require=none"])


class RoundsBench(Bench):
    """Also measures `rounds`."""

    def rounds(self, product: str, seed: int) -> Truth:
        """Return what users get from the best of three rounds."""

        def train() -> Path:
            folder, start = Path(mkdtemp(dir=self._scratch)), deployed(product).model
            (folder / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self._log(product, seed)))
            flags = [f"--model.policy={start}", f"--data.train={folder / 'log.jsonl'}", f"--seed_everything={seed}"]
            with patch("lit_align._sweep.jobs.launch", run_here):
                run_here(["rounds", *flags, f"--output={folder / 'rounds'}", f"--max_new_tokens={LONGEST_REPLY}"])
            return Path(json.loads((folder / "rounds/rounds.json").read_text())["best"] or start)

        return self._truth(product, f"three rounds, seed {seed}", train)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--products", nargs="+", default=list(PRODUCTS))
    parser.add_argument("--thumbs", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--replies", type=int, default=10_080, help="that each true rate rests on")
    parser.add_argument("--results", type=Path, default=jobs.MODELS / "learning.jsonl")
    arguments = parser.parse_args()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    print("| product | liked at the start | three rounds |\n|---|---|---|")
    with jobs.scratch() as scratch:
        bench = RoundsBench(arguments.results, scratch, arguments.thumbs, arguments.seeds, arguments.replies)
        for name in arguments.products:
            start = bench.start(name).liked
            gain = 100 * (mean(bench.rounds(name, seed).liked for seed in bench.seeds) - start)
            print(f"| `{name}` | {start:.1%} | {gain:+.1f} |", flush=True)


if __name__ == "__main__":
    main()
