"""What only the command line writes: config.yaml, predictions, and the export of a checkpoint."""

import json
from pathlib import Path
from typing import Any

import lightning as L

from lit_align import _objective
from lit_align._errors import UserError
from lit_align._models.checkpoint import our_part, read_metadata, read_policy
from lit_align._models.lora import has_adapter, merged
from lit_align._models.placement import Placement
from lit_align._resume import check_models
from lit_align._run import run_folder
from lit_align.module import AlignmentModule


class SaveConfig(L.Callback):
    """Writes with the first batch, so that a refused start neither counts as a run nor changes the one it resumes."""

    def __init__(self, text: str) -> None:
        self.text: str | None = text

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.folder = run_folder(trainer)

    def _write(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self.text is not None and trainer.is_global_zero and not trainer.sanity_checking:
            (self.folder / "checkpoints" if trainer.training else self.folder).mkdir(parents=True, exist_ok=True)
            (self.folder / "config.yaml").write_text(self.text, encoding="utf-8")
            self.text = None

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _write


class WritePredictions(L.Callback):
    def __init__(self, output: str | None) -> None:
        self.output = output

    def on_predict_epoch_end(self, trainer: L.Trainer, pl_module: Any) -> None:
        path = Path(self.output) if self.output else run_folder(trainer) / "predictions.jsonl"
        index, outcome = pl_module._evaluation.finish()
        if not trainer.is_global_zero:
            return
        split = trainer.datamodule.splits["predict"]  # type: ignore[attr-defined]
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:
            for record in _objective.predictions(pl_module.loss, index.tolist(), outcome):
                row = record["index"]
                print(
                    json.dumps(record | split.origin(row) | split.example(row).to_trl(), ensure_ascii=False), file=file
                )
        print(f"\nWrote {len(index):,} rows to {path}")


def require_new(path: str | None) -> None:
    if path and Path(path).exists() and (Path(path).is_file() or any(Path(path).iterdir())):
        raise UserError(f"{path} already exists. Remove it, or give another --output.")


def export_checkpoint(module: AlignmentModule, checkpoint: Path, output: str, *, merge: bool) -> None:
    require_new(output)
    recipe = module._pair.recipe
    if merge and not recipe.adapted:
        raise UserError("--merge is for LoRA checkpoints, and this one holds a whole model.")
    metadata = read_metadata(checkpoint)
    module._pair.needs_reference = False  # it would only take memory
    module._pair.build(Placement(), [], read_policy(checkpoint))
    # Only an adapter needs the very weights that it started from, and those of a model object cannot be compared.
    if recipe.adapted and metadata["hyper_parameters"]["policy"]:
        check_models(our_part(metadata), module._facts(), roles=("policy",))
    module._optimization = our_part(metadata)["optimization"]
    if merge:
        module.policy = merged(module.policy)
    module.save_pretrained(output)
    print(f"Wrote the {'adapter' if has_adapter(module.policy) else 'model'} to {output}")
