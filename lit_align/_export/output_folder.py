"""Puts an export into a folder that may hold other files. Only an earlier export's own files are replaced."""

import filecmp
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import file_digest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lit_align._checkpoint.format import HoldOutRecord
from lit_align._checkpoint.upgrade import files_by_card, hold_out_beside, quantize_in_card
from lit_align._core import disk
from lit_align._core.errors import UserError
from lit_align._export.config_files import ModelSource
from lit_align._models.load import is_name

MANIFEST = ".lit_align_export.json"  # the last export's files, a hash of its card, and how its model was judged
CARD = "README.md"
_VERDICT = "Against the model that it started from, lit_align's verdict is "

# What transformers and peft would take for the model, beside ours or in its place.
_MODEL_FILE = re.compile(
    r"(adapter_)?config\.json|(model|pytorch_model|adapter_model)(-\d{5}-of-\d{5})?\.(safetensors|bin)(\.index\.json)?"
)


def check(folder: Path) -> None:
    """Refuse what can be known before the model is gathered and written."""
    if folder.is_file():
        raise UserError(f"Cannot save the model to {folder}: that is a file.")
    disk.require_writable(folder, "the model", "Name another folder.")
    _refuse(folder, {name for name in _names(folder) - _ours(folder) if _MODEL_FILE.fullmatch(name)})


@contextmanager
def filling(folder: Path, judged: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty folder to write the export to. It moves into `folder` if the block ends well.

    `judged` goes into the manifest, where `how_judged` finds it.
    """
    check(folder)
    folder = folder.resolve()
    staged = disk.beside(folder, ".partial")
    disk.remove(staged)
    try:
        staged.mkdir(parents=True)
        yield staged
        for name in _names(staged):  # safetensors makes private files, and the card has the mode that the umask gives
            shutil.copymode(staged / CARD, staged / name)
        _move(staged, folder, judged)
    except OSError as error:
        raise UserError(f"Cannot write the model to {folder}: {error.strerror or error}.") from error
    finally:
        disk.remove(staged)


@contextmanager
def unless_exported(folder: Path) -> Iterator[Path]:
    """Yield where to export for `folder`. A whole export stays as it is, and another model for it is refused."""
    if not (_manifest(folder) and is_whole(folder)):
        yield folder
        return
    with TemporaryDirectory(suffix=".partial", prefix=".", dir=folder) as scratch:
        yield Path(scratch)
        names = _names(Path(scratch)) - {CARD, "adapter_config.json"}  # peft lists its layers in any order
        if set(filecmp.cmpfiles(scratch, folder, names, shallow=False)[0]) != names:
            raise UserError(f"{folder} already exists, and holds another model. Remove it, or give another --output.")


def weight_hashes(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each weight file of an export."""
    return {name: _hash(folder / name) for name in sorted(_names(folder)) if name.endswith((".safetensors", ".bin"))}


def is_whole(folder: Path) -> bool:
    """Return whether the folder holds all files of an export."""
    return folder.is_dir() and set(_manifest(folder).get("files", ())) <= _names(folder)


def set_verdict(folder: Path, verdict: str) -> None:
    """Put a verdict on an export's card, in place of the last. A card that someone has edited gets no new section."""
    if not (folder / CARD).is_file():
        return
    is_ours = _manifest(folder) and CARD in _ours(folder)
    old = (folder / CARD).read_bytes().decode(errors="replace")
    new, found = re.subn(rf"{re.escape(_VERDICT)}\*\*[^\r\n]*", lambda _: _VERDICT + verdict, old)
    if is_ours and not found:
        new = f"{old}\n## Verdict\n\n{_VERDICT}{verdict}\n"
    if new != old:
        disk.write_text(folder / CARD, new)
    if is_ours:
        _update_manifest(folder, card=_hash(folder / CARD))


def how_judged(source: ModelSource) -> dict[str, Any]:
    """Return the `precision` and `quantize` with which an export's model ran. Any other model counts as plain fp32."""
    judged = {"precision": "32-true", "quantize": None}
    if manifest := source.find(MANIFEST):
        content = json.loads(manifest.read_bytes())
        if "judged" in content:
            return content["judged"]
    if source.find("adapter_config.json") and (path := source.find(CARD)):
        judged["quantize"] = quantize_in_card(path.read_text(encoding="utf-8", errors="replace"))
    return judged


def weeks_of(model: Any, model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the summed changes that an export carries. Any other model carries none."""
    return how_judged(ModelSource(str(model), model_kwargs)).get("weeks", {}) if is_name(model) else {}


def set_weeks(folder: Path, weeks: dict[str, Any]) -> None:
    """Have an export carry the summed changes of its own run and of those before it."""
    if _manifest(folder):
        _update_manifest(folder, judged=how_judged(ModelSource(str(folder), {})) | {"weeks": weeks})


def hold_out_of(folder: Path) -> HoldOutRecord | None:
    """Return how an export's run divided its data, or None for a model that lit_align did not write."""
    if not folder.is_dir() or not _ours(folder):
        return None
    return how_judged(ModelSource(str(folder), {})).get("hold_out") or hold_out_beside(folder)


def _move(staged: Path, folder: Path, judged: dict[str, Any]) -> None:
    ours = _ours(folder)
    theirs = _names(staged) & _names(folder) - ours
    _refuse(folder, {name for name in theirs - {CARD} if not filecmp.cmp(staged / name, folder / name, shallow=False)})
    if CARD in theirs:  # its verdict is on the weights that now go
        set_verdict(folder, "**not known** for these weights.")
    new = _names(staged) - theirs
    facts = {"card": _hash(staged / CARD), "judged": judged}
    if not folder.exists():
        _update_manifest(staged, files=sorted(new), **facts)
        return disk.put_in_place(staged, folder)
    _update_manifest(folder, files=sorted(ours | new), **facts)  # first, so that what a kill leaves is known as ours
    for name in new:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.move(staged / name, folder / name)
    for name in ours - new:  # transformers could load stale weights in place of the new ones
        (folder / name).unlink()
    _update_manifest(folder, files=sorted(new))


def _refuse(folder: Path, names: set[str]) -> None:
    if names:
        raise UserError(
            f"Cannot save the model to {folder}: it holds {', '.join(sorted(names))}, which lit_align did not write "
            "and will not replace. Name another folder."
        )


def _names(folder: Path) -> set[str]:
    """The files in a folder, and in the one subfolder that a tokenizer writes."""
    paths = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return {path.relative_to(folder).as_posix() for path in paths if not path.is_dir()} - {MANIFEST}


def _ours(folder: Path) -> set[str]:
    """The files of an earlier export. A card that someone has edited is theirs."""
    names = _names(folder)
    if manifest := _manifest(folder):
        ours = names & set(manifest["files"])
        return ours - {CARD} if CARD in ours and _hash(folder / CARD) != manifest["card"] else ours
    card = (folder / CARD).read_text(encoding="utf-8", errors="replace") if CARD in names else ""
    return names & files_by_card(card, set(filter(_MODEL_FILE.fullmatch, names)))


def _manifest(folder: Path) -> dict[str, Any]:
    return json.loads((folder / MANIFEST).read_bytes()) if (folder / MANIFEST).is_file() else {}


def _update_manifest(folder: Path, **facts: object) -> None:
    disk.write_text(folder / MANIFEST, json.dumps(_manifest(folder) | facts, indent=2) + "\n")


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
