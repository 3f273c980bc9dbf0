"""What batches a module needs, from its settings alone: no weights are loaded."""

import json
from contextlib import suppress
from typing import Any

from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._core.identity import hash_of_files
from lit_align._core.images import PIXEL_LIMITS, Vision
from lit_align._models import load, towers, vocabulary
from lit_align._models.settings import ModelSettings
from lit_align._models.tokenizer import load_tokenizer
from lit_align.losses import Loss, PairedLoss

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def make_spec(settings: ModelSettings, loss: Loss) -> BatchSpec:
    configs = {"policy": load.load_config(settings.policy, **settings.model_kwargs)}
    tokenizer = settings.loaded_tokenizer
    if settings.reference is not None:
        configs["reference"] = load.load_config(settings.reference, **settings.reference_kwargs)
        _check_same_tokens(tokenizer, settings)
    limits = []
    for role, config in configs.items():
        text = config.get_text_config() if hasattr(config, "get_text_config") else config
        vocabulary.rows_needed(tokenizer, config, role)  # refuses another model's tokenizer
        limits.append(getattr(text, "max_position_embeddings", None))
    weights = getattr(loss, "desirable_weight", 1.0), getattr(loss, "undesirable_weight", 1.0)
    positions = min(filter(None, limits), default=None)
    return BatchSpec(
        tokenizer,
        isinstance(loss, PairedLoss),
        loss.needs_kl,
        positions,
        weights,
        loss.is_supervised,
        settings.chat_template_kwargs,
        vision_of(settings.policy, settings.model_kwargs, settings.processor_kwargs),
    )


def _check_same_tokens(tokenizer: Any, settings: ModelSettings) -> None:
    """Refuse a reference with another vocabulary. Both models score the same ids, so it would score nonsense."""
    theirs = _own_vocabulary(settings.reference, settings.reference_kwargs)
    if theirs is None or _number_alike(tokenizer.get_vocab(), theirs):
        return
    if settings.tokenizer is not None and theirs == _own_vocabulary(settings.policy, settings.model_kwargs):
        return  # the user's tokenizer replaces the one that both models came with
    name = getattr(settings.reference, "name_or_path", settings.reference)
    raise UserError(
        f"The reference '{name}' numbers its tokens differently from the policy. Give a model of the same family as "
        "model.reference, or drop that setting."
    )


def _own_vocabulary(source: Any, model_kwargs: dict[str, Any]) -> dict[str, int] | None:
    """Return the vocabulary that came with a model, an adapter or an object, or None if it has no tokenizer."""
    with suppress(UserError):
        return load_tokenizer(source, **model_kwargs).get_vocab()
    return None


def _number_alike(ours: dict[str, int], theirs: dict[str, int]) -> bool:
    """Return whether most tokens are shared, each with the same id. Relatives differ in their special tokens."""
    shared = ours.keys() & theirs.keys()
    return 2 * len(shared) > min(len(ours), len(theirs)) and all(ours[token] == theirs[token] for token in shared)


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
    files = list(filter(None, (load.find_file(name, file, options) for file in _PROCESSOR_FILES)))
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
