"""Leave the trained model in the run folder."""

import lightning as L

from lit_align._core.ranks import gather_ranks
from lit_align._export import output_folder
from lit_align._lightning.order import Slot
from lit_align._lightning.run_folder import finished_report, on_first_rank, remove_report, run_folder
from lit_align.callbacks._common import alignment_module
from lit_align.callbacks.keep_best import exported_step, kept_best


class Export(L.Callback):
    """A callback that, after `fit`, writes the policy (or its adapter) to `model/` in the run folder.

    Beside `KeepBest`, it writes the best step.
    """

    slot = Slot.EXPORT

    def setup(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        self._pending = stage == "fit"
        if self._pending:
            self._folder = run_folder(trainer)
            on_first_rank(trainer, lambda: output_folder.check(self._folder / "model"))  # now, and not after the work

    def on_train_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        module = alignment_module(pl_module)
        finished = not module.run_state().trained and finished_report(self._folder, trainer.global_step) is not None
        if trainer.strategy.broadcast(finished):
            self._pending = False
            return
        if trainer.is_global_zero:
            remove_report(self._folder)
        if exported_step(trainer) == trainer.global_step:
            module.save_pretrained(self._folder / "model")
            self._pending = False
            gather_ranks(None, trainer.world_size)  # or the other ranks would wait for it under NCCL's time limit

    def on_fit_end(self, trainer: L.Trainer, pl_module: L.LightningModule) -> None:
        if self._pending:  # resumed with no step left, so that Lightning never began to train
            self.on_train_end(trainer, pl_module)

    def teardown(self, trainer: L.Trainer, pl_module: L.LightningModule, stage: str) -> None:
        """Write the best step, where that is an earlier one."""
        best = kept_best(trainer)
        if stage != "fit" or best is None or not trainer.is_global_zero:
            return
        score = f"{best.best_model_score:.4g}"
        print(f"\nThe best {best.monitor}, {score}, is at step {best.step} of {trainer.global_step}.")
        if self._pending:
            best.best_step().export(self._folder / "model")
