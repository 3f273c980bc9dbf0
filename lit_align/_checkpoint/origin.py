"""Whether a resumed run's rows differ because the user changed the data, or because a release corrected them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lit_align._checkpoint.format import DataOrigin
from lit_align._checkpoint.upgrade import CHANGED_DEFAULTS
from lit_align._core.errors import visible

# Without hashes, the inputs must at least have the same names.
_NAMES = ["data.train", "data.transform", "model.tokenizer", "model.chat_template", "model.chat_template_kwargs"]
_COPYING = 1.0  # seconds, by which the dates of files that were copied together may differ


def users_change(saved: DataOrigin, now: DataOrigin, files: Sequence[str], settings: Mapping[str, Any]) -> str | None:
    """Return why rows that differ from a checkpoint's count as the user's change, or None if they are a correction.

    `files` hold today's rows. `settings` are the DataModule's and the module's, by dotted name.
    """
    for name in now["settings"]:
        if name != "data.val" and (problem := _changed_setting(name, saved, now, settings)):
            return problem
    if bool(saved["settings"].get("data.val")) != now["settings"]["data.val"]:
        return "data.val was added or removed, which changes the rows that are held out"
    if saved["inputs"] is None:
        return _change_without_hashes(saved, now, [Path(file) for file in files], settings)
    if saved["inputs"] != now["inputs"] or saved["reader"] == now["reader"]:
        return "its rows, transform, tokenizer or chat template differ, or the loss takes another kind of row"
    return None


def _changed_setting(name: str, saved: DataOrigin, now: DataOrigin, settings: Mapping[str, Any]) -> str | None:
    if name not in saved["settings"] or name not in settings:
        return None
    before, after = saved["settings"][name], settings[name]
    default = CHANGED_DEFAULTS.get(name)
    is_new_default = default and saved["reader"] != now["reader"] and (before, after) == (default.before, default.now)
    is_spelled_out = (name, before, after) == ("data.balance", "auto", "oversample")  # by the upgrade of its config
    if before == after or is_new_default or is_spelled_out:
        return None
    return f"{name} was {before}, and is now {after}"


def _change_without_hashes(
    saved: DataOrigin, now: DataOrigin, files: list[Path], settings: Mapping[str, Any]
) -> str | None:
    """Judge by names and dates, which is all that format 1 allows."""
    if saved["read_at"] is None or not all(file.is_file() for file in files):
        return "its rows differ, and an earlier release's checkpoint can vouch only for local files"
    for name in _NAMES:
        if problem := _changed_setting(name, saved, now, settings):
            return problem
    loss_before, loss = saved["settings"].get("model.loss", {}), settings.get("model.loss", {})
    if loss_before.get("class_path") != loss.get("class_path"):
        return "its rows differ, and so does the loss"
    for file in [*files, *_tokenizer_files(settings)]:
        if file.stat().st_mtime > saved["read_at"] + _COPYING:
            return (
                f"{visible(str(file))} was written after the run had read it. If it was only copied, give it back its "
                "date, with `cp -p` or `touch -d`"
            )
    return None


def _tokenizer_files(settings: Mapping[str, Any]) -> list[Path]:
    """Return the local files that hold the tokenizer and the chat template."""
    folder = Path(settings.get("model.tokenizer") or settings.get("model.policy") or "")
    files = [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]
    template = settings.get("model.chat_template") or ""
    if "{" not in template and Path(template).is_file():
        files.append(Path(template))
    return files
