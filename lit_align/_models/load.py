"""Load models by Hub name or folder, and say plainly why one cannot be loaded."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from lightning.pytorch.utilities import rank_zero_warn
from safetensors import SafetensorError
from torch import Tensor, nn

from lit_align._core import remote
from lit_align._core.errors import UserError
from lit_align._models import adapters, hub, quantized

HUB_KEYS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Tensors that a language model's files may hold, and that take no part in its log-probs.
_SPARE = re.compile(
    r"(^|\.)(v_head|value_head|score|classifier|reward_head|medusa_head|mtp\w*)\."  # other heads
    r"|(^|\.)(visual|(vision|audio)_(tower|model|encoder)|multi_modal_projector|mm_projector)\."  # towers
    r"|\.(position_ids|masked_bias|causal_mask|(attn|attention)\.bias|(k|v|kv)_scale)$"  # former buffers
    r"|(inv_freq|freqs)\w*$|(cos|sin)_cached?$|\.embed_positions$"  # rotary tables, which the config gives
    r"|(^|[._])(rotary\w*|rope)\.(?!weight$|bias$)\w+$"
)

_fetched: set[str] = set()  # the models in buckets that this process has downloaded


def is_name(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def is_own(name: Any) -> bool:
    """Return whether a model's name is that of the user's own files, and so not of the Hub."""
    return "://" in str(name) or os.path.exists(name)


def uncompiled(model: Any) -> Any:
    """The model inside `torch.compile`'s wrapper, which adds `_orig_mod.` to every name."""
    return getattr(model, "_orig_mod", model)


def hub_options(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: model_kwargs[key] for key in HUB_KEYS if key in model_kwargs}


