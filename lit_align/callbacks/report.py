"""End a run with an answer: did the model get better?"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
from lightning.pytorch.loggers import CSVLogger

from lit_align._data.prepare import Split
from lit_align._errors import UserError
from lit_align._models.load import for_base, load_model
from lit_align._report import evidence
from lit_align._report.curves import read_curves
from lit_align._report.page import publish
from lit_align._run import run_folder
from lit_align.callbacks._common import alignment_module

CPU_ROWS, ACCELERATOR_ROWS = 64, 1024


class Report(L.Callback):
    """After `fit`, compares the model that `Export` wrote with its reference, on held-out data.

    Prints a verdict, and writes `report.html` and `report.json` to the run folder. A failure is only a warning.

    Args:
        prompts: How many held-out prompts to generate from, before and after. 0 turns generation off.
        max_new_tokens: The longest reply to generate.
        judge: The name or folder of a sequence classifier or reward model, to say which replies are better.
        judge_label: The classifier's label that means "good". By default its last.
        max_rows: The most held-out rows to score. By default `fit` reuses a validation of the last step, or else
            scores 64 rows on a CPU and 1,024 on an accelerator; `compare` scores all.
    """

    def __init__(
        self,
        *,
        prompts: int = 16,
        max_new_tokens: int = 64,
        judge: str | None = None,
        judge_label: str | None = None,
        max_rows: int | None = None,
    ) -> None:
        self._options = evidence.Options(prompts, max_new_tokens, judge, judge_label, max_rows)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._folder = run_folder(trainer)  # here, while all ranks are together

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        # Lightning calls this only after a fit that ended well, once the strategy has given the device back.
        if stage != "fit" or not trainer.is_global_zero:
            return
        try:
            self._write(trainer, alignment_module(pl_module))
        except Exception as error:
            # Not `warnings.warn`, which a filter can turn into an error.
            print(f"Warning: training finished, but the report failed: {evidence.describe(error)}", file=sys.stderr)

    def _write(self, trainer: L.Trainer, module: Any) -> None:
        for name in ("report.json", "report.html"):  # a resumed run's are about an earlier model
            (self._folder / name).unlink(missing_ok=True)
        exported, hparams = self._folder / "model", module.hparams
        if not exported.is_dir():
            raise UserError(f"There is no model in {exported}. Add lit_align.callbacks.Export to the callbacks.")
        splits = getattr(getattr(trainer, "datamodule", None), "splits", {})
        held_out = splits.get("val") or splits.get("test")
        found = self._gather(trainer, module, held_out, exported) if held_out else evidence.nothing()
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger):
                logger.save()  # Lightning writes the last rows only after this hook
        publish(
            self._folder,
            found,
            models=(hparams["reference"] or hparams["policy"] or "the starting model", str(exported)),
            splits=splits,
            settings={"model": dict(hparams), "run": _run_settings(trainer), "report": vars(self._options)},
            curves=read_curves(self._folder / "metrics.csv"),
        )

    def _gather(self, trainer: L.Trainer, module: Any, split: Split, exported: Path) -> dict[str, Any]:
        device, recipe = trainer.strategy.root_device, module._pair.recipe
        load = partial(load_model, exported, quantize=recipe.quantize, device=device, **for_base(recipe.model_kwargs))
        ref_logp, logp = _validated(module._held_out, trainer.global_step, split)
        before = evidence.Side(module._pair.plain_reference, module.tokenizer, split, ref_logp)
        after = evidence.Side(load, module.tokenizer, split, logp)
        default_rows = CPU_ROWS if device.type == "cpu" else ACCELERATOR_ROWS
        return evidence.gather(before, after, self._options, device, default_rows)


def _validated(last: Any, step: int, split: Split) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    """Both models' log-probs or neither: scores from two precisions would differ by more than a small reward."""
    if last is None or last.ref_logp is None or (last.step, last.fingerprint) != (step, split.fingerprint):
        return None, None
    return (last.ref_logp, last.logp) if last.seen.all() else (None, None)


def _run_settings(trainer: L.Trainer) -> dict[str, Any]:
    data = getattr(trainer, "datamodule", None)
    return {
        "steps": trainer.global_step,
        "strategy": type(trainer.strategy).__name__,
        "devices": trainer.world_size,
        "precision": trainer.precision,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
    } | {name: getattr(data, name, None) for name in ("batch_size", "balance")}
