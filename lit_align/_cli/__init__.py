"""The command line."""

from lit_align._cli.process import main

__all__ = ["main"]
