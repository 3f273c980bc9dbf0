"""End a run with an answer: did the model get better?"""

import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.pytorch.loggers import CSVLogger

from lit_align._checkpoint.reading import our_part, read_metadata
from lit_align._core.errors import UserError
from lit_align._data.prepare import validation_splits
from lit_align._data.tokens.split import JoinedSplits, Split
from lit_align._export.export import source_dtype
from lit_align._generation.judge import JudgeFunction
from lit_align._lightning.order import Slot
from lit_align._lightning.run_folder import finished_report, run_folder
from lit_align._lightning.run_state import RunState
from lit_align._models.inference import load_for_inference
from lit_align._models.load import for_base, reading_options
from lit_align._report import evidence, memory, proof
from lit_align._report.curves import read_curves
from lit_align._report.page import announce, publish
from lit_align.callbacks._common import alignment_module, our_data, splits_of
from lit_align.callbacks.keep_best import exported_step, kept_best
from lit_align.module import AlignmentModule

CPU_ROWS, ACCELERATOR_ROWS = 64, 1024


class Report(L.Callback):
    """A callback that, after `fit`, compares the model that `Export` wrote with its reference, on held-out data.

    Prints a verdict, and writes `report.html` and `report.json` to the run folder. A failure is only a warning.

    Args:
        prompts: How many held-out prompts to generate from, before and after. 0 turns generation off.
        max_new_tokens: The longest reply to generate.
        judge: What says which replies are better: the name or folder of a sequence classifier or reward model, or
            a function `f(prompts, replies) -> scores` or its import path.
        judge_label: The classifier's label that means "good". By default its last.
        max_rows: The most held-out rows to score. By default `fit` reuses a validation of the last step, or else
            scores 64 rows on a CPU and 1,024 on an accelerator; `compare` scores all.
    """

    slot = Slot.REPORT

    def __init__(
        self,
        *,
        prompts: int = 16,
        max_new_tokens: int = 64,
        judge: str | JudgeFunction | None = None,
        judge_label: str | None = None,
        max_rows: int | None = None,
    ) -> None:
        self.options = evidence.Options(prompts, max_new_tokens, judge, judge_label, max_rows)

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._folder = run_folder(trainer)  # here, while all ranks are together

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        module = alignment_module(pl_module)  # by the time of the report, its weights may have been freed
        self._bytes = {dtype: memory.whole_size(module.policy, dtype) for dtype in memory.DTYPES}

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        # Lightning calls this only after a fit that ended well, once the strategy has given the device back.
        if stage != "fit" or not trainer.is_global_zero:
            return
        try:
            self._write(trainer, alignment_module(pl_module))
        except Exception as error:
            # Not `warnings.warn`, which a filter can turn into an error.
            print(f"Warning: training finished, but the report failed: {evidence.describe(error)}", file=sys.stderr)

    def _write(self, trainer: L.Trainer, module: AlignmentModule) -> None:
        state = module.run_state()
        if not state.trained and (earlier := finished_report(self._folder, trainer.global_step)):
            return announce(self._folder, earlier)
        exported, settings = self._folder / "model", state.trained_with
        if not exported.is_dir():
            raise UserError(f"There is no model in {exported}. Add lit_align.callbacks.Export to the callbacks.")
        splits = splits_of(trainer)
        held_out = list(validation_splits(splits).values()) or ([splits["test"]] if "test" in splits else [])
        rows = CPU_ROWS if trainer.strategy.root_device.type == "cpu" else ACCELERATOR_ROWS
        found = self._gather(trainer, module, held_out, rows) if held_out else evidence.nothing()
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger):
                logger.save()  # Lightning writes the last rows only after this hook
        run = _run_settings(trainer)
        publish(
            self._folder,
            found | {"supervised": module.batch_spec.supervised},
            models=(settings["reference"] or settings["policy"] or "the starting model", str(exported)),
            splits=splits,
            settings={"model": settings, "run": run, "report": self.options.plain()},
            curves=read_curves(self._folder / "metrics.csv"),
        )

    def _gather(self, trainer: L.Trainer, module: AlignmentModule, splits: list[Split], rows: int) -> dict[str, Any]:
        state = module.run_state()
        device, dtype = trainer.strategy.root_device, state.placement.compute_dtype
        settings, held_out, options = state.settings, JoinedSplits(splits), self.options
        ref_logps, trained = _validated(trainer, state, splits)
        # Both models' log-probs or neither: scores from two precisions would differ by more than a small reward.
        logps = None if ref_logps is None else trained
        skipped = []
        if (options.prompts or logps is None) and (shortage := memory.shortage(self._bytes[dtype], device)):
            what = "Scoring and generation were" if logps is None else "Generation was"
            skipped = [f"{what} skipped: {shortage}. Run `compare` on a machine with more memory."]
            if logps is None:
                return evidence.nothing() | {"problems": skipped}
            options = replace(options, prompts=0, judge=None, judge_label=None)
        reference = partial(state.load_reference, device, dtype)
        exported = partial(self._load_export, module, device, dtype, for_base(settings.model_kwargs))
        before = evidence.Compared(reference, module.tokenizer, held_out, ref_logps)
        after = evidence.Compared(exported, module.tokenizer, held_out, logps)
        found = evidence.gather(before, after, options, device, rows)
        found["problems"] += skipped
        with evidence.noting("The check of the export", found["problems"]):
            found["export"] = self._prove(module, before, trained, device)
            found["problems"] += proof.problems(found["export"])
        return found

    def _load_export(
        self, module: AlignmentModule, device: torch.device, dtype: torch.dtype, model_kwargs: dict[str, Any]
    ) -> torch.nn.Module:
        quantize = module.run_state().settings.quantize
        return load_for_inference(self._folder / "model", module.tokenizer, device, dtype, quantize, model_kwargs)

    def _prove(
        self,
        module: AlignmentModule,
        before: evidence.Compared,
        trained: evidence.LogpsBySide | None,
        device: torch.device,
    ) -> dict[str, Any]:
        """Return what `model/` keeps of the gain when it is loaded in its own dtype, with none of the run's options."""
        state = module.run_state()
        settings = state.settings
        dtype = source_dtype(module.policy, settings)
        if shortage := memory.shortage(self._bytes[dtype], device):
            raise UserError(f"{shortage}.")
        reference = partial(state.load_reference, device, dtype)
        exported = partial(self._load_export, module, device, dtype, reading_options(for_base(settings.model_kwargs)))
        served_after = evidence.Compared(exported, module.tokenizer, before.split)
        served_before = evidence.Compared(reference, module.tokenizer, before.split)
        if dtype == state.placement.compute_dtype == torch.float32:
            served_before = before
        found = proof.prove(
            before,
            trained,
            (served_before, served_after),
            device,
            max_rows=self.options.max_rows,
            supervised=module.batch_spec.supervised,
        )
        return {"dtype": str(dtype).removeprefix("torch.")} | found


