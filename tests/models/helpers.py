import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from lit_align import AlignmentModule, collate
from lit_align._export.export import export_checkpoint as export_from_files
from lit_align.losses import DPO
from tests import tiny
from tests.ranks import run_arguments

TEXT = torch.randint(3, tiny.VOCAB, (1, 20), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logps(model, ids=TEXT):
    return model(input_ids=ids).logits.float().log_softmax(-1)


def assert_same_logps(model, expected, ids=TEXT):
    torch.testing.assert_close(logps(model, ids), logps(expected, ids), rtol=0, atol=1e-4)


def trained(policy, rows=None, **settings):
    """A module after one step of SGD, with no Trainer. As under DDP, each weight that trains needs a gradient."""
    module = AlignmentModule(policy, loss=DPO(), **settings)
    module.configure_model()
    before = logps(module.policy)
    module.compute_loss(collate(rows or tiny.token_pairs(2))).backward()
    for name, weight in module.named_parameters():
        if weight.requires_grad:
            assert weight.grad is not None, name
            weight.data -= 0.1 * weight.grad
    assert not torch.allclose(logps(module.policy), before, atol=1e-3)
    return module


def weights(folder):
    return {name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()}


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def edit(folder, name, drop=(), **changes):
    content = read(folder, name) if Path(folder, name).exists() else {}
    Path(folder, name).write_text(
        json.dumps({key: value for key, value in content.items() if key not in drop} | changes)
    )


def export(output, *flags):
    result = run_arguments(output, ["export", "--output", output, *flags])
    assert result.error is None, result.error
    return output


def export_checkpoint(module, checkpoint, output, **options):
    export_from_files(module.run_state().settings, checkpoint, output, **options)
