"""Strategies. Lightning's own `DDPStrategy` and `ModelParallelStrategy` (FSDP2) work as they are."""

from typing import Any

import lightning as L
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from lit_align._core.errors import UserError
from lit_align._lightning.optimizer import WARMUP_STEPS, warmup_steps
from lit_align._lightning.patches.accumulation import as_given
from lit_align._lightning.run import prepared_data
from lit_align._models.load import load_config
from lit_align.module import AlignmentModule

__all__ = ["DeepSpeed"]


class DeepSpeed(DeepSpeedStrategy):
    """Lightning's DeepSpeed strategy, with the same arguments. It also runs on CPU ranks, and fills in "auto"."""

    def setup_environment(self) -> None:
        if not isinstance(self.accelerator, CPUAccelerator):
            if self.root_device.type != "cuda":
                raise UserError(f"DeepSpeed does not run on {self.root_device.type}. Set trainer.accelerator to cpu.")
            return super().setup_environment()
        import deepspeed

        if self.precision_plugin.precision.startswith("16"):
            raise UserError("DeepSpeed does not run fp16 on a CPU. Use trainer.precision 32-true or bf16-mixed.")
        # This op only speeds up collectives between CPU ranks, and takes minutes to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self.parallel_devices = [torch.device("cpu", index) for index in range(self.num_processes)]
        DDPStrategy.setup_environment(self)  # all that our parent adds is to refuse the CPU

    def _format_config(self) -> None:
        if self.lightning_module is not None:
            self._match_trainer(self.lightning_module.trainer)
            self._fill_auto(self.lightning_module.trainer)
        super()._format_config()

    def _match_trainer(self, trainer: L.Trainer) -> None:
        """The Trainer is the one place for these. A JSON may repeat them, and must not contradict them."""
        config: Any = self.config
        stated = trainer_settings(config)
        if trainer.gradient_clip_val is None:
            trainer.gradient_clip_val = stated.get("gradient_clip_val")
        precision = self.precision_plugin.precision
        actual = {"precision": precision.replace("16-true", "16-mixed")}
        for name, value in stated.items():
            if value != actual.get(name, given := as_given(trainer, name)):
                raise UserError(f"The DeepSpeed config means {name}={value}, and the Trainer has {given}.")
        for key in ("gradient_accumulation_steps", "gradient_clipping", "train_batch_size"):
            config.pop(key, None)
        data = prepared_data(trainer)
        config["train_micro_batch_size_per_gpu"] = data.batch_size if data else 1  # for its own logs
        for key, prefix in (("bf16", "bf16"), ("fp16", "16")):
            if key in config:
                config[key]["enabled"] = precision.startswith(prefix)

    def _fill_auto(self, trainer: L.Trainer) -> None:
        """With the values that Hugging Face's Trainer would choose. Any other "auto" takes DeepSpeed's default."""
        module = next((m for m in trainer.lightning_module.modules() if isinstance(m, AlignmentModule)), None)
        values: dict[str, Any] = {"weight_decay": 0.0, "warmup_min_lr": 0.0, "warmup_num_steps": WARMUP_STEPS}
        config: Any = self.config
        if module is not None and "auto" in str(config):
            settings = module.run_state().settings
            values |= {"lr": module.learning_rate, "warmup_max_lr": module.learning_rate}
            values["weight_decay"] = module.hparams["weight_decay"]
            model = load_config(settings.policy, **settings.model_kwargs)
            if hidden := getattr(model and model.get_text_config(), "hidden_size", None):
                values["reduce_bucket_size"] = hidden * hidden
                values["stage3_prefetch_bucket_size"] = int(0.9 * hidden * hidden)
                values["stage3_param_persistence_threshold"] = 10 * hidden
        schedule = config.get("scheduler", {}).get("params", {}) if trainer.state.fn == "fit" else {}
        if module is not None and schedule.get("warmup_num_steps") == "auto":
            values["warmup_num_steps"] = warmup_steps(module.hparams["warmup"], trainer)
        if schedule.get("total_num_steps") == "auto":
            values["total_num_steps"] = (
                trainer.max_steps if trainer.max_steps > 0 else trainer.estimated_stepping_batches
            )
        self.config = config = _filled(config, values)
        optimizer = config.get("optimizer", {})
        if self.root_device.type == "cpu" and optimizer.get("type", "").lower() in ("adam", "adamw"):
            optimizer.setdefault("params", {}).setdefault("torch_adam", True)  # DeepSpeed's own must be compiled


def trainer_settings(config: dict[str, Any]) -> dict[str, Any]:
    """The Trainer arguments that a DeepSpeed config states outright."""
    names = {"gradient_accumulation_steps": "accumulate_grad_batches", "gradient_clipping": "gradient_clip_val"}
    stated = {name: config[key] for key, name in names.items() if config.get(key, "auto") != "auto"}
    for key, precision in (("bf16", "bf16-mixed"), ("fp16", "16-mixed")):
        if config.get(key, {}).get("enabled") is True:
            stated["precision"] = precision
    return stated


def _filled(section: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _filled(value, values) if isinstance(value, dict) else values[key] if value == "auto" else value
        for key, value in section.items()
        if value != "auto" or key in values
    }
