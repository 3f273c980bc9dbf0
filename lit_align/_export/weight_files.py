"""Writes a model's weights one file at a time, so that the host never holds the whole model."""

import json
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from lit_align._core.errors import shown
from lit_align._core.patching import patched
from lit_align._export.rounding import kept_in_fp32, rounded, trained_weights
from lit_align._models import lora, sharding, towers

# Weights by name, each read when it is called. Tied weights share one reader.
Readers = dict[str, Callable[[], Tensor]]
State = dict[str, Tensor]

FILE_BYTES = 5 * 10**9  # a file ends with the first layer that takes it past this
_LAYER = re.compile(r".*?\.\d+\.")
_METADATA = {"format": "pt"}


def readers_of(model: nn.Module) -> Readers:
    """Where the model is sharded, all ranks must call each reader together."""
    readers: dict[int, Callable[[], Tensor]] = {}
    return {
        name.replace("_orig_mod.", ""): readers.setdefault(id(tensor), partial(sharding.whole, tensor))
        for name, tensor in sharding.tensors(model).items()
    }


def layers(readers: Readers, convert: Callable[[str, Tensor], Tensor]) -> Iterator[State]:
    """A layer's weights come together, as do tied ones: transformers needs them at once to write them as published."""
    names: dict[Callable[[], Tensor], list[str]] = {}
    for name, read in readers.items():
        names.setdefault(read, []).append(name)
    groups: dict[str, list[Callable[[], Tensor]]] = {}
    for read, (name, *_) in names.items():
        groups.setdefault(found[0] if (found := _LAYER.match(name)) else "", []).append(read)
    for group in groups.values():
        state: State = {}
        for read in group:
            state |= dict.fromkeys(names[read], convert(names[read][0], read()))
        yield state


def on_host(
    model: nn.Module, dtype: torch.dtype, compute_dtype: torch.dtype, merged: Container[str]
) -> Callable[[str, Tensor], Tensor]:
    """Return a function that copies a weight to the host, in `dtype`, as validation saw it.

    Validation in half precision rounds a weight that trains stochastically, and a frozen one to nearest. It never saw a
    tower or the `merged` weights. Buffers, and weights that the model keeps in fp32, are not cast.
    """
    kept = [*kept_in_fp32(model), *(name for name, _ in model.named_buffers())]
    trained = trained_weights(model)
    unused = towers.names(model)

    def convert(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or any(part in name for part in kept):
            # A copy: ZeRO's parameters are views of one buffer, which safetensors takes for tied weights.
            return tensor.to("cpu", copy=True).contiguous()
        if name not in merged and not towers.inside(name, unused):
            tensor = rounded(name, tensor, compute_dtype) if name in trained else tensor.to(compute_dtype)
        return rounded(name, tensor, dtype).cpu()

    return convert


def write_adapter(folder: Path, model: Any, states: Iterable[State]) -> None:
    from peft import get_peft_model_state_dict

    state = {name: value for layer in states for name, value in layer.items()}
    weights = get_peft_model_state_dict(model, state, model.active_adapter, save_embedding_layers=False)
    weights |= {name: state[name] for name in lora.carried(model)}
    save_file({name: value.clone() for name, value in weights.items()}, folder / "adapter_model.safetensors", _METADATA)
    config = model.peft_config[model.active_adapter]
    base = config.base_model_name_or_path
    if base and os.path.isdir(base):  # the adapter may be used from another folder, or on another machine
        base = shown(os.path.abspath(base))
    with patched(config, "inference_mode", True), patched(config, "base_model_name_or_path", base):
        config.save_pretrained(str(folder))


def write_model(folder: Path, model: Any, states: Iterable[State], source_files: list[Path]) -> None:
    """The weights, under their published names. `source_files` are those that the model was loaded from."""
    from transformers import GenerationConfig

    whole = folder / "model.safetensors"
    parts: list[Path] = []

    def set_aside() -> None:
        parts.append(whole.rename(folder / f"part-{len(parts)}"))

    # transformers refuses to save some generation configs that it loads. The real one is written later.
    # It also overwrites the config's dtype, which says what a model object was loaded in.
    with patched(model, "generation_config", GenerationConfig()), patched(model.config, "dtype", model.config.dtype):
        for state in _joined(states):
            model.save_pretrained(folder, state_dict=state, max_shard_size="10TB")
            set_aside()
    for state in _joined(_never_loaded(model, source_files, {name for part in parts for name in _names(part)})):
        save_file(state, whole, _METADATA)
        set_aside()
    if len(parts) == 1:
        parts[0].rename(whole)
        return
    files = [part.rename(folder / f"model-{at:05}-of-{len(parts):05}.safetensors") for at, part in enumerate(parts, 1)]
    index = {
        "metadata": {"total_size": sum(file.stat().st_size for file in files)},
        "weight_map": {name: file.name for file in files for name in _names(file)},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _joined(states: Iterable[State]) -> Iterator[State]:
    """One file's weights at a time. Each is emptied when the next is asked for."""
    file: State = {}
    size = 0
    for state in states:
        file |= state
        size += sum(tensor.nbytes for tensor in set(state.values()))
        state.clear()
        if size >= FILE_BYTES:
            yield file
            file.clear()
            size = 0
    if file:
        yield file


def _never_loaded(model: Any, files: list[Path], written: set[str]) -> Iterator[State]:
    """Published weights that transformers skips and servers use, such as layers for multi-token prediction."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    for path in files:
        with safe_open(path, "pt") as file:
            for name in sorted(set(file.keys()) - written):
                if any(re.search(pattern, name) for pattern in patterns):
                    yield {name: file.get_tensor(name)}


def _names(path: Path) -> list[str]:
    with safe_open(path, "pt") as file:
        return file.keys()
