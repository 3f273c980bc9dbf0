"""What a model's config says of its layers. These are the things that a short probe could not find out."""

from typing import Any

import torch
from torch import Tensor

from lit_align._scoring import recurrent

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid"}
_SCANNING = {"linear_attention", "mamba", "hybrid"}
_OTHERS = {"conv", "mlp", "moe"}


def unpackable(model: Any) -> str | None:
    """Why packing should not even be tried: it might fail halfway through a sharded model, or only on long rows."""
    if not hasattr(model, "generation_config"):
        return f"{type(model).__name__} is not a transformers model"
    config = model.config.get_text_config()
    kinds, functions = set(_kinds(config)), {name for file in recurrent.sources(model) for name in vars(file)}
    if unknown := kinds - _ATTENTION - _SCANNING - _OTHERS:
        return f"{config.model_type} has layers of the kind {min(unknown)}"
    scans = kinds & _SCANNING or (getattr(model, "_is_stateful", False) and "conv" not in kinds)
    if (scans and functions.isdisjoint(recurrent.SCANS)) or ("conv" in kinds and not functions):
        return f"{config.model_type} has recurrent layers other than Gated DeltaNet, Mamba2 or short convolutions"
    if getattr(config, "attention_chunk_size", None) and not getattr(config, "layer_types", None):
        return f"{config.model_type} does not say which layers attend in chunks"
    # Several hybrids call their attention through transformers' table, and do not declare it.
    if not getattr(model, "_supports_attention_backend", False) and "ALL_ATTENTION_FUNCTIONS" not in functions:
        return f"{config.model_type} does not let its attention be replaced"
    return None


def windows(config: Any) -> list[int | None]:
    """Each attention layer's window. Some models apply it through the mask alone, which we would not see."""
    window = getattr(config, "sliding_window", None) or None
    return [window if kind == "sliding_attention" else None for kind in _kinds(config) if kind in _ATTENTION]


def chunk(config: Any, attention: Any) -> int | None:
    """The length of the chunks that this layer attends within, as most of Llama 4's do."""
    size = getattr(config, "attention_chunk_size", None)
    return size if size and _kinds(config)[attention.layer_idx] == "chunked_attention" else None


def is_tempered(module: Any) -> bool:
    """Whether this layer scales its queries by their place in the batch, as Llama 4's do that have no rotation."""
    return bool(vars(module).get("attn_temperature_tuning")) and not module.use_rope


def tempered(attention: Any, query: Tensor, positions: Tensor) -> Tensor:
    """That scaling, by each token's position in its own row."""
    steps = torch.floor((positions.to(query.device, torch.float32) + 1) / attention.floor_scale)
    return (query * (1 + attention.attn_scale * steps.log1p())[:, None, :, None]).to(query.dtype)


def router_coefficient(model: Any) -> float:
    """The weight of a mixture of experts' balancing loss. Dense models of such a family name one too."""
    config = model.config.get_text_config() if hasattr(model, "generation_config") else None
    dense = any(getattr(config, name, None) == 0 for name in ("num_local_experts", "num_experts"))
    return getattr(config, "router_aux_loss_coef", 0) if hasattr(config, "output_router_logits") and not dense else 0


def _kinds(config: Any) -> list[str]:
    named = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return list(named or ["sliding_attention"] * config.num_hidden_layers)


def sees_whole_images(config: Any, window: int | None) -> bool:
    """Return whether a layer's tokens of one image attend to each other both ways, as Gemma's do."""
    if config.model_type == "gemma3_text":
        return True
    return getattr(config, "use_bidirectional_attention", None) == "vision" and window is not None