def _validated(
    trainer: L.Trainer, state: RunState, splits: list[Split]
) -> tuple[evidence.LogpsBySide | None, evidence.LogpsBySide | None]:
    """Return the reference's and the policy's log-probs, as far as a whole validation of the exported step has them."""
    validation = state.validation
    best = kept_best(trainer)
    if best and (best.step != trainer.global_step or not validation):
        validation = our_part(read_metadata(Path(best.best_model_path), best.weights_only))["validation"]
    elif not validation and not state.trained and trainer.ckpt_path:
        with suppress(UserError):
            validation = our_part(read_metadata(Path(trainer.ckpt_path)))["validation"]
    if not all(split.fingerprint in validation for split in splits):
        return None, None
    sets = [validation[split.fingerprint] for split in splits]

    def joined(name: str) -> Any:
        if name not in sets[0]["reply"]:
            return None
        return {side: torch.cat([scores[side][name] for scores in sets]).numpy() for side in sets[0]}

    return joined("ref_logp"), joined("logp")


def _run_settings(trainer: L.Trainer) -> dict[str, Any]:
    data = our_data(trainer)
    return {
        "steps": trainer.global_step,
        "exported_step": exported_step(trainer),
        "strategy": type(trainer.strategy).__name__,
        "devices": trainer.world_size,
        "precision": trainer.precision,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "batch_size": data and data.batch_size,
        "global_batch_size": data and data.global_batch_size,
        "max_tokens": data and data.max_tokens,
        "balance": data and data.balance,
    }
