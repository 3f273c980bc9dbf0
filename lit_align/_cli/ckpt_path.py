"""What `--ckpt_path` names, and the settings that come with it."""

import argparse
import inspect
from pathlib import Path
from typing import Any

import yaml

from lit_align._checkpoint.reading import read_metadata
from lit_align._checkpoint.trust import without_trust
from lit_align._checkpoint.upgrade import config_beside, read_config, upgrade_config
from lit_align._core.errors import UserError
from lit_align._core.secrets import without_secrets
from lit_align._lightning.run_folder import best_checkpoint, find_checkpoint, last_checkpoint, logs_under
from lit_align.module import AlignmentModule

_OURS = inspect.signature(AlignmentModule).parameters  # a subclass's checkpoint has settings of its own too


def resolve(
    asked: Any, root: Path, weights_only: bool | None, *, required: bool, resuming: bool = False
) -> Path | None:
    """Return the checkpoint that a path, `last` or `best` names."""
    if asked == "best":
        return best_checkpoint(root, weights_only)
    if asked != "last":
        found = find_checkpoint(asked or "")
        if asked and not found:
            raise UserError(f"There is no checkpoint at {without_secrets(str(asked))}.")
        return found
    found = last_checkpoint(root, weights_only, resuming=resuming)
    if found is None and required:
        raise UserError(f"There is no checkpoint in the newest run under {root}.")
    return found


def settings_of(command: str, arguments: list[str]) -> list[str]:
    """Return a checkpoint's settings, which go under the command line's where that names no config."""
    scan = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    scan.add_argument("--ckpt_path")
    scan.add_argument("--config", "-c")
    scan.add_argument("--model.policy", "--model", dest="policy")
    scan.add_argument("--trainer.default_root_dir", dest="root", default=".")
    scan.add_argument("--weights_only", type=lambda text: text.lower() != "false")
    found = scan.parse_known_args(arguments)[0]
    if not found.ckpt_path or found.config or (found.policy and command == "fit"):
        return []
    root = logs_under(found.root)
    checkpoint = resolve(found.ckpt_path, root, found.weights_only, required=True, resuming=command == "fit")
    assert checkpoint is not None
    settings = read_metadata(checkpoint, found.weights_only)["hyper_parameters"]
    config = config_beside(checkpoint)
    if config and not found.policy and command != "export":
        return ["--config", _run_config(config, named_by_user=False)]
    if not (settings["policy"] or found.policy):
        raise UserError("This checkpoint's policy was a model object. Name the model it started from: --model.policy.")
    return [
        "--model",
        yaml.safe_dump({name: value for name, value in settings.items() if value is not None and name in _OURS}),
    ]


def upgraded(given: str) -> str:
    """Return a value of `--config`, in today's form if it is a run's own config.yaml."""
    file = Path(given)
    if file.name == "config.yaml" and file.is_file() and (file.parent / "checkpoints").is_dir():
        return _run_config(file, named_by_user=True)
    return given


def _run_config(file: Path, *, named_by_user: bool) -> str:
    """Return the value for `--config`: the file's path, or its settings as text if they had to change."""
    config = upgrade_config(file)
    if not named_by_user and isinstance(config.get("model"), dict):  # the file came with the checkpoint
        config["model"] = without_trust(config["model"])
    return str(file) if config == read_config(file) else yaml.safe_dump(config, sort_keys=False)
