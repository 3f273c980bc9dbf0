"""From a command's arguments to its parsed settings."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import lightning as L
from jsonargparse import Namespace, _typehints
from lightning.pytorch.cli import LightningArgumentParser

from lit_align import losses
from lit_align._cli import ckpt_path, configs, mistakes, trainer
from lit_align._cli.flags import COMMANDS, OF_MANY_RUNS, RUN_SETTINGS
from lit_align._core.errors import folded
from lit_align._core.patching import patched
from lit_align.callbacks import Report
from lit_align.datamodule import PreferenceDataModule
from lit_align.module import AlignmentModule

ON_THE_SERVER = "(on the server)"  # stands for model.policy, which --server does not need


@cache
def parser_of(command: str) -> LightningArgumentParser:
    """Return a parser with the keys that `LightningCLI` would give our classes, and the command's flags."""
    parser = LightningArgumentParser(
        prog=f"lit-align {command}", exit_on_error=False, dump_header=[f"lightning.pytorch=={L.__version__}"]
    )
    parser.add_argument("-c", "--config", action="config")
    parser.add_argument("--seed_everything", type=bool | int, default=0)
    parser.add_lightning_class_args(L.Trainer, "trainer")
    parser.add_lightning_class_args(AlignmentModule, "model")
    parser.add_lightning_class_args(PreferenceDataModule, "data")
    parser.add_class_arguments(Report, "report")
    parser.set_defaults({f"trainer.{name}": value for name, value in trainer.DEFAULTS.items()})
    parser.set_defaults({"model.loss": {"class_path": "lit_align.losses.KTO"}})
    for name, flag in (RUN_SETTINGS | COMMANDS[command].flags).items():
        if flag.is_switch:
            parser.add_argument(f"--{name}", action="store_true")
        elif flag.default is None and not flag.required:
            parser.add_argument(f"--{name}", type=flag.kind | None)
        else:
            parser.add_argument(f"--{name}", type=flag.kind, default=flag.default, required=flag.required)
    return parser


def parse(command: str, arguments: list[str]) -> Namespace:
    """Return the settings that a command has with these arguments. Nothing is built."""
    configs.refuse_repeated(arguments)
    arguments = configs.replaced(arguments, configs.located)
    parser = parser_of(command)
    try:
        implied = ckpt_path.settings_of(command, arguments)
        if command == "sample" and any(word.partition("=")[0] == "--server" for word in arguments):
            implied = [f"--model.policy={ON_THE_SERVER}"]
        with _losses_in_any_case():
            return parser.parse_args([*implied, *configs.replaced(arguments, ckpt_path.upgraded)])
    except argparse.ArgumentError as error:
        defaults = parser.get_defaults()
        defaults["model.loss"] = None  # its arguments depend on the loss
        raise mistakes.explain(error, command, dict(defaults.items())) from None


def parse_flags(command: str, arguments: list[str]) -> argparse.Namespace:
    """Return the flags of a command that builds no model itself. Its `settings` are for the runs that it starts."""
    configs.refuse_repeated(arguments)
    parser = argparse.ArgumentParser(f"lit-align {command}", allow_abbrev=False, exit_on_error=False)
    for name, flag in COMMANDS[command].flags.items():
        parser.add_argument(f"--{name}", type=flag.kind, default=flag.default)
    if command not in OF_MANY_RUNS:
        return parser.parse_args(arguments)
    parser.add_argument("--config", "-c", action="append", default=[])
    flags, overrides = parser.parse_known_args(arguments)
    return argparse.Namespace(**vars(flags), settings=[*(f"--config={path}" for path in flags.config), *overrides])


@contextmanager
def _losses_in_any_case() -> Iterator[None]:
    """Take dpo, SimPO or apo_zero in a flag, a config or a loss's arguments. Only the parser's look-up sees all."""
    by_fold, resolve = {folded(name): name for name in losses.__all__}, _typehints.resolve_class_path_by_name

    def resolve_loss(base: Any, name: str) -> str:
        path = resolve(base, name)
        if path == name and isinstance(base, type) and issubclass(base, losses.Loss):
            return resolve(base, by_fold.get(folded(name), name))
        return path

    with patched(_typehints, "resolve_class_path_by_name", resolve_loss):
        yield
