"""Keeps every weight that trains in fp32. In half precision, most updates are smaller than a weight's rounding."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lit_align._core.errors import UserError
from lit_align._models import lora
from lit_align._models.placement import Placement

_HALF = (torch.bfloat16, torch.float16)


def check_trainable(placement: Placement) -> None:
    """Refuse to train in a true half precision, unless DeepSpeed keeps an fp32 master copy."""
    if placement.fitting and placement.precision in ("bf16-true", "16-true") and placement.deepspeed is None:
        mixed = placement.precision.replace("true", "mixed")
        raise UserError(
            f"trainer.precision {placement.precision} keeps no fp32 copy of the weights, so most updates would be "
            f"rounded away. Use {mixed}. If that does not fit, add model.lora or a DeepSpeed strategy."
        )


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast a model's unquantized weights. Buffers keep their precision."""
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.dtype != dtype and type(parameter) is nn.Parameter:
            parameter.data = parameter.data.to(dtype)


def upcast_trained(model: Any, placement: Placement) -> None:
    """Cast the weights that train to fp32. Under autocast, an adapter's frozen base stays in half precision."""
    if placement.weight_dtype(frozen_base=False) != torch.float32:
        return
    rounded = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype in _HALF]
    if rounded and (placement.precision == "32-true" or not lora.has_adapter(model)):
        cast(model, torch.float32)
    else:
        for weight in rounded:
            weight.data = weight.data.float()


def join_saved_modules(model: Any) -> None:
    """Let the fp32 copies that `modules_to_save` trains run inside a base in half precision, with autocast or not."""
    from peft.utils import ModulesToSaveWrapper

    for name, wrapper in model.named_modules():
        if not isinstance(wrapper, ModulesToSaveWrapper):
            continue
        outside = _dtype(wrapper.original_module)
        for layer in wrapper.modules_to_save.values():
            if outside in _HALF and _dtype(layer) == torch.float32 and "lit_align_joined" not in vars(layer):
                vars(layer)["lit_align_joined"] = True
                layer.register_forward_pre_hook(_cast_inputs)
                if name not in lora.ends(model)[1:]:  # no layer follows the head
                    layer.register_forward_hook(partial(_cast_output, outside))


def _dtype(layer: nn.Module) -> torch.dtype | None:
    return next((weight.dtype for weight in layer.parameters()), None)


def _cast_inputs(layer: nn.Module, inputs: tuple) -> tuple:
    return tuple(_cast_unless_autocast(value, _dtype(layer)) for value in inputs)


def _cast_output(dtype: torch.dtype, _layer: nn.Module, _inputs: tuple, output: Any) -> Any:
    if isinstance(output, Tensor) and output.is_floating_point():
        return output.to(dtype)
    return output


def skip_input_casts(model: nn.Module) -> None:
    """Have LoRA layers keep their input as it is under autocast. peft casts it to fp32, and autocast casts it back."""
    from peft.tuners.lora import LoraLayer

    layer: Any
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and not any(layer.use_dora.values()):
            layer._cast_input_dtype = _cast_unless_autocast  # noqa: SLF001  peft's own switch ignores autocast


def _cast_unless_autocast(value: object, dtype: torch.dtype | None) -> object:
    if isinstance(value, Tensor) and value.is_floating_point() and not torch.is_autocast_enabled(value.device.type):
        return value.to(dtype)
    return value
