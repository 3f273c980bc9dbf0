"""What only the command line writes: config.yaml and predictions."""

import json
from operator import itemgetter
from pathlib import Path
from typing import Any

import lightning as L

from lit_align._core import disk
from lit_align._core.errors import visible
from lit_align._core.ranks import gather_ranks
from lit_align._lightning.order import Slot
from lit_align._lightning.run_folder import run_folder


class SaveConfig(L.Callback):
    """The writer of config.yaml. It waits for the first batch, so a start that is refused leaves no trace in a run."""

    slot = Slot.RUN_FOLDER

    def __init__(self, text: str) -> None:
        self.text: str | None = text

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self.folder = run_folder(trainer)

    def _write(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if self.text is None or not trainer.is_global_zero or trainer.sanity_checking:
            return
        if trainer.training or not (self.folder / "config.yaml").exists():
            if trainer.state.fn == "fit":
                (self.folder / "checkpoints").mkdir(parents=True, exist_ok=True)
            disk.write_text(self.folder / "config.yaml", self.text)
            self.text = None

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _write


class WritePredictions(L.Callback):
    """The writer of `predict`'s file: all ranks' records in source order, each with its row's texts."""

    def __init__(self, output: Path | None) -> None:
        self.output = output
        self._records: list[dict[str, Any]] = []

    def on_predict_batch_end(
        self, trainer: L.Trainer, pl_module: L.LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        self._records += outputs

    def on_predict_epoch_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        path = self.output or run_folder(trainer) / "predictions.jsonl"
        records = sorted(sum(gather_ranks(self._records, trainer.world_size), []), key=itemgetter("index"))
        if not trainer.is_global_zero:
            return
        with disk.replacing(path) as staged, staged.open("w", encoding="utf-8") as file:
            for record in records:
                print(json.dumps(record, ensure_ascii=False), file=file)
        print(f"\nWrote {len(records):,} rows to {visible(path)}")
