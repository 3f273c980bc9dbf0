"""Run fit for each point of a grid of settings, and rank the runs."""

import argparse

from lit_align._cli.gate import exit_unless_met


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", "-c", action="append", default=[], help="The config that all runs share, as for fit.")
    add("--grid", help="Config keys and their values, as in '{model.loss.beta: [0.1, 0.5]}', or a YAML file of them.")
    add("--output", help="The sweep's folder. The same command continues after a stop.")
    parser.set_defaults(overrides=[])
    parser.epilog = "Any other setting goes to every run, as in --trainer.devices 8."


def run(options: argparse.Namespace) -> None:
    from lit_align._cli.parser import fit_options
    from lit_align._sweep.sweep import sweep

    exit_unless_met(*sweep(options, options.overrides, fit_options))
