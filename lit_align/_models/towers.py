"""The parts of a model that text never reaches: vision and audio towers, and their projectors.

They get no gradient, which DDP and FSDP2 do not allow of a weight that trains. So they are frozen.
"""

from typing import Any

from torch import nn


def in_config(config: Any) -> bool:
    """Whether the language model is only a part of what this config describes."""
    return hasattr(config, "get_text_config") and config.get_text_config() is not config


def names(model: Any) -> list[str]:
    """The modules and weights that lie beside the language model and its head. An adapter's wrapper adds a prefix."""
    if not (in_config(getattr(model, "config", None)) and hasattr(model, "get_decoder")):
        return []
    text = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()

    def beside(module: nn.Module, prefix: str) -> list[str]:
        found = [prefix + name for name, _ in module.named_parameters(recurse=False)]
        for name, child in module.named_children():
            if child not in text:
                holds_text = any(part in text for part in child.modules())
                found += beside(child, f"{prefix}{name}.") if holds_text else [prefix + name]
        return found

    return beside(model, "")


def inside(name: str, towers: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{tower}.") for tower in towers)


def freeze(model: nn.Module) -> None:
    towers = names(model)
    for name, parameter in model.named_parameters():
        if inside(name, towers):
            parameter.requires_grad_(False)


class TextOnlyNames:
    """Translates the names of a model's text-only class, which `AutoModelForCausalLM` loads, to the whole model's.

    Some adapters use those names, and so do checkpoints from before the whole model was loaded.
    """

    def __init__(self, model: nn.Module) -> None:
        self._path = next((name for name, _ in model.named_modules() if name.split(".")[-1] == "language_model"), "")
        self._part = model.get_submodule(self._path) if self._path else None

    def __call__(self, name: str) -> str:
        parent = self._path.removesuffix("language_model")
        rest = name.removeprefix(parent)
        moved = name.startswith(parent) and isinstance(getattr(self._part, rest.partition(".")[0], None), nn.Module)
        return f"{self._path}.{rest}" if moved else name
