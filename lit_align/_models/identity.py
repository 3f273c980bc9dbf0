"""Tell one set of weights from another, so that a cache or a checkpoint is never used with the wrong model."""

import json
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from lit_align._models.load import adapter_base, find_file, for_base, is_name
from lit_align._models.lora import START
from lit_align._models.sharding import tensors, whole


def fingerprint(source: Any, model_kwargs: dict[str, Any]) -> str:
    """Of a Hub revision, a folder's contents, or a model object. It does not depend on where a folder lies."""
    return _of_files(source, model_kwargs) if is_name(source) else _of_object(source)


def _of_files(source: Any, model_kwargs: dict[str, Any]) -> str:
    base = adapter_base(source, model_kwargs)
    config = find_file(source, "adapter_config.json" if base else "config.json", model_kwargs)
    assert config is not None
    digest = xxhash.xxh3_128(_of_files(base, for_base(model_kwargs)).encode() if base else b"")
    if not Path(source).is_dir():
        digest.update(config.as_posix().rpartition("/snapshots/")[2].encode())  # it starts with the commit
        return digest.hexdigest()
    for path in [config, *(sorted(config.parent.glob("*.safetensors")) or sorted(config.parent.glob("*model*.bin")))]:
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                digest.update(block)
    return digest.hexdigest()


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
