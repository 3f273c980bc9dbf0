"""What a command is given to work with."""

import inspect
import os
import pkgutil
from pathlib import Path
from typing import Any

import lightning as L
import torch
import yaml
from jsonargparse import Namespace
from lightning.pytorch.utilities import rank_zero_only

from lit_align._checkpoint.upgrade import CONFIG_HEADER
from lit_align._cli import trainer as trainer_config
from lit_align._cli.flags import RUN_SETTINGS
from lit_align._cli.parser import parse, parser_of
from lit_align._core.errors import UserError
from lit_align._core.secrets import without_secrets
from lit_align._lightning.run_folder import logs_under
from lit_align.callbacks import Report
from lit_align.datamodule import PreferenceDataModule
from lit_align.module import AlignmentModule


class Job:
    """A command's parsed settings, and the objects that they describe. No weights are loaded, and no data is read."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command, self.arguments = command, arguments
        self.options = parse(command, arguments)
        if self.options.trainer.num_nodes > 1 and "RANK" not in os.environ:
            # With no launcher, each machine's process takes itself for the first rank until there is a Trainer.
            vars(rank_zero_only)["rank"] += int(os.environ.get("NODE_RANK", 0))
        seed = self.options.seed_everything
        if seed is not False:
            self.options.seed_everything = L.seed_everything(None if seed is True else seed, workers=True)
        _refuse_second_rate(self.options.model.optimizer)
        options = self.options.clone()
        options.pop("trainer")  # its loggers and strategy would make folders and start ranks
        if command in ("compare", "sample"):  # they load it themselves, and the config's loss may take no reference
            options.model.reference = None
        built = parser_of(command).instantiate(options)
        self.module: AlignmentModule = built.model
        self.data: PreferenceDataModule = built.data
        self.report: Report = built.report

    @property
    def logs_root(self) -> Path:
        """The folder that holds the `version_N` folders."""
        return logs_under(self.options.trainer.default_root_dir)

    def trainer_arguments(self) -> dict[str, Any]:
        """Return the Trainer's arguments, with their loggers, callbacks and strategy built."""
        options = self.options.trainer.clone()
        if getattr(options.strategy, "class_path", None) == "lightning.pytorch.strategies.DeepSpeedStrategy":
            options.strategy.class_path = "lit_align.strategies.DeepSpeed"  # it takes the same, and runs on CPU ranks
        return vars(parser_of(self.command).instantiate(Namespace(trainer=options), instantiate_groups=False).trainer)

    def config_text(self) -> str:
        """Return config.yaml. It lacks this command's own flags, so that it starts a new run and suits any command."""
        options = self.options.clone()
        for name in set(vars(options)) - {"seed_everything", "trainer", "model", "data", "report", *RUN_SETTINGS}:
            options.pop(name)
        text = parser_of(self.command).dump(options, skip_unset=False, skip_validation=True)
        settings = yaml.safe_load(text)
        if (public := without_secrets(settings)) != settings:
            text = yaml.safe_dump(public, sort_keys=False, allow_unicode=True)
        return CONFIG_HEADER + text

    def devices(self) -> dict[str, Any]:
        """Return the Trainer's settings that say where to compute, and in which precision."""
        config = {name: self.options.trainer[name] for name in ("accelerator", "devices", "num_nodes", "precision")}
        trainer_config.choose_precision(config)
        return config | {"precision": str(config["precision"])}

    def world_size(self) -> int:
        """Return how many devices the settings would train on here."""
        devices = self.options.trainer.devices
        if isinstance(devices, str) and devices not in ("auto", "-1"):
            devices = int(devices) if devices.isdecimal() else devices.strip(",").split(",")
        if not isinstance(devices, list | int) or devices == -1:
            devices = 1 if self.options.trainer.accelerator == "cpu" else max(torch.cuda.device_count(), 1)
        return (len(devices) if isinstance(devices, list) else devices) * self.options.trainer.num_nodes


def _refuse_second_rate(optimizer: Any) -> None:
    """Refuse the optimizer's own `lr`, which the parser offers and fills in. `model.learning_rate` replaces it."""
    rate = optimizer.get("init_args.lr") if hasattr(optimizer, "class_path") else None
    if rate is None:
        return
    if rate != inspect.signature(pkgutil.resolve_name(optimizer.class_path)).parameters["lr"].default:
        raise UserError("Set the learning rate as model.learning_rate, not as the optimizer's lr.")
