"""Each family trains in its published class, and leaves as it came."""

from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

from lit_align import AlignmentModule
from tests import families
from tests.models.helpers import assert_same_logps, edit, export_checkpoint, read, trained, weights

TOWERS = ("vision", "visual", "audio", "projector")


@pytest.fixture(scope="module", params=families.FAMILIES)
def source(request, tmp_path_factory):
    folder = families.save(tmp_path_factory.mktemp(request.param), request.param)
    edit(folder, "preprocessor_config.json", do_resize=True)
    return folder


def loaded(source, folder):
    cls = getattr(transformers, read(source, "config.json")["architectures"][0])
    model, found = cls.from_pretrained(folder, output_loading_info=True, use_kernels=False)
    assert not any(found.values())
    return model


def test_the_full_export_is_the_source_with_trained_weights(source, tmp_path):
    module = trained(source)
    module.save_pretrained(tmp_path)
    assert_same_logps(loaded(source, tmp_path), module.policy)
    for file in Path(source).iterdir():
        assert file.suffix == ".safetensors" or (tmp_path / file.name).read_bytes() == file.read_bytes(), file.name
    before, after = weights(source), weights(tmp_path)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before if any(word in name for word in TOWERS))


def test_the_adapter_attaches_to_the_source_and_merges_into_it(source, tmp_path):
    module, adapter = trained(source, lora={"r": 2, "lora_alpha": 8}), tmp_path / "adapter"
    module.save_pretrained(adapter)
    assert not any(word in name for name in weights(adapter) for word in TOWERS)
    attached = PeftModel.from_pretrained(loaded(source, source), adapter, strict_adapter_check="error")
    assert_same_logps(attached, module.policy)
    export_checkpoint(AlignmentModule(adapter), None, tmp_path / "merged", merge=True)
    assert_same_logps(loaded(source, tmp_path / "merged"), module.policy)
    assert weights(tmp_path / "merged").keys() == weights(source).keys()
