"""What the module must mend under any DeepSpeed strategy, Lightning's stock one included."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning as L
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy

from lit_align._core.errors import UserError
from lit_align._lightning.patches.fit_loop import closes_step

_FROZEN_SHARDS = "frozen_param_fragments"


def strategy_of(trainer: L.Trainer | None) -> Any:
    return trainer.strategy if trainer is not None and isinstance(trainer.strategy, DeepSpeedStrategy) else None


def before_engine(strategy: Any, optimizer: Any, schedule: Any) -> None:
    for section, argument, given in (("optimizer", "optimizer", optimizer), ("scheduler", "lr_scheduler", schedule)):
        if section in strategy.config and given is not None:
            raise UserError(f"Both the DeepSpeed config and model.{argument} name a {section}. Drop one of them.")
    if "optimizer" in strategy.config and schedule is not None:
        raise UserError("With an optimizer in the DeepSpeed config, put the scheduler there too.")
    strategy.exclude_frozen_parameters = False  # the module's `state_dict` says what a checkpoint holds
    strategy.init_deepspeed = partial(_make_engine, strategy)
    _mend_defaults(strategy.config)
    strategy.config.setdefault("zero_allow_untested_optimizer", True)
    strategy.config.setdefault("zero_force_ds_cpu_optimizer", False)  # torch's fused AdamW needs no compiler


def _mend_defaults(config: dict[str, Any]) -> None:
    """Replace those of Lightning's and DeepSpeed's defaults that cost memory, precision or speed."""
    zero = config.get("zero_optimization", {})
    if zero.get("sub_group_size") == 10**12:  # Lightning's. The optimizer would hold a whole shard's copy at once
        zero["sub_group_size"] = 10**9
    if zero.get("stage") == 3 and config.get("bf16", {}).get("enabled"):  # or micro-steps would be summed in bf16
        config.setdefault("data_types", {}).setdefault("grad_accum_dtype", "fp32")
    if zero.get("offload_optimizer", {}).get("device") == "cpu" and torch.cuda.is_available():
        zero["offload_optimizer"]["pin_memory"] = True
        torch.set_num_threads(_share_of_the_cores())  # launchers give each rank one thread


def _share_of_the_cores() -> int:
    """Return this rank's cores. SLURM may have bound it to its share already."""
    allowed = len(os.sched_getaffinity(0))
    return max(1, min(allowed, (os.cpu_count() or 1) // torch.cuda.device_count()))


def _make_engine(strategy: Any) -> None:
    """Make the engine, and have it store only the frozen weights that the module's `state_dict` lists.

    DeepSpeed stores either all frozen weights, the reference included, or none of them.
    """
    # Lightning reads the accumulation only once, which an earlier `validate` or `fit` has used up.
    strategy.config["gradient_accumulation_steps"] = strategy.lightning_module.trainer.accumulate_grad_batches
    type(strategy).init_deepspeed(strategy)
    engine = strategy.deepspeed_engine
    engine._get_zero_frozen_param_attributes = partial(_of_frozen_shards, engine)  # noqa: SLF001
    engine.load_module_state_dict = partial(_load_weights, engine)


def _of_frozen_shards(engine: Any, describe: Callable) -> dict[str, Any]:
    """Describe each frozen weight that ZeRO-3 must store in shards. Other stages store it whole, in the state."""
    stored = engine.module.state_dict().keys()
    return {
        name: describe(weight)
        for name, weight in engine.module.named_parameters()
        if name in stored and hasattr(weight, "ds_id") and not weight.requires_grad
    }


def _load_weights(engine: Any, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    shards = checkpoint.get(_FROZEN_SHARDS) or {}
    type(engine).load_module_state_dict(engine, checkpoint | {_FROZEN_SHARDS: None}, *args, **kwargs)
    for name, shard in shards.items():
        engine.module.get_parameter(name).ds_tensor.data.copy_(shard)


def after_engine(strategy: Any) -> None:
    engine = strategy.deepspeed_engine
    if strategy.lightning_module.automatic_optimization:
        # Lightning has already divided the loss by the accumulation count. The engine would do it again.
        engine.backward = partial(engine.backward, scale_wrt_gas=False)
    if engine.bfloat16_enabled() and hasattr(engine.optimizer, "check_grad_overflow"):
        engine.optimizer.check_grad_overflow = True  # or ZeRO 1 and 2 would apply a NaN gradient


def end_step_with_epoch(trainer: L.Trainer) -> None:
    """Have an epoch's last batch end its step, however short, as under other strategies. Call it before each batch.

    DeepSpeed would carry that step into the next epoch, and can lose its gradients.
    """
    strategy = strategy_of(trainer)
    if strategy and trainer.num_training_batches % trainer.accumulate_grad_batches != 0:  # also of an unknown length
        strategy.deepspeed_engine.set_gradient_accumulation_boundary(closes_step(trainer))
        vars(trainer.fit_loop.epoch_loop)["_should_accumulate"] = lambda: not closes_step(trainer)
