"""The private names of libraries that lit_align reads or replaces. An upgrade that drops one must fail here."""

import inspect
import pkgutil
import re

import pytest

PRIVATE = {
    "lightning.pytorch.loops.fit_loop._FitLoop": "_combined_loader _results setup_data on_iteration_done run done "
    "epoch_progress",
    "lightning.pytorch.loops.training_epoch_loop._TrainingEpochLoop": "_batches_that_stepped _should_accumulate "
    "_should_check_val_fx batch_progress on_advance_end reset restarting",
    "lightning.pytorch.Trainer": "_logger_connector",
    "lightning.pytorch.trainer.connectors.logger_connector._LoggerConnector": "update_train_step_metrics",
    "lightning.pytorch.LightningModule": "_trainer _compiler_ctx _set_hparams _log_hyperparams",
    "lightning.pytorch.strategies.DeepSpeedStrategy": "_format_config init_deepspeed",
    "lightning.pytorch.strategies.ModelParallelStrategy": "_device_mesh _tensor_parallel_size",
    "jsonargparse._typehints": "resolve_class_path_by_name",
    "deepspeed.runtime.engine.DeepSpeedEngine": "_get_zero_frozen_param_attributes load_module_state_dict "
    "scale_wrt_gas _get_zero_param_shapes",
    "peft.tuners.tuners_utils.BaseTunerLayer": "_cast_input_dtype _active_adapter _disable_adapters",
    "peft.utils.AuxiliaryTrainingWrapper": "_active_adapter _disable_adapters",
    "transformers.modeling_utils.PreTrainedModel": "_keep_in_fp32_modules_strict _keys_to_ignore_on_load_unexpected "
    "_no_split_modules",
    "transformers.integrations.moe": "_grouped_mm",
    "transformers.masking_utils": "_ignore_causal_mask_sdpa",
    "transformers.core_model_loading": "_weight_conversions",
    "torch.amp.grad_scaler.GradScaler": "_step_supports_amp_scaling",
    "torch.nn.modules.dropout": "_DropoutNd",
    "torchmetrics.Metric": "_defaults _device _apply",
}


@pytest.mark.parametrize("path", PRIVATE)
def test_the_library_still_has_the_names(path):
    owner = pkgutil.resolve_name(path)
    holders = [part for part in getattr(owner, "__mro__", [owner]) if getattr(part, "__module__", "") != "builtins"]
    words = set(re.findall(r"\w+", "".join(map(inspect.getsource, holders))))
    assert set(PRIVATE[path].split()) - words == set()
