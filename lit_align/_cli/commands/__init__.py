"""The commands. Each module has `add_arguments(parser)` and `run(job)`, and its docstring is its help.

They import large libraries only inside `run`, so that `--help` answers at once.
"""

import argparse
import importlib
from types import ModuleType

COMMANDS = ("fit", "inspect", "validate", "test", "predict", "export", "compare", "sample", "rounds", "sweep", "cache")
WITH_TRAINER = ("fit", "validate", "test", "predict")
WITHOUT_SETTINGS = ("rounds", "sweep", "cache")  # their job is only their own flags, and any others as `overrides`


def module_of(command: str) -> ModuleType:
    """Return the command's module."""
    return importlib.import_module(f"{__name__}.{command}")


def summary_of(command: str) -> str:
    """Return the sentence that says what the command does."""
    return str(module_of(command).__doc__)


def own_parser(command: str) -> argparse.ArgumentParser:
    """Return the whole parser of a command that takes no model, data or trainer settings."""
    parser = argparse.ArgumentParser(
        f"lit-align {command}", description=summary_of(command), allow_abbrev=False, exit_on_error=False
    )
    module_of(command).add_arguments(parser)
    return parser
