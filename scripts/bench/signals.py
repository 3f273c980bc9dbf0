"""Measures what retries and edits add to thumbs, on the simulated help desk: python -m scripts.bench.signals"""

from scripts.bench.deployment import Deployment
from scripts.bench.jobs import MODELS, fit, scratch
from scripts.bench.logs import Logging, write_log

LOGGING = Logging(thumbs=300, unrated=9700, signals=True)  # 3% of the chats have a thumb
SEEDS = (0, 1, 2)


def main() -> None:
    """Print the true share of liked replies at the start, and after the default job with and without the signals."""
    with scratch():
        deployment = Deployment("support", MODELS)
        print(f"start: {deployment.truth(deployment.model)}")
        for seed in SEEDS:
            rows = write_log(deployment, LOGGING, seed)
            for signals in None, ["retry", "edit"]:
                module = fit(deployment.model, rows, seed, data={"signals": signals})
                print(f"seed {seed}, signals {signals}: {deployment.truth(module.policy)}", flush=True)


if __name__ == "__main__":
    main()
