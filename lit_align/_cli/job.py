"""What a command is given to work with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lit_align._cli import trainer as trainer_config
from lit_align._core.storage import located
from lit_align._lightning.run_folder import LOGS
from lit_align.callbacks import Report
from lit_align.datamodule import PreferenceDataModule
from lit_align.module import AlignmentModule


@dataclass(frozen=True)
class Job:
    """A command's parsed settings, and the objects that they describe. No weights are loaded, and no data is read."""

    options: Any
    module: AlignmentModule
    data: PreferenceDataModule
    report: Report
    trainer_arguments: dict[str, Any] = field(default_factory=dict)  # only for a command that has a Trainer
    config_text: str = ""  # likewise: the run's config.yaml

    @property
    def logs_root(self) -> Path:
        return located(self.options.trainer.default_root_dir or Path.cwd()) / LOGS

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
