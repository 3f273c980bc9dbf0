"""Keeps out of a module's state what is loaded from its source again: the reference, and a base that is unchanged."""

from functools import partial
from typing import Any

from torch import nn

from lit_align._models import frozen
from lit_align._models.load import uncompiled
from lit_align._reference.reference import Reference


class TrainableState:
    """State-dict hooks, so that this also holds inside a host module, and loading stays strict about what trains."""

    def __init__(self, module: nn.Module, reference: Reference) -> None:
        self._reference = reference
        self._prefix = ""  # of the load under way, which torch does not tell the last hook
        module.register_state_dict_post_hook(partial(_drop_restorable, reference))
        module.register_load_state_dict_pre_hook(self._note_load)
        module.register_load_state_dict_post_hook(self._forgive_restorable)

    def _note_load(self, module: Any, state: Any, prefix: str, *_: Any) -> None:
        self._prefix = prefix
        if any(key.startswith(f"{prefix}reference.") for key in state):
            self._reference.note_own_weights()

    def _forgive_restorable(self, module: Any, keys: Any) -> None:
        optional = _in_policy(frozen.recorded(uncompiled(module.policy)))
        # Earlier releases left out every weight that was frozen.
        weights = module.named_parameters(remove_duplicate=False)
        optional |= {_plain(name) for name, weight in weights if not weight.requires_grad}
        keys.missing_keys[:] = [key for key in keys.missing_keys if not _is_among(key, self._prefix, optional)]


def _drop_restorable(reference: Reference, module: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    restorable: set[str] = set()
    if module.policy is not None:
        policy = uncompiled(module.policy)
        restorable = _in_policy(frozen.recorded(policy) - frozen.changed(policy))
    for key in [key for key in state if _is_among(key, prefix, restorable)]:
        if not (reference.changed and key.startswith(f"{prefix}reference.")):
            del state[key]


def _in_policy(names: set[str]) -> set[str]:
    return {f"policy.{_plain(name)}" for name in names}


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")  # which `torch.compile` adds


def _is_among(key: str, prefix: str, names: set[str]) -> bool:
    """Return whether a key of the state is one of the module's `names`, or belongs to its reference."""
    name = key.removeprefix(prefix)
    return key.startswith(prefix) and (name.startswith("reference.") or _plain(name) in names)
