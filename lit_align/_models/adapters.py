"""Puts a stored adapter on its model, with all that its file holds. peft alone drops what does not match."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_align._core.errors import UserError
from lit_align._models import lora, sharding, towers, vocabulary

_PREFIX = "base_model.model."


def in_names_of(model: nn.Module, config: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights of an adapter that may have been made on the text-only class. `config` is changed to match."""
    beside = towers.names(model)
    if not beside or any(tower.rpartition(".")[2] in name.split(".") for tower in beside for name in weights):
        return weights
    translate = towers.TextOnlyNames(model)
    if isinstance(config.target_modules, set):
        config.target_modules = {translate(name) if "." in name else name for name in config.target_modules}
    lora.exclude_towers(config, model)
    return {_PREFIX + translate(name.removeprefix(_PREFIX)): value for name, value in weights.items()}


def fit_vocabulary(model: Any, weights: dict[str, Tensor]) -> None:
    """An adapter that was trained with added tokens holds embeddings of another size."""
    ends = [f".{name.rpartition('.')[2]}." for name in lora.ends(model)]
    whole = [name for name in weights if name.endswith(".weight") and "lora_" not in name]
    rows = next((len(weights[name]) for name in whole if any(end in name for end in ends)), None)
    if rows not in (None, vocabulary.size(model.config)):
        vocabulary.resize(model, rows)


def wrap(model: Any, config: Any, source: Any) -> nn.Module:
    """Return the model with the adapter's layers, for `fill` to load."""
    if config.is_prompt_learning:
        raise UserError(f"The adapter '{source}' is a learned prompt, which cannot be trained further.")
    config.inference_mode = False
    # PiSSA's fast SVD is random, and rewrites the base. Every rank and every resumed run must get the same one.
    return lora.wrap(model, config, seed=0)


@torch.no_grad()
def fill(model: Any, weights: dict[str, Tensor], source: Any) -> None:
    """Load an adapter's weights. Those that replace frozen ones of the model are noted, to be exported with it."""
    from peft import set_peft_model_state_dict

    targets = sharding.tensors(model)
    carried = {name for name in weights.keys() & targets.keys() if not targets[name].requires_grad}
    try:
        result = set_peft_model_state_dict(model, {k: v for k, v in weights.items() if k not in carried})
        for name in sorted(carried):
            sharding.copy_into(targets[name], weights[name])
    except (KeyError, RuntimeError) as error:
        raise UserError(
            f"The adapter '{source}' does not fit its model: {' '.join(str(error).split())[:400]}"
        ) from error
    loaded = {id(targets[name]) for name in targets.keys() - set(result.missing_keys)}
    if missing := [
        name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in loaded
    ]:
        raise UserError(f"The adapter '{source}' lacks {len(missing)} of its weights, such as {missing[0]}.")
    # peft also stores a second copy of the embeddings that it trains whole, and of a tied head's trained rows.
    copies = (".modules_to_save.", ".token_adapter.")
    if strays := [name for name in result.unexpected_keys if not any(part in name for part in copies)]:
        raise UserError(
            f"The adapter '{source}' holds {len(strays)} weights that its model has no place for, such as {strays[0]}. "
            "Does base_model_name_or_path name the model that it was trained on?"
        )
    lora.carried(model).update(carried)
