"""What only the command line writes: config.yaml, predictions, and the export of a checkpoint."""

import dataclasses
import json
from operator import itemgetter
from pathlib import Path
from typing import Any

import lightning as L

from lit_align import _files
from lit_align._errors import UserError
from lit_align._lightning.run_folder import run_folder
from lit_align._models import checkpoint as saved
from lit_align._models import export, export_folder, export_record
from lit_align._models.export_files import Source
from lit_align._models.export_rounding import checked_dtype
from lit_align._models.identity import fingerprint
from lit_align._models.placement import Placement
from lit_align._models.restore import restore
from lit_align._models.settings import ModelSettings
from lit_align._util import gather_ranks
from lit_align.callbacks._common import splits_of
from lit_align.module import AlignmentModule


class SaveConfig(L.Callback):
    """The writer of config.yaml. It waits for the first batch, so a start that is refused leaves no trace in a run."""

    def __init__(self, text: str) -> None:
        self.text: str | None = text

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.folder = run_folder(trainer)

    def _write(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self.text is None or not trainer.is_global_zero or trainer.sanity_checking:
            return
        if trainer.training or not (self.folder / "config.yaml").exists():
            (self.folder / "checkpoints" if trainer.state.fn == "fit" else self.folder).mkdir(
                parents=True, exist_ok=True
            )
            _files.write_text(self.folder / "config.yaml", self.text)
            self.text = None

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _write


class WritePredictions(L.Callback):
    """The writer of `predict`'s file: all ranks' records in source order, each with its row's texts."""

    def __init__(self, output: str | None) -> None:
        self.output = output
        self._records: list[dict[str, Any]] = []

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._records += outputs

    def on_predict_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        path = Path(self.output) if self.output else run_folder(trainer) / "predictions.jsonl"
        records = sorted(sum(gather_ranks(self._records, trainer.world_size), []), key=itemgetter("index"))
        if not trainer.is_global_zero:
            return
        split = splits_of(trainer)["predict"]
        path.parent.mkdir(parents=True, exist_ok=True)
        with _files.replacing(path) as staged, staged.open("w", encoding="utf-8") as file:
            for record in records:
                row = split.origin(record["index"]) | split.example(record["index"]).to_trl()
                print(json.dumps(record | row, ensure_ascii=False), file=file)
        print(f"\nWrote {len(records):,} rows to {path}")


def require_new(output: str | None, *, folder: bool = True) -> None:
    """Refuse, before the work, an --output that is taken or cannot be written."""
    if not output:
        return
    path = Path(output)
    if path.exists() and not (folder and path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Remove it, or give another --output.")
    _files.require_writable(path if folder else path.parent, "the output", "Give another --output.")


def export_checkpoint(
    module: AlignmentModule,
    checkpoint: Path | None,
    output: str,
    *,
    merge: bool,
    dtype: str | None = None,
    weights_only: bool | None = None,
    replace: bool = False,
) -> None:
    """Write a checkpoint's policy, or else `model.policy`. With `replace`, `output` may hold an earlier export."""
    if not replace:
        require_new(output)
    asked, settings = checked_dtype(dtype), module.models.settings
    if merge and not (settings.adapted if checkpoint else settings.starts_from_adapter):
        raise UserError(f"--merge is for LoRA adapters, and {checkpoint or settings.policy} holds a whole model.")
    if checkpoint:
        origin = _origin_of_checkpoint(module, saved.read_metadata(checkpoint, weights_only))
        trained = saved.read_policy(checkpoint, weights_only)
    else:
        origin = _origin_of_folder(settings)
        trained = None
    model, readers = restore(origin.settings, trained, origin.compute_dtype)
    export.save(Path(output), model, Placement(), origin, readers=readers, dtype=asked, merge=merge)
    print(f"Wrote the {'adapter' if origin.settings.adapted and not merge else 'model'} to {output}")


def _origin_of_checkpoint(module: AlignmentModule, metadata: dict[str, Any]) -> export.Origin:
    settings = module.models.settings
    ours, hparams = saved.our_part(metadata), metadata["hyper_parameters"]
    # Frozen weights come from the starting model, and those of a model object cannot be compared.
    if hparams["policy"] and (settings.adapted or settings.has_towers):
        start = fingerprint(settings.policy, settings.model_kwargs)
        saved.check_models(ours, module.models.identity() | {"fingerprints": {"policy": start}})
    stored = ours["export"]
    settings = export_record.as_trained(settings, hparams, stored)
    if stored["chat_template"] is None:  # an earlier release kept only the template's name
        stored = export_record.record(settings, stored["precision"])
    return export.Origin(settings, hparams | ours["optimization"], stored)


def _origin_of_folder(settings: ModelSettings) -> export.Origin:
    """Return how `model.policy` ran when it was judged. A QLoRA adapter fits only the quantized base."""
    judged = export_folder.how_judged(Source(str(settings.policy), settings.model_kwargs))
    settings = dataclasses.replace(settings, lora=None, quantize=settings.quantize or judged["quantize"])
    return export.Origin(settings, None, export_record.record(settings, judged["precision"]))
