"""An export replaces an earlier export's files, and nothing else."""

import pytest
import torch
from safetensors.torch import load_file

from lit_align import AlignmentModule
from lit_align._core.errors import UserError
from lit_align._export.output_folder import MANIFEST
from tests import tiny


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("base_is_an_export", [False, True])
def test_an_adapter_is_refused_in_its_bases_folder(llama, tmp_path, base_is_an_export):
    base = tmp_path / "base"
    AlignmentModule(llama).save_pretrained(base) if base_is_an_export else tiny.save(base)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="Name another folder"):
        AlignmentModule(base, lora={}).save_pretrained(tmp_path / "base" / ".." / "base")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json", "tokenizer.json"])
def test_another_models_files_are_refused(llama, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"holds {name}, which lit_align did not write"):
        AlignmentModule(llama).save_pretrained(tmp_path)
    assert contents(tmp_path) == {name: b"mine"}


def test_other_files_stay_through_several_exports(llama, tmp_path):
    (tmp_path / "adapter_v1").mkdir()
    mine = dict.fromkeys(["model_best.safetensors", "adapter_notes.txt", "adapter_v1/config.json", "README.md"], b"x")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    for options, weights, stale in [({}, "model", "adapter_"), ({"lora": {}}, "adapter_model", "")] * 2:
        AlignmentModule(llama, **options).save_pretrained(tmp_path)
        found = contents(tmp_path)
        assert mine.items() <= found.items() and f"{weights}.safetensors" in found
        assert not {f"{stale}model.safetensors", f"{stale}config.json"} & found.keys()


@pytest.mark.parametrize("manifest", [True, False], ids=["now", "format 1"])
@pytest.mark.parametrize("note", ["", "\nMy notes.\n"])
def test_an_earlier_export_is_replaced_but_for_an_edited_card(llama, tmp_path, manifest, note):
    AlignmentModule(llama).save_pretrained(tmp_path)
    if not manifest:
        (tmp_path / MANIFEST).unlink()
        (tmp_path / "README.md").write_text((tmp_path / "README.md").read_text().partition("\n## Use")[0])
    card = (tmp_path / "README.md").read_text() + note
    (tmp_path / "README.md").write_text(card)
    model = tiny.model(seed=1)
    AlignmentModule(model, tokenizer=llama, learning_rate=1e-5).save_pretrained(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))
    assert ((tmp_path / "README.md").read_text() == card) == bool(note)


def test_what_a_killed_export_left_is_cleared(llama, tmp_path):
    (tmp_path / ".out.partial").mkdir()
    (tmp_path / ".out.partial" / "model-00001-of-00002.safetensors").write_text("half")
    AlignmentModule(llama).save_pretrained(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert [path.name for path in tmp_path.glob("out/*.safetensors")] == ["model.safetensors"]
