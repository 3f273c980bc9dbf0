"""End a run with an answer: did the model get better?"""

import sys
from collections import defaultdict
from typing import Any

import lightning as L
import numpy as np
import torch

from lit_align._core.errors import StoreError, UserError, shown
from lit_align._core.identity import hash_of
from lit_align._core.metrics_csv import Curves, read_curves
from lit_align._export.model_card import add_verdict
from lit_align._export.output_folder import weeks_of, weight_hashes
from lit_align._generation.judge import Judge, JudgeSettings
from lit_align._generation.prompt_text import prompt_text
from lit_align._lightning.order import Slot
from lit_align._lightning.patches.fit_loop import closes_step
from lit_align._lightning.run_folder import finished_report, on_first_rank, publish_run, run_folder
from lit_align._lightning.run_logger import RunLogger
from lit_align._report import evidence
from lit_align._report.held_out import HeldOut, retained_rows
from lit_align._report.options import Options
from lit_align._report.page import Result, announce, make_result, write
from lit_align.callbacks._common import alignment_module, our_data, splits_of
from lit_align.callbacks._run_evidence import RunEvidence
from lit_align.callbacks.keep_best import exported_step, kept_best


class Report(Options, L.Callback):
    """A callback that, after `fit`, compares the model that `Export` wrote with the one that the run started from.

    It prints a verdict, writes `report.html` and `report.json` to the run folder, and keeps the latter as `result`.

    Args:
        prompts: How many prompts both models answer. With 0 nothing is generated, and the verdict cannot be `better`.
        temperature: At which the replies are sampled. Set it to your server's.
        max_new_tokens: The longest reply to generate. By default, half as long again as the typical desirable one.
        judge: What says which replies are better: the name or folder of a sequence classifier or reward model, a
            function `f(prompts, replies) -> scores` or its import path, or an OpenAI-compatible address.
        judge_label: The classifier's label that means "good".
        judge_model: The name of the language model behind the judge's address.
        judge_rubric: What that model grades a reply by.
        max_rows: The most held-out rows to score, and labelled rows for the forecast to learn from. By default
            as many as take a few minutes.
        require: The command line exits with 3 if the verdict is lower: not_worse, better or none.
        retain: A source of ordinary chats or replies. Losing likelihood on it is a harm.
        judge_length: "control" takes length out of the judge's win rate, and "keep" leaves it in.
    """

    slot = Slot.REPORT

    def __post_init__(self) -> None:
        super().__post_init__()
        self.result: dict[str, Any] | None = None  # on the first rank, after a fit
        self._points: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)  # of the curves, by logged name

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self.result = None
        self._points.clear()
        self._folder = run_folder(trainer)  # here, while all ranks are together
        on_first_rank(trainer, lambda: self._prepare(trainer))

    def _prepare(self, trainer: L.Trainer) -> None:
        """Try the judge and read all data now, and not after the training."""
        module, data = alignment_module(trainer.lightning_module), our_data(trainer)
        retained = retained_rows(self, data.settings, module.batch_spec) if data else None
        splits, judge = splits_of(trainer), JudgeSettings.of(self)
        if data and self.prompts:
            data.unrated()  # the log may be rotated before the run ends
        if judge and splits:
            trial = HeldOut({"train": splits["train"].sample(1)})
            prompt, reply = trial.example(0).prompt, prompt_text(trial.example(0).completions[0])
            Judge(judge, torch.device("cpu")).scores([prompt], [reply], lambda: trial.source_rows([0]))
        # This is all that the report rests on, but the model. After a change, a finished run is judged again.
        options, rows = self.plain() | {"require": None}, [split.fingerprint for split in splits.values()]
        self._inputs = hash_of([options, judge and judge.identity(), rows, retained and retained.fingerprints])
        settings = module.run_state().settings
        self._weeks = weeks_of(settings.policy, settings.model_kwargs)
        self._evidence = RunEvidence(module, self._folder, self, retained)

    def on_fit_start(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.is_global_zero:
            self._evidence.note_size()

    def on_train_batch_end(self, trainer: L.Trainer, *_: Any, **__: Any) -> None:
        if closes_step(trainer):
            self._note_points(trainer, "train/")

    def on_validation_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._note_points(trainer, "val/")

    def _note_points(self, trainer: L.Trainer, prefix: str) -> None:
        for name, value in trainer.callback_metrics.items() if trainer.is_global_zero else ():
            if name.startswith(prefix) and np.isfinite(number := float(value)):
                self._points[name].append((trainer.global_step - 1, number))

    def state_dict(self) -> dict[str, Any]:
        return {name: torch.tensor(points, dtype=torch.float64) for name, points in self._points.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._points = defaultdict(list, {name: points.tolist() for name, points in state_dict.items()})

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        # Lightning calls this only after a fit that ended well, once the strategy has given the device back.
        if stage != "fit" or not trainer.is_global_zero:
            return
        try:
            self.result = self._report(trainer)
        except StoreError:
            raise
        except Exception as error:
            # Not `warnings.warn`, which a filter can turn into an error.
            print(f"Warning: training finished, but the report failed: {evidence.describe(error)}", file=sys.stderr)
        finally:
            del self._evidence  # it may hold a copy of the model

    def _report(self, trainer: L.Trainer) -> Result:
        module, data = alignment_module(trainer.lightning_module), our_data(trainer)
        state, exported = module.run_state(), self._folder / "model"
        earlier = None if state.trained else finished_report(self._folder, trainer.global_step)
        if earlier and earlier.get("inputs") == self._inputs and earlier["status"] == "whole":
            announce(self._folder, earlier)
            page = self._folder / "report.html"
            return Result(earlier, page.read_text(encoding="utf-8") if page.is_file() else "")
        if not exported.is_dir():
            raise UserError(f"There is no model in {exported}. Add lit_align.callbacks.Export to the callbacks.")
        supervised = module.loss.is_supervised
        found = self._evidence.gather(trainer, data) if data else evidence.nothing(supervised=supervised)
        if self.prompts and not data:
            evidence.note_missing(
                found, "The report takes its prompts from a PreferenceDataModule. Use `compare`.", "no replies"
            )
        result = make_result(
            found,
            models=(state.trained_with["policy"] or "the starting model", shown(exported)),
            splits=splits_of(trainer),
            settings={"model": state.trained_with, "run": _run_settings(trainer), "report": self.plain()},
            curves=self._curves(),
            earlier=self._weeks,
        )
        result["inputs"] = self._inputs
        result["models"]["sha256"] = weight_hashes(exported)
        add_verdict(exported, result)
        write(self._folder, result)
        publish_run(trainer)
        announce(self._folder, result)
        _log_figures(trainer, result)
        return result

    def _curves(self) -> Curves:
        """Return the run's curves. The checkpoint of an earlier release held none, so its start is in metrics.csv."""
        own = {name: np.array(points) for name, points in self._points.items()}
        is_whole = "train/loss" in own and own["train/loss"][0, 0] == 0
        return own if is_whole else read_curves(self._folder / "metrics.csv") or own


def _log_figures(trainer: L.Trainer, result: Result) -> None:
    """Give the user's own loggers the verdict, as 1, 0 or -1, and the figures behind it."""
    ranking, judge = result["ranking"] or {}, result["judge"] or {}
    estimates = {
        "auroc_beyond_length": ranking.get("beyond_length"),
        "desirable_logp_change": ranking.get("logp_per_token_change", {}).get("desirable"),
        "win_rate": judge.get("win_rate"),
        "forecast": (result["forecast"] or {}).get("change"),
    }
    figures = {f"report/{name}": estimate["value"] for name, estimate in estimates.items() if estimate}
    figures["report/verdict"] = {"better": 1.0, "no evidence": 0.0, "worse": -1.0}[result["verdict"]]
    for logger in trainer.loggers:
        if not isinstance(logger, RunLogger):
            logger.log_metrics(figures, trainer.global_step)


def _run_settings(trainer: L.Trainer) -> dict[str, Any]:
    data = our_data(trainer)
    return {
        "steps": trainer.global_step,
        "exported_step": exported_step(trainer),
        "picked_by": best.monitor if (best := kept_best(trainer)) else None,
        "strategy": type(trainer.strategy).__name__,
        "devices": trainer.world_size,
        "precision": trainer.precision,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "batch_size": data and data.batch_size,
        "global_batch_size": data and data.global_batch_size,
        "max_tokens": data and data.max_tokens,
        "balance": data and data.settings.balance,
    }
