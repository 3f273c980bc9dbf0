"""Whatever Lightning ships for training works on the module, or is refused in a line."""

import lightning.pytorch.callbacks as shipped
import pytest
import torch
from safetensors.torch import load_file

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align.callbacks import Export
from lit_align.losses import DPO
from tests import single, tiny


class LastLayerLater(shipped.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.policy.model.layers[1])

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.policy.model.layers[1], optimizer)


CALLBACKS = {
    "BaseFinetuning": LastLayerLater,
    "BatchSizeFinder": lambda: shipped.BatchSizeFinder(max_trials=1, steps_per_trial=1),
    "DeviceStatsMonitor": shipped.DeviceStatsMonitor,
    "EarlyStopping": lambda: shipped.EarlyStopping("val/loss"),
    "EMAWeightAveraging": lambda: shipped.EMAWeightAveraging(decay=0.5),
    "GradientAccumulationScheduler": lambda: shipped.GradientAccumulationScheduler({1: 2}),
    "LambdaCallback": shipped.LambdaCallback,
    "LearningRateFinder": lambda: shipped.LearningRateFinder(1e-4, 1e-2, num_training_steps=14),
    "LearningRateMonitor": shipped.LearningRateMonitor,
    "ModelCheckpoint": lambda: shipped.ModelCheckpoint(monitor="val/loss"),
    "ModelPruning": lambda: shipped.ModelPruning("l1_unstructured", amount=0.2),
    "ModelSummary": shipped.ModelSummary,
    "OnExceptionCheckpoint": lambda: shipped.OnExceptionCheckpoint("."),
    "RichModelSummary": shipped.RichModelSummary,
    "RichProgressBar": shipped.RichProgressBar,
    "SpikeDetection": shipped.SpikeDetection,
    "StochasticWeightAveraging": lambda: shipped.StochasticWeightAveraging(1e-3, swa_epoch_start=1, device=None),
    "ThroughputMonitor": lambda: shipped.ThroughputMonitor(batch_size_fn=len),
    "Timer": shipped.Timer,
    "TQDMProgressBar": shipped.TQDMProgressBar,
    "WeightAveraging": shipped.WeightAveraging,
}
REFUSED = {"ModelPruning", "StochasticWeightAveraging"}
# Base classes, one for `predict`, and one that needs an attribute named `backbone`.
NOT_FOR_TRAINING = {"Callback", "Checkpoint", "ProgressBar", "BasePredictionWriter", "BackboneFinetuning"}


def test_the_table_is_whole():
    assert set(shipped.__all__) == CALLBACKS.keys() | NOT_FOR_TRAINING


@pytest.mark.parametrize("name", CALLBACKS)
def test_the_module_its_checkpoint_and_its_export_hold_the_same_weights(llama, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    module = AlignmentModule(llama, loss=DPO(), learning_rate=1e-3, lr_scheduler="constant")
    data = PreferenceDataModule(tiny.pairs(16), val=tiny.pairs(4, seed=1), batch_size=4)
    shown = {"enable_checkpointing": True, "enable_progress_bar": True, "enable_model_summary": True}
    trainer = single.trainer(max_epochs=2, logger=True, callbacks=[CALLBACKS[name](), Export()], **shown)
    if name in REFUSED:
        with pytest.raises(UserError, match=f"^{name} [^\\n]*$"):
            trainer.fit(module, data)
        return
    trainer.fit(module, data)
    trainer.save_checkpoint("last.ckpt")
    weights, start = module.policy.state_dict(), tiny.model().state_dict()
    assert not torch.equal(weights["model.layers.1.mlp.up_proj.weight"], start["model.layers.1.mlp.up_proj.weight"])
    torch.testing.assert_close(module.reference.state_dict(), start)
    torch.testing.assert_close(AlignmentModule.load_from_checkpoint("last.ckpt").policy.state_dict(), weights)
    torch.testing.assert_close(load_file(f"{trainer.log_dir}/model/model.safetensors"), dict(weights))


def test_a_compiled_module_is_pointed_to_its_own_setting(llama):
    with pytest.raises(UserError, match="compile=True"):
        single.fit(torch.compile(AlignmentModule(llama), backend="eager"), tiny.pairs(4), max_steps=1)
