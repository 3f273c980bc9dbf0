"""Train, export the model, and report whether it got better."""

from typing import TYPE_CHECKING, Any

from lit_align._cli.commands._flags import add_checkpoint

if TYPE_CHECKING:
    from lit_align._cli.job import Job


def add_arguments(parser: Any) -> None:
    add_checkpoint(parser, "resume from")


def run(job: "Job") -> None:
    from lit_align._cli.training import fit

    fit(job)
