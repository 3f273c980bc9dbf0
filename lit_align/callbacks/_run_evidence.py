"""Measures a finished run: its export against the model that it started from."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch

from lit_align._checkpoint.format import Validation
from lit_align._checkpoint.reading import our_part, read_metadata
from lit_align._core.errors import UserError
from lit_align._data.prepare import judged_splits
from lit_align._data.tokens.split import Split
from lit_align._export.export import source_dtype
from lit_align._generation.workers import Loader
from lit_align._models import adapters, inference
from lit_align._models.inference import copy_for_inference, load_for_inference
from lit_align._models.load import for_base, is_name, read_adapter, reading_options
from lit_align._report import evidence, proof, questions
from lit_align._report.contender import Contender, LogpsBySide
from lit_align._report.evidence import Evidence
from lit_align._report.gather import gather
from lit_align._report.held_out import HeldOut
from lit_align._report.options import Options
from lit_align.callbacks.keep_best import kept_best
from lit_align.datamodule import PreferenceDataModule
from lit_align.module import AlignmentModule

CPU_PROMPTS, ACCELERATOR_PROMPTS = 64, 1024


class RunEvidence:
    """Gathers the evidence on one run. It is made before training, because a model object is trained in place."""

    def __init__(self, module: AlignmentModule, folder: Path, options: Options, retained: HeldOut | None) -> None:
        self._module = module
        self._export = folder / "model"
        self._options = options
        self._retained = retained
        self._bytes: dict[torch.dtype, int] = {}
        settings = module.run_state().settings
        self._starts_as_reference = settings.reference is None and module.loss.needs_reference
        self._start: torch.nn.Module | None = None
        if isinstance(settings.policy, torch.nn.Module) and not (self._starts_as_reference and settings.adapted):
            self._start = copy.deepcopy(settings.policy if module.policy is None else module.policy).cpu()

    def note_size(self) -> None:
        """Note how much memory a whole model takes. By the time of the report, the weights may have been freed."""
        self._bytes = {dtype: inference.whole_size(self._module.policy, dtype) for dtype in inference.DTYPES}

    def gather(self, trainer: L.Trainer, data: PreferenceDataModule) -> Evidence:
        """Return what the export shows, on the held-out rows and in its replies."""
        module, options, state = self._module, self._options, self._module.run_state()
        device, dtype = trainer.strategy.root_device, state.placement.compute_dtype
        splits, slice_by = judged_splits(data.splits, picks_best=kept_best(trainer) is not None), data.settings.slice_by
        held_out = HeldOut(splits, slice_by) if splits else None
        validation = self._validation(trainer)
        trained, start = _joined(validation, splits, "logp"), None
        if self._starts_as_reference and not state.reference_changed:  # the reference was the untrained model
            start = _joined(validation, splits, "ref_logp")
        # Both models' log-probs or neither: scores from two precisions would differ by more than a small reward.
        both = start is not None and trained is not None
        retained, asked = self._retained, None
        needs_models = options.prompts or retained or not both
        if shortage := inference.shortage(self._bytes[dtype], device) if needs_models else None:
            retained, held_out = None, held_out if both else None
        elif options.prompts:
            pool = questions.pool_of(splits, data.splits["train"], data.unrated(), options.prompts, slice_by)
            asked = questions.choose(pool, pool, options.prompts)
        load_start = partial(self._load_start, device, dtype)
        load_export = partial(self._load_export, device, dtype, for_base(state.settings.model_kwargs))
        spec = module.batch_spec
        before = Contender("the model before", load_start, spec, held_out, start if both else None, retained)
        after = Contender("the model after", load_export, spec, held_out, trained if both else None, retained)
        if is_name(state.settings.policy):
            kwargs = state.settings.model_kwargs
            before = replace(before, elsewhere=self._loaders(trainer, state.settings.policy, kwargs))
            after = replace(after, elsewhere=self._loaders(trainer, self._export, for_base(kwargs)))
        prompts = CPU_PROMPTS if device.type == "cpu" else ACCELERATOR_PROMPTS
        found = gather(before, after, asked, [data.splits["train"], *splits.values()], options, device, prompts)
        if shortage:
            problem = f"The checks that need a whole model were skipped: {shortage}. Run `compare` on a larger machine."
            evidence.note_missing(found, problem, "no replies")
        elif held_out:
            self._prove(found, before, trained, device)
        return found

    def _loaders(self, trainer: L.Trainer, source: Any, model_kwargs: dict[str, Any]) -> list[Loader]:
        """Return a loader of a model for each of the run's other GPUs on this machine, if one holds it whole."""
        state, own = self._module.run_state(), trainer.strategy.root_device
        dtype, quantize = state.placement.compute_dtype, state.settings.quantize
        if own.type != "cuda" or inference.spread(self._bytes[dtype], own):
            return []
        others = [torch.device("cuda", index) for index in trainer.device_ids if index != own.index]
        load = partial(load_for_inference, source, self._module.tokenizer, may_spread=False)
        return [partial(load, device, dtype, quantize, model_kwargs) for device in others]

    def _validation(self, trainer: L.Trainer) -> Validation:
        """Return the log-probs of the exported step's validation: from the module, or else from its checkpoint."""
        state, best = self._module.run_state(), kept_best(trainer)
        if best and (best.step != trainer.global_step or not state.validation):
            return our_part(read_metadata(Path(best.best_model_path), best.weights_only))["validation"]
        if not state.validation and not state.trained and trainer.ckpt_path:
            with suppress(UserError):
                return our_part(read_metadata(Path(trainer.ckpt_path)))["validation"]
        return state.validation

    def _load_start(self, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
        if self._start is None:
            return self._module.run_state().load_start(device, dtype)
        return copy_for_inference(self._start, device, dtype)

    def _load_export(self, device: torch.device, dtype: torch.dtype, model_kwargs: dict[str, Any]) -> torch.nn.Module:
        module, settings = self._module, self._module.run_state().settings
        if settings.adapted and not getattr(module.policy, "name_or_path", None):  # no files hold the adapter's model
            model: Any = copy_for_inference(module.policy, device, dtype)
            adapters.fill(model, read_adapter(model.get_base_model(), self._export, {})[1], self._export)
            return model
        return load_for_inference(self._export, module.tokenizer, device, dtype, settings.quantize, model_kwargs)

    def _prove(self, found: Evidence, before: Contender, trained: LogpsBySide | None, device: torch.device) -> None:
        """Add what `model/` keeps of the gain when it is loaded in its own dtype, with none of the run's options."""
        module, state = self._module, self._module.run_state()
        dtype = source_dtype(module.policy, state.settings)
        if shortage := inference.shortage(self._bytes[dtype], device):
            found["problems"].append(f"The check of the export was skipped: {shortage}.")
            return
        load_export = partial(self._load_export, device, dtype, reading_options(for_base(state.settings.model_kwargs)))
        # Most CPUs compute in half precision ten times as slowly. What an export can lose, it loses in its weights.
        in_fp32 = state.placement.compute_dtype == torch.float32 and (device.type == "cpu" or dtype == torch.float32)
        load_served = (lambda: load_export().float()) if in_fp32 and not state.settings.quantize else load_export
        served_after = Contender("the export", load_served, module.batch_spec, before.split)
        served_before = replace(before, load=partial(self._load_start, device, dtype), validated=None)
        if in_fp32:
            served_before = before
        with evidence.checking("The check of the export", found):
            result = proof.prove(before, trained, (served_before, served_after), self._options.max_rows)
            found["export"] = export = {"dtype": str(dtype).removeprefix("torch.")} | result
            if problems := proof.problems(export):
                found["problems"] += problems
                found["doubts"].append("The export is not the model that was judged.")


def _joined(validation: Validation, splits: dict[str, Split], name: str) -> LogpsBySide | None:
    """Return the `logp` or `ref_logp` of all rows of the splits, if each split was validated whole."""
    sets: list[Any] = [validation.get(split.fingerprint) for split in splits.values()]
    if not sets or not all(sets) or name not in sets[0]["reply"]:
        return None
    return {side: torch.cat([scores[side][name] for scores in sets]).numpy() for side in sets[0]}
