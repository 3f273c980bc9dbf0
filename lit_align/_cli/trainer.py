"""The Trainer's arguments as the command line completes them."""

import os
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy, StrategyRegistry

from lit_align._cli.progress import ProgressLines
from lit_align._core.errors import UserError, did_you_mean
from lit_align._core.ranks import is_first_rank, launcher_plugins
from lit_align._lightning.run_folder import logs_under
from lit_align._lightning.run_logger import RunLogger
from lit_align._models.placement import default_precision
from lit_align.strategies import DeepSpeed, trainer_settings

DEFAULTS = {"gradient_clip_val": 1.0, "log_every_n_steps": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}
_STRATEGIES = ("auto", "ddp", "fsdp2", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3")


def complete(config: dict[str, Any]) -> None:
    _strategy(config)
    choose_precision(config)
    if config["default_root_dir"]:
        config["default_root_dir"] = str(config["default_root_dir"]).removeprefix("file://")
    plugins = _as_list(config["plugins"])
    has_own = any(isinstance(plugin, ClusterEnvironment) for plugin in plugins)
    if not (has_own or getattr(config["strategy"], "cluster_environment", None)):
        config["plugins"] = plugins + launcher_plugins()
    if config["max_epochs"] is None and config["max_steps"] == -1 and config["max_time"] is None:
        config["max_epochs"] = 1
    config["callbacks"] = _as_list(config["callbacks"])
    if config["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in config["callbacks"]):
        config["callbacks"].append(TQDMProgressBar() if sys.stdout.isatty() else ProgressLines())


def _as_list(value: Any) -> list:
    return list(value) if isinstance(value, list | tuple) else [] if value in (None, True, False) else [value]


def _strategy(config: dict[str, Any]) -> None:
    strategy = config["strategy"]
    if isinstance(strategy, str) and strategy not in (*_STRATEGIES, *StrategyRegistry):
        hint = did_you_mean(strategy.lower().replace("zero", "deepspeed_stage_"), _STRATEGIES)
        raise UserError(f"trainer.strategy cannot be {strategy}.{hint}\nIt takes {', '.join(_STRATEGIES)}, and more.")
    if strategy == "fsdp2":
        strategy = ModelParallelStrategy()
    elif isinstance(strategy, str) and strategy.startswith("deepspeed") and strategy in StrategyRegistry:
        if config["accelerator"] == "cpu":  # DeepSpeed picks its device when it is imported
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        strategy = DeepSpeed(**StrategyRegistry[strategy]["init_params"])
    if isinstance(strategy, DeepSpeed):
        unset = {"precision": None, "accumulate_grad_batches": 1, **DEFAULTS}
        config |= {
            name: value
            for name, value in trainer_settings(strategy.config or {}).items()
            if config[name] == unset[name]
        }
    config["strategy"] = strategy


def choose_precision(config: dict[str, Any]) -> None:
    if config["precision"] is not None or any(
        hasattr(plugin, "precision") for plugin in _as_list(config.get("plugins"))
    ):
        return
    config["precision"] = default_precision(config["accelerator"])
    bf16 = config["precision"] != "32-true"
    if is_first_rank():
        why = "this GPU has bf16" if bf16 else "there is no GPU with bf16"
        print(f"trainer.precision is not set and {why}, so it is {config['precision']}.", flush=True)


def add_logger(config: dict[str, Any], ours: RunLogger) -> None:
    """Put the logger of metrics.csv first, where it names the run. It replaces a CSVLogger of the same folder."""
    if config["logger"] is False:
        return
    others = _as_list(config["logger"])
    config["logger"] = [ours]
    for other in others:
        root = logs_under(other.save_dir, other.name).resolve() if isinstance(other, CSVLogger) else None
        if root != Path(ours.root_dir).resolve():
            config["logger"].append(other)
