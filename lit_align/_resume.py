"""What a checkpoint holds of a module, and whether a run may continue from it."""

from typing import Any

from torch import nn

from lit_align._errors import UserError
from lit_align._models.lora import has_adapter
from lit_align._models.placement import Placement


def _left_out(module: Any, name: str) -> bool:
    """Frozen weights, the reference among them, are loaded from their source again."""
    if name.startswith("reference."):
        return True
    try:
        return not module.get_parameter(name).requires_grad
    except AttributeError:  # a buffer, or a quantized weight's scales
        return name.startswith("policy.") and has_adapter(module.policy)


def _drop_frozen(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key in [key for key in state if key.startswith(prefix) and _left_out(module, key.removeprefix(prefix))]:
        del state[key]


def _before_loading(module: Any, _state: Any, prefix: str, *_: Any) -> None:
    if module.policy is None:  # as after `ddp_spawn`, which would otherwise drop the trained weights in silence
        module._pair.build(Placement(), [])
    module._loading_prefix = prefix


def _forgive_frozen(module: Any, keys: Any) -> None:
    prefix = module._loading_prefix
    keys.missing_keys[:] = [
        key for key in keys.missing_keys if not (key.startswith(prefix) and _left_out(module, key.removeprefix(prefix)))
    ]


def save_only_what_trains(module: nn.Module) -> None:
    """Hooks, so that it also holds inside a host module, and loading stays strict about what does train."""
    module.register_state_dict_post_hook(_drop_frozen)
    module.register_load_state_dict_pre_hook(_before_loading)
    module.register_load_state_dict_post_hook(_forgive_frozen)


def check_models(saved: dict[str, Any], now: dict[str, Any], roles: tuple[str, ...] = ("policy", "reference")) -> None:
    for name in roles:
        if saved["fingerprints"][name] != now["fingerprints"][name]:
            raise UserError(
                f"The {name} is not the one that the checkpoint's run started with: its weights or config have "
                f"changed. Give the original as model.{name}, or start a new run without ckpt_path."
            )
    _check_same(saved["model"], now["model"])


def check_optimization(saved: dict[str, Any], now: dict[str, Any]) -> None:
    _check_same(saved["optimization"], now["optimization"])


def _check_same(saved: dict[str, Any], now: dict[str, Any]) -> None:
    for name in saved.keys() & now.keys():
        if saved[name] != now[name]:
            raise UserError(
                f"model.{name} cannot change when a checkpoint is loaded. It was {saved[name]}, and is now {now[name]}."
            )


def check_layout(saved: dict[str, Any], now: dict[str, Any], path: Any) -> None:
    """Optimizer state is stored as its strategy holds it, and ZeRO's in one piece per device."""
    before, after = saved["layout"], now["layout"]
    if before["kind"] != after["kind"]:
        problem = f"was saved under {before['kind']}, and this run uses {after['kind']}. Resume with that strategy"
    elif before["kind"].startswith("ZeRO") and before["world_size"] != after["world_size"]:
        problem = (
            f"holds {before['kind']} state for {before['world_size']} devices, and this run has {after['world_size']}. "
            f"Resume with --trainer.devices {before['world_size']} (over all nodes)"
        )
    else:
        return
    raise UserError(
        f"The checkpoint {problem}. Or continue from its weights, with a fresh optimizer:\n"
        f"  lit-align export --ckpt_path {path} --output exported\n"
        f"then repeat this command without --ckpt_path, adding:\n"
        f"  --model.policy exported --model.reference {saved['reference_name'] or 'THE_STARTING_MODEL'}"
    )
