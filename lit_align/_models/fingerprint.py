"""Tell one set of weights from another, so that a cache or a checkpoint is never used with the wrong model."""

import json
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from lit_align._core.identity import hash_of_files
from lit_align._models.load import adapter_base, find_file, is_name
from lit_align._models.lora import START
from lit_align._models.sharding import tensors, whole


def fingerprint(source: Any, model_kwargs: dict[str, Any]) -> str:
    """Of a model's files, wherever they lie, or of a model object."""
    return hash_of_files(model_files(source, model_kwargs)) if is_name(source) else _of_object(source)


def model_files(source: Any, model_kwargs: dict[str, Any]) -> list[Path]:
    """The configs and weights of a model, or of an adapter and its base. They are downloaded if need be."""
    base = adapter_base(source, model_kwargs)
    config = find_file(source, "adapter_config.json" if base else "config.json", model_kwargs)
    assert config is not None
    files = [*(model_files(*base) if base else ()), config]
    whole_names = (
        ("adapter_model.safetensors", "adapter_model.bin") if base else ("model.safetensors", "pytorch_model.bin")
    )
    for name in whole_names:
        if weights := find_file(source, name, model_kwargs):
            return [*files, weights]
        if index := find_file(source, f"{name}.index.json", model_kwargs):
            shards = sorted(set(json.loads(index.read_text())["weight_map"].values()))
            return [*files, *filter(None, (find_file(source, shard, model_kwargs) for shard in shards))]
    return [*files, *sorted(config.parent.glob("*.safetensors"))]  # a variant, under another name


def _of_object(model: nn.Module) -> str:
    digest = xxhash.xxh3_128()
    adapters = [config for name, config in getattr(model, "peft_config", {}).items() if name != START]
    for config in (getattr(model, "config", None), *adapters):
        if config is not None and hasattr(config, "to_dict"):
            # Leave out what saving, moving or upgrading changes.
            noise = ("_name_or_path", "base_model_name_or_path", "architectures", "dtype", "use_cache")
            settings = {k: v for k, v in config.to_dict().items() if k not in noise and not k.endswith("_version")}
            digest.update(json.dumps(settings, sort_keys=True, default=_sorted_or_text).encode())
    for name, tensor in tensors(model).items():
        if isinstance(tensor, torch.Tensor) and START not in name:
            digest.update(name.encode())
            digest.update(whole(tensor).cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _sorted_or_text(value: Any) -> Any:
    return sorted(value) if isinstance(value, set) else str(value)
