"""The first release loaded Qwen3.5 in its text-only class, and let Gemma 3's tower into LoRA and the optimizer.

It wrote each checkpoint in `towers` after step 1, and stored the log-probs that it had after steps 1 and 2.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_align import AlignmentModule
from lit_align._checkpoint.reading import read_metadata
from lit_align._core.errors import UserError
from lit_align._models.load import load_model
from lit_align._models.placement import Placement
from tests import tiny
from tests.models.helpers import export, logps
from tests.single import fit

STORED = Path(__file__).parent / "towers"


@pytest.mark.parametrize("checkpoint", sorted(path.name for path in STORED.glob("*.ckpt")))
def test_a_stored_run_loads_exports_and_resumes(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    expected = load_file(checkpoint.replace(".ckpt", ".safetensors"))

    def assert_after(step, model):
        got = logps(model, torch.tensor([[5, 9, 14, 20]]))[0, -1]
        torch.testing.assert_close(got, expected[str(step)], rtol=0, atol=1e-4)

    module = AlignmentModule.load_from_checkpoint(checkpoint)
    assert_after(1, module.policy)
    assert_after(1, load_model(export("out", "--ckpt_path", checkpoint)))
    fit(module, tiny.pairs(4), {"batch_size": 2, "chat_format": "plain"}, checkpoint, max_steps=2)
    assert_after(2, module.policy)

    module._models.placement = Placement(fsdp=True)
    sharded = read_metadata(Path(checkpoint))["lit_align"] | {"layout": {"kind": "FSDP2", "world_size": 1}}
    with pytest.raises(UserError, match="(?s)before towers were frozen.*lit-align export"):
        module._saved_state.check_before_loading(sharded, checkpoint, fitting=True)
