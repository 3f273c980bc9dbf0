"""Quantized weights: those that `model.quantize` makes, and those that a model is published with."""

import logging
from importlib.util import find_spec
from typing import Any

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_align._core.errors import UserError
from lit_align._models.placement import Placement

# Formats for serving. Their kernels have no backward, and transformers can unpack them while it loads.
_UNPACKED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
NOT_SHARDED = "Quantized weights cannot be sharded by ZeRO-3 or FSDP2. Use DDP, ZeRO-1 or ZeRO-2."

# peft imports bitsandbytes for any adapter, which then asks for a CPU kernel that `keep_exact` turns off anyway.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))


def require_bitsandbytes() -> None:
    if find_spec("bitsandbytes") is None:
        raise UserError("model.quantize needs bitsandbytes: install lit_align's `quantize` extra.")


def published_as(config: Any) -> str | None:
    """The method that a model's files are quantized with."""
    stored = getattr(config, "quantization_config", None)
    return stored.get("quant_method", "bitsandbytes") if isinstance(stored, dict) else None


def check(source: Any, config: Any, *, quantize: str | None, adapted: bool, placement: Placement) -> None:
    """Refuse what cannot be done with files that are quantized already."""
    method = published_as(config)
    if method in _UNPACKED and (quantize or placement.zero3):
        raise UserError(
            f"'{source}' is stored in {method}, which {'model.quantize' if quantize else 'ZeRO-3'} cannot load. "
            f"Train an unpacked copy:\n  lit-align export --model.policy {source} --dtype bfloat16 --output unpacked"
        )
    if method and method not in _UNPACKED and not adapted:
        raise UserError(f"'{source}' is quantized with {method}. Add model.lora, or start from the unquantized model.")
    if method and method not in _UNPACKED and placement.sharded:
        raise UserError(f"'{source}' is quantized with {method}. {NOT_SHARDED}")


def check_object(model: nn.Module, placement: Placement) -> None:
    """Refuse to shard a model that the user has loaded with bitsandbytes."""
    if placement.sharded and any(type(weight).__module__.startswith("bitsandbytes") for weight in model.parameters()):
        raise UserError(NOT_SHARDED)


def loading_options(config: Any, quantize: str | None, dtype: Any) -> dict[str, Any]:
    """What `from_pretrained` must be told."""
    import transformers

    if not quantize:
        if (method := published_as(config)) not in _UNPACKED:
            return {}
        rank_zero_warn(f"The model is stored in {method}, which cannot train. It is unpacked, and takes more memory.")
        return {"quantization_config": getattr(transformers, _UNPACKED[method])(dequantize=True)}
    require_bitsandbytes()
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    settings = transformers.BitsAndBytesConfig(**{"load_in_8bit": True} if quantize == "8bit" else four_bits)
    return {"quantization_config": settings}


def keep_exact(model: nn.Module) -> None:
    """Make bitsandbytes' layers differentiable in any mode, and a row's result independent of the other rows."""
    for module in model.modules():
        # In eval mode on some CPUs, a 4-bit layer is repacked for good, into a form with no backward.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        # With `llm_int8_threshold`, an outlier in any row of a pass changes how that column is computed for all rows.
        if type(module).__name__ == "Linear8bitLt" and hasattr(module, "state"):
            module.state.threshold = 0.0  # type: ignore[union-attr,assignment]
