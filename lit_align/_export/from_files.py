"""Exports a checkpoint of any strategy, or a model or adapter folder, in one plain process."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch

from lit_align._checkpoint import in_bucket, reading
from lit_align._core.errors import UserError
from lit_align._export import export, output_folder, run_record
from lit_align._export.config_files import ModelSource
from lit_align._export.model_card import add_verdict
from lit_align._export.rounding import checked_dtype
from lit_align._models.fingerprint import fingerprint
from lit_align._models.placement import Placement
from lit_align._models.settings import ModelSettings


def export_checkpoint(
    settings: ModelSettings,
    checkpoint: Path | None,
    output: str | os.PathLike,
    *,
    merge: bool,
    dtype: torch.dtype | str | None = None,
    weights_only: bool | None = None,
) -> str:
    """Write a checkpoint's policy, or else `model.policy`, and return whether that is an "adapter" or a "model"."""
    asked = checked_dtype(dtype)
    if merge and not (settings.adapted if checkpoint else settings.starts_from_adapter):
        raise UserError(f"--merge is for LoRA adapters, and {checkpoint or settings.policy} holds a whole model.")
    if checkpoint:
        origin = _origin_of_checkpoint(settings, reading.read_metadata(checkpoint, weights_only))
        trained = reading.read_policy(checkpoint, weights_only)
    else:
        origin = _origin_of_folder(settings)
        trained = None
    model, readers = export.restore(origin.settings, trained, origin.compute_dtype)
    export.save(output, model, Placement(), origin, readers=readers, dtype=asked, merge=merge)
    return "adapter" if origin.settings.adapted and not merge else "model"


def carry_verdict(checkpoint: Path, folder: Path, weights_only: bool | None) -> None:
    """Give an export of the step that its run judged the summed changes, and the verdict if the files are the same."""
    report = in_bucket.report_beside(checkpoint) if checkpoint.parent.name == "checkpoints" else {}
    if "weeks" not in report or "run" not in report["settings"]:
        return
    if report["models"].get("sha256") == output_folder.weight_hashes(folder):
        add_verdict(folder, report)
    elif report["settings"]["run"]["exported_step"] == reading.read_metadata(checkpoint, weights_only)["global_step"]:
        output_folder.set_weeks(folder, report["weeks"])


def _origin_of_checkpoint(settings: ModelSettings, metadata: dict[str, Any]) -> export.Origin:
    ours, hparams = reading.our_part(metadata), metadata["hyper_parameters"]
    settings.commits.by_name.update(ours["commits"])
    stored = ours["export"]
    # The config and the frozen weights come from the starting model, and those of a model object cannot be compared.
    same_config = stored.get("config") == run_record.config_hash(settings)
    if hparams["policy"] and (settings.adapted or settings.has_towers or not same_config):
        reading.check_models(ours, settings, {"policy": fingerprint(settings.policy, settings.model_kwargs)})
    settings = dataclasses.replace(settings, processor_kwargs=hparams.get("processor_kwargs"))
    settings = run_record.as_trained(settings, hparams, stored)
    now = run_record.record(settings, stored["precision"])
    if stored.get("vocabulary") not in (None, now["vocabulary"]):
        raise UserError("The checkpoint was trained with another vocabulary. Give the original as model.tokenizer.")
    if stored["chat_template"] is None:  # an earlier release kept only the template's name
        stored = now
    return export.Origin(settings, hparams | ours["optimization"] | ours["extent"], stored)


def _origin_of_folder(settings: ModelSettings) -> export.Origin:
    """Return how `model.policy` ran when it was judged. A QLoRA adapter fits only the quantized base."""
    judged = output_folder.how_judged(ModelSource(str(settings.policy), settings.model_kwargs))
    settings = dataclasses.replace(settings, lora=None, quantize=settings.quantize or judged["quantize"])
    return export.Origin(settings, None, run_record.record(settings, judged["precision"]))
