"""Write a trained model as a Hugging Face folder."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from lit_align._errors import UserError
from lit_align._models.lora import START, has_adapter
from lit_align._models.sharding import tensors, whole


def gather(model: nn.Module, *, keep: bool) -> dict[str, Tensor]:
    """All ranks call this; one keeps the result. Tied weights stay tied, and an adapter leaves its base behind."""
    active = getattr(model, "active_adapter", None) if has_adapter(model) else None
    state: dict[str, Tensor] = {}
    seen: dict[int, Tensor | None] = {}
    for name, tensor in tensors(model).items():
        if active and (START in name or not (active in name.split(".") or tensor.requires_grad)):
            continue
        if id(tensor) not in seen:
            value = whole(tensor)
            # A copy: ZeRO's parameters are views of one buffer, which safetensors takes for tied weights.
            seen[id(tensor)] = value.to("cpu", copy=True) if keep else None
        if (kept := seen[id(tensor)]) is not None:
            state[name] = kept
    return state


def write(folder: Path, model: Any, state: dict[str, Tensor] | None, tokenizer: Any, settings: dict[str, Any]) -> None:
    """Everything is written beside `folder` first, so a failure leaves what was there."""
    if folder.is_file():
        raise UserError(f"Cannot save the model to {folder}: that is a file.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        staged = Path(scratch) / "model"
        staged.mkdir()
        if has_adapter(model):
            # The base's embeddings are frozen, so whoever loads the adapter has them already.
            only = {"selected_adapters": [model.active_adapter], "save_embedding_layers": False}
            model.save_pretrained(str(staged), state_dict=state, **only)
            model.generation_config.save_pretrained(staged)
        elif hasattr(model, "save_pretrained"):
            model.save_pretrained(staged, state_dict=state)
        else:
            torch.save(state, staged / "pytorch_model.bin")
        tokenizer.save_pretrained(staged)
        (staged / "README.md").write_text(_card(settings, adapter=has_adapter(model)), encoding="utf-8")
        _move(staged, folder)


def _move(staged: Path, folder: Path) -> None:
    if not folder.exists():
        staged.rename(folder)
        return
    # Keep the user's other files, but no earlier weights: transformers could load those instead.
    earlier = [*folder.glob("model*.safetensors*"), *folder.glob("adapter_*"), *folder.glob("config.json")]
    stale = {path.name for path in earlier} - {path.name for path in staged.iterdir()}
    shutil.copytree(staged, folder, copy_function=shutil.move, dirs_exist_ok=True)
    for name in stale:
        (folder / name).unlink()


def _card(settings: dict[str, Any], *, adapter: bool) -> str:
    method = settings["loss"]["class_path"].rpartition(".")[2]
    base = settings.get("policy")
    header = {"library_name": "peft" if adapter else "transformers", "tags": ["lit_align", method.lower()]}
    if base and not Path(base).exists():  # the Hub refuses a card whose base is a local path
        header["base_model"] = base
    what = "A LoRA adapter for" if adapter else "A model trained from"
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# Aligned with {method}\n\n"
        f"{what} {f'`{base}`' if base else 'a model in memory'}, made with lit_align and these settings:\n\n"
        f"```yaml\n{yaml.safe_dump({k: v for k, v in settings.items() if v is not None}, sort_keys=False)}```\n"
    )
