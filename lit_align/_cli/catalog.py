"""The commands and their own flags. It imports no large library, so that `--help` answers at once."""

import argparse
import importlib
from types import ModuleType
from typing import Any

COMMANDS = {
    "fit": "Train, export the model, and report whether it got better.",
    "inspect": "Show what would be trained on. Loads the tokenizer and no weights.",
    "validate": "Log the metrics of data.val.",
    "test": "Log the metrics of data.test.",
    "predict": "Write each row's reward, to find wrong labels.",
    "export": "Turn a checkpoint of any strategy, or an adapter, into a Hugging Face folder.",
    "compare": "Report whether model.policy is better than model.reference, on data.test.",
    "sample": "Generate replies to the prompts of data.train, and score them as new training rows.",
    "sweep": "Run fit for each point of a grid of settings, and rank the runs.",
    "cache": "Show or clear the stored tokens and reference scores.",
}
LIGHTNINGS = ("fit", "validate", "test", "predict")
PLAIN = ("sweep", "cache")  # these take no model, data or trainer settings
OWN_FILE = ("sample", *PLAIN)  # each is a module of this package, with `add_arguments` and `run`
RUN_SETTINGS = ("val_every", "save_every", "keep_last", "keep_best")


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"lit_align._cli.{command}")


def plain_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"lit-align {command}", description=COMMANDS[command], allow_abbrev=False, exit_on_error=False
    )
    module_of(command).add_arguments(parser)
    return parser


def add_run_settings(parser: Any) -> None:
    """Only `fit` acts on them. They are in a run's config.yaml, so every command takes them."""
    add = parser.add_argument
    add("--val_every", type=int | None, help="Validate every N optimizer steps, in place of after each epoch.")
    add("--save_every", type=int | None, help="Save a checkpoint every N optimizer steps, in place of each half hour.")
    add("--keep_last", type=int, default=1, help="How many of the latest checkpoints stay. (default: 1)")
    add(
        "--keep_best",
        type=str | None,
        help="A metric, such as val/loss or val/rewards/auroc. The checkpoint that is best by it is kept, and becomes "
        "model/ and the subject of the report.",
    )


def add_flags(parser: Any, command: str) -> None:
    """The flags that a command has beside the settings."""
    add = parser.add_argument
    if command in OWN_FILE:
        module_of(command).add_arguments(parser)
    if command in (*LIGHTNINGS, "export"):
        verb = "resume from" if command == "fit" else "take the weights from"
        add("--ckpt_path", type=str | None, help=f"The checkpoint to {verb}: a path, `last` or `best`.")
        add("--weights_only", type=bool | None, help="false trusts any object in the checkpoint.")
    if command in ("validate", "test"):
        add("--verbose", type=bool, default=True, help="Print the metrics.")
    if command == "predict":
        add("--output", type=str, help="The file to write. By default predictions.jsonl in the run folder.")
        add("--return_predictions", type=bool | None, help=argparse.SUPPRESS)  # the file holds them
    if command == "inspect":
        add("--json", action="store_true", help="Print JSON, for programs.")
        add("--dump", type=str, help="Write the kept training examples here, as JSONL.")
    if command == "export":
        add("--output", type=str, required=True, help="The folder to write.")
        add("--merge", action="store_true", help="Merge a LoRA adapter into its model.")
        add("--dtype", type=str | None, help="bfloat16, float16 or float32. By default the starting model's.")
    if command == "compare":
        add("--output", type=str, help="The report's folder. By default a new run folder.")
