"""Sample, train and judge, for several rounds on the model's own replies."""

import argparse

from lit_align._cli.commands._flags import SAMPLING, add_sampling
from lit_align._cli.gate import exit_unless_met


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", "-c", action="append", default=[], help="The config of each round, as for fit.")
    add("--rounds", type=int, default=3, help="The most rounds. They stop at the first that is worse.")
    add("--output", help="The folder of the rounds. The same command continues after a stop.")
    add_sampling(parser)
    parser.set_defaults(overrides=[])
    parser.epilog = "--data.train names the prompts. Any other setting goes to every round, as in --trainer.devices 8."


def run(options: argparse.Namespace) -> None:
    from lit_align._cli.parser import fit_options
    from lit_align._sweep.rounds import rounds

    sampling = {name: getattr(options, name) for name in SAMPLING}
    exit_unless_met(*rounds(options, sampling, fit_options))
