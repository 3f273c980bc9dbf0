"""What a command is given to work with."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lit_align._cli import trainer as trainer_config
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
        return Path(self.options.trainer.default_root_dir or Path.cwd()) / LOGS

    def devices(self) -> dict[str, Any]:
        """Return the Trainer's settings that say where to compute, and in which precision."""
        config = {name: self.options.trainer[name] for name in ("accelerator", "devices", "num_nodes", "precision")}
        trainer_config.choose_precision(config)
        return config | {"precision": str(config["precision"])}
