"""Finds a run's best checkpoint, and exports it."""

import copy
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from torch import nn

from lit_align._core.errors import UserError
from lit_align._export.from_files import export_checkpoint
from lit_align._lightning.run_folder import find_checkpoint, newest_checkpoints
from lit_align._models.load import is_name
from lit_align._models.settings import ModelSettings


class BestStep:
    """The checkpoint of an earlier step, which is a finished run's result in place of the policy's last weights."""

    def __init__(self, checkpoint: Path, weights_only: bool | None, policy: nn.Module) -> None:
        self._checkpoint, self._weights_only, self._policy = checkpoint, weights_only, policy
        self._writes = _writes_to(policy)

    def stands_for(self, policy: nn.Module) -> bool:
        """Return whether the policy is still as the run left it."""
        return policy is self._policy and _writes_to(policy) == self._writes

    def export(
        self,
        settings: ModelSettings,
        folder: str | PathLike,
        dtype: torch.dtype | str | None = None,
        *,
        merge: bool = False,
    ) -> None:
        """Write the step as `export` would, from its checkpoint, so that every strategy is alike."""
        if not is_name(settings.policy):  # the user's own object keeps its last weights
            settings = replace(settings, policy=copy.deepcopy(self._policy))
        export_checkpoint(settings, self._checkpoint, folder, merge=merge, dtype=dtype, weights_only=self._weights_only)


def _writes_to(policy: nn.Module) -> list[int]:
    """Return how often torch has seen each weight change."""
    return [weight._version for weight in policy.parameters()]  # noqa: SLF001


def best_checkpoint(root: Path, weights_only: bool | None = None) -> Path:
    """The one that the newest run's monitoring `ModelCheckpoint` ranks first. Of several, the first one's.

    Each checkpoint holds the ranking as it stood then, and several can be of one step, so all are asked.
    """
    checkpoints = newest_checkpoints(root, weights_only)
    rankings = [
        (key, state, path)
        for path in sorted(checkpoints, key=lambda path: -checkpoints[path]["global_step"])
        for key, state in checkpoints[path].get("callbacks", {}).items()
        if state.get("monitor") and state.get("best_model_score") is not None
    ]
    if not rankings:
        raise UserError(
            f"The newest run under {root} ranked no checkpoints, so there is no best one. Train with --keep_best "
            "val/loss, or give --ckpt_path last."
        )
    first = rankings[0][0]
    pick = max if "'mode': 'max'" in first else min  # the key of a ModelCheckpoint's state lists its settings
    _, state, naming = pick((r for r in rankings if r[0] == first), key=lambda r: float(r[1]["best_model_score"]))
    if found := find_checkpoint(state["best_model_path"], beside=naming):
        return found
    raise UserError(f"The best checkpoint, {state['best_model_path']}, is gone. Give --ckpt_path last, or a path.")