def reading_options(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    # An explicit False: transformers would otherwise ask on the terminal.
    return {"trust_remote_code": model_kwargs.get("trust_remote_code", False), **hub_options(model_kwargs)}


@contextmanager
def explained(what: str, source: Any) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (OSError, ValueError, TypeError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            cause = "it brings its own code. If you trust that, set model.model_kwargs: {trust_remote_code: true}."
        else:
            cause = " ".join(str(error).split())[:400]
        raise UserError(f"Cannot load the {what} '{source}': {cause}") from error


def locate(source: Any, model_kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return the name and options that `from_pretrained` needs for a folder, a URL or a Hub name."""
    name = os.fspath(source)
    if "://" in name:
        if name not in _fetched:
            refresh(name)
        name = str(remote.located(name))
    if Path(name).is_dir():
        return name, model_kwargs
    if _HUB_NAME.fullmatch(name) and not Path(name).exists():
        with suppress(HFValidationError):
            cache_only = hub.is_cache_only(name, hub_options(model_kwargs))
            return name, model_kwargs | ({"local_files_only": True} if cache_only else {})
    raise UserError(f"Cannot load the model '{name}': there is no such folder.")


def refresh(source: Any) -> None:
    """Download what has changed of a model in a bucket. Between these calls, its copy stays as it is."""
    if remote.is_url(source):
        remote.fetched(remote.located(source))
        _fetched.add(source)


def find_file(source: Any, name: str, model_kwargs: dict[str, Any]) -> Path | None:
    """Return a file of a model, downloaded if need be, or None if it has no such file."""
    source, options = locate(source, hub_options(model_kwargs))
    if not Path(source).is_dir():
        with suppress(HFValidationError):
            return hub.find(source, name, options)
    path = Path(source, options.get("subfolder") or "", name)
    return path if path.is_file() else None


def adapter_base(source: Any, model_kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the model under an adapter, and the options that pin its revision. A whole model gives None."""
    if find_file(source, "config.json", model_kwargs):
        return None
    settings = find_file(source, "adapter_config.json", model_kwargs)
    if settings is None:
        name, options = locate(source, model_kwargs)
        cause = "it has no config.json or adapter_config.json"
        if options.get("local_files_only") and not Path(name).is_dir():
            cause = "it is no folder, the Hugging Face Hub is turned off, and the cache holds no copy"
        raise UserError(f"Cannot load the model '{source}': {cause}.")
    stored = json.loads(settings.read_bytes())
    if base := stored.get("base_model_name_or_path"):
        pinned = {"revision": stored["revision"]} if stored.get("revision") else {}
        return _found_from(settings, base), for_base(model_kwargs) | pinned
    raise UserError(f"The adapter '{source}' does not name its model: set base_model_name_or_path in {settings}.")


def _found_from(settings: Path, base: str) -> str:
    """Return an adapter's base. A relative path was meant from the folder of the job that made the adapter."""
    if "://" in base or os.path.isdir(base):
        return base
    for folder in settings.absolute().parents:
        if (folder / base / "config.json").is_file():
            return str((folder / base).resolve())
    if not _HUB_NAME.fullmatch(base):
        raise UserError(f"The adapter's model '{base}' is no folder. Correct base_model_name_or_path in {settings}.")
    return base


def for_base(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """A revision or subfolder locates the adapter, not the model under it."""
    return {key: value for key, value in model_kwargs.items() if key not in ("revision", "subfolder")}


def whole_model(source: Any, model_kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model under an adapter, at the revision that the adapter names. A whole model is its own."""
    return adapter_base(source, model_kwargs) or (source, model_kwargs)


def load_config(source: Any, **model_kwargs: Any) -> Any:
    from transformers import AutoConfig

    if not is_name(source):
        return getattr(source, "config", None)
    if under := adapter_base(source, model_kwargs):
        return load_config(under[0], **under[1])
    name, options = locate(source, reading_options(model_kwargs))
    with explained("model", source):
        return AutoConfig.from_pretrained(name, **options)


def load_model(
    source: Any, *, dtype: torch.dtype | str = torch.float32, quantize: str | None = None, **model_kwargs: Any
) -> nn.Module:
    """Return a whole model, or an adapter on its base. Quantized weights cannot move later: give a `device_map`."""
    if under := adapter_base(source, model_kwargs):
        model = load_model(under[0], dtype=dtype, quantize=quantize, **under[1])
        config, weights = read_adapter(model, source, model_kwargs)
        adapters.fit_vocabulary(model, weights)
        with explained("adapter", source):
            model = adapters.wrap(model, config, source)
            adapters.fill(model, weights, source)
        return model
    config = load_config(source, **model_kwargs)
    # On a GPU, eval() would swap in Hub kernels that may have no backward, and Lightning never swaps them out.
    options = {"dtype": dtype, "use_kernels": False, **reading_options(model_kwargs)}
    options |= quantized.loading_options(config, quantize, dtype) | model_kwargs
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    name, options = locate(source, options)
    with explained("model", source):
        model, found = _auto_class(config).from_pretrained(name, **options)
    _check_weights(source, model, found, any_size=model_kwargs.get("ignore_mismatched_sizes", False))
    _check_unused(source, model, found["unexpected_keys"], cut="num_hidden_layers" in model_kwargs)
    quantized.keep_exact(model)
    _forget_unused_renamings(model)
    return model


def _forget_unused_renamings(model: nn.Module) -> None:
    """Under ZeRO-3 transformers keeps every renaming that it might have made, and an export would undo them all."""
    if conversions := vars(model).get("_weight_conversions"):
        conversions[:] = [conversion for conversion in conversions if conversion.was_used()]


def _check_weights(source: Any, model: nn.Module, found: dict[str, Any], *, any_size: bool) -> None:
    """transformers fills in random numbers for a weight that it does not find."""
    what = f"Cannot load the model '{source}' as {type(model).__name__}"
    if missing := sorted(found["missing_keys"]):
        raise UserError(
            f"{what}: its files lack {len(missing)} of its weights, such as {missing[0]}, which would be random. "
            "Name a whole language model, with its head."
        )
    if (mismatched := sorted(found["mismatched_keys"])) and not any_size:
        name, stored, expected = mismatched[0]
        raise UserError(f"{what}: {name} has the shape {list(stored)}, and its config says {list(expected)}.")


def _check_unused(source: Any, model: Any, unused: Iterable[str], *, cut: bool) -> None:
    """Refuse files that hold more of a model than their config describes. With `cut`, the user asked for less."""
    unused = sorted(unused)
    text = model.config.get_text_config()
    layers = getattr(text, "num_hidden_layers", 0)
    # Layers for multi-token prediction are numbered on from the model's own.
    predicting = [f".layers.{layers + at}." for at in range(getattr(text, "num_nextn_predict_layers", None) or 0)]
    lost = [name for name in unused if not _SPARE.search(name) and not any(part in name for part in predicting)]
    if lost and not cut:
        raise UserError(
            f"'{source}' holds {len(lost)} weights that its config has no place for, such as {lost[0]}, so another "
            f"model than the stored one would train. Correct its config.json, which gives {layers} layers. To do "
            f"without these weights, set model.model_kwargs: {{num_hidden_layers: {layers}}}."
        )
    if unused:
        rank_zero_warn(f"'{source}' holds {len(unused)} weights that are not used or exported, such as {unused[0]}.")


def empty_model(source: Any, *, dtype: torch.dtype, **model_kwargs: Any) -> nn.Module:
    """A whole model's shape, with no memory behind its weights."""
    from transformers import AutoConfig

    name, reading = locate(source, reading_options(model_kwargs) | model_kwargs)
    config, _ = AutoConfig.from_pretrained(name, return_unused_kwargs=True, **reading)
    options = {key: model_kwargs[key] for key in ("attn_implementation", "trust_remote_code") if key in model_kwargs}
    with torch.device("meta"):
        return _auto_class(config).from_config(config, dtype=dtype, **options)


def _auto_class(config: Any) -> Any:
    """The loader of the class that the checkpoint names, which servers and other people's adapters expect."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    whole = auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type)
    causal = config.model_type in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if whole and not config.is_encoder_decoder and (whole in (config.architectures or ()) or not causal):
        return transformers.AutoModelForMultimodalLM
    if not (causal or hasattr(config, "auto_map") or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UserError(f"'{config.name_or_path}' is a {config.model_type} model, and not a causal language model.")
    return transformers.AutoModelForCausalLM


def read_adapter(model: nn.Module, source: Any, model_kwargs: dict[str, Any]) -> tuple[Any, dict[str, Tensor]]:
    """An adapter's config and weights, in the names that `model` has."""
    from peft import PeftConfig, load_peft_weights

    files = (find_file(source, f"adapter_model.{kind}", model_kwargs) for kind in ("safetensors", "bin"))
    folder = next((str(file.parent) for file in files if file), None)
    if folder is None:
        raise UserError(f"Cannot load the adapter '{source}': it has no adapter_model.safetensors.")
    with explained("adapter", source):
        config = PeftConfig.from_pretrained(folder)
        return config, adapters.in_names_of(model, config, load_peft_weights(folder, "cpu"))
