"""Finds a run's best checkpoint."""

from pathlib import Path

from lit_align._core import storage
from lit_align._core.errors import UserError
from lit_align._lightning.run_folder import newest_checkpoints


def best_checkpoint(root: Path, weights_only: bool | None = None) -> Path:
    """The one that the newest run's monitoring `ModelCheckpoint` ranks first. Of several, the first one's.

    Each checkpoint holds the ranking as it stood then, and several can be of one step, so all are asked.
    """
    checkpoints = newest_checkpoints(root, weights_only)
    rankings = [
        (key, state, path.parent)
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
    _, state, folder = pick((r for r in rankings if r[0] == first), key=lambda r: float(r[1]["best_model_score"]))
    if found := find_stored(state["best_model_path"], folder):
        return found
    raise UserError(f"The best checkpoint, {state['best_model_path']}, is gone. Give --ckpt_path last, or a path.")


def find_stored(stored: str, folder: Path) -> Path | None:
    """Beside the checkpoint that names it, since a run may be moved or copied, or else where it was saved."""
    return next(
        (path for path in (folder / Path(stored).name, storage.located(stored)) if stored and storage.exists(path)),
        None,
    )
