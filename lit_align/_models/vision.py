"""What a model needs to take images: its processor, and when sharded a tower that every rank holds whole."""

import json
from typing import Any

import torch
from torch import nn

from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of_files
from lit_align._core.images import PIXEL_LIMITS, Vision
from lit_align._models import load, towers

_FILES = ("preprocessor_config.json", "processor_config.json")


def vision_of(source: Any, model_kwargs: dict[str, Any], processor_kwargs: dict[str, Any] | None) -> Vision | None:
    """Return the processor of a model that takes images, or None for any other. Nothing is loaded."""
    config = load.load_config(source, **model_kwargs)
    token = getattr(config, "image_token_id", None) if towers.in_config(config) else None
    name = source if load.is_name(source) else getattr(source, "name_or_path", None)
    if token is None or not name:
        if processor_kwargs:
            raise UserError("model.processor_kwargs is for a model that takes images, given by its name or folder.")
        return None
    name, options = load.locate(*load.whole_model(name, load.reading_options(model_kwargs)))
    files = list(filter(None, (load.find_file(name, file, options) for file in _FILES)))
    settings = processor_kwargs or {}
    for file in files:
        stored = json.loads(file.read_bytes())
        settings = over_pixel_limits(settings, stored.get("image_processor", stored))
    loading = json.dumps(options, default=str)
    return Vision(name, loading, json.dumps(settings, sort_keys=True), token, hash_of_files(files))


def over_pixel_limits(settings: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """Return `model.processor_kwargs` with its `size` under the older names too, where a `stored` file has those."""
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    return {old: size[new] for old, new in PIXEL_LIMITS.items() if old in stored and new in size} | settings


def whole_tower(source: Any, model_kwargs: dict[str, Any], device: torch.device, dtype: torch.dtype) -> nn.Module:
    """Return a copy of a model with nothing but its towers. The rest is mapped from its files, and never read."""
    if not load.is_name(source):
        raise UserError("Under ZeRO-3 and FSDP2, images need the model by its name or folder.")
    name, options = load.whole_model(source, model_kwargs)
    options = options | {"dtype": "auto"}
    model = load.load_model(name, **options)
    kept = towers.names(model)
    for path, weight in model.named_parameters(remove_duplicate=False):
        weight.data = weight.data.to(device, dtype) if towers.inside(path, kept) else weight.new_empty(0, dtype=dtype)
    return model.requires_grad_(False).to(device).eval()
