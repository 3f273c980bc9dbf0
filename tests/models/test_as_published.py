"""Models as they are published, and exports that keep all of them."""

import shutil
import weakref
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align._export import weight_files
from lit_align._export.rounding import rounded
from lit_align._models.load import load_model
from tests import families, tiny
from tests.models.helpers import assert_same_logps, edit, export, export_checkpoint, logps, read, trained, weights
from tests.ranks import run_arguments
from tests.single import trainer


def rewrite(folder, change):
    stored = {name: value.clone() for name, value in weights(folder).items()}
    save_file(change(stored), f"{folder}/model.safetensors", {"format": "pt"})


def as_version_4_wrote_it(folder):
    tiny.model().bfloat16().save_pretrained(tiny.save(folder))
    edit(folder, "config.json", ["rope_parameters", "dtype"], rope_theta=5e5, torch_dtype="bfloat16")
    (folder / "chat_template.jinja").unlink()
    edit(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", chat_template=tiny.CHATML)
    edit(folder, "generation_config.json", temperature=0.6)  # without do_sample, transformers will not save this
    (folder / "tokenizer.model").write_text("for converters")
    return folder


@pytest.mark.parametrize("given_as", ["folder", "object"])
def test_only_what_changed_is_written_into_the_sources_files(tmp_path, given_as):
    base, out, template = as_version_4_wrote_it(tmp_path / "base"), tmp_path / "out", tiny.CHATML + "{# é #}"
    policy = base if given_as == "folder" else AutoModelForCausalLM.from_pretrained(base, attention_dropout=0.25)
    module = trained(policy, chat_template=template, model_kwargs={"attention_dropout": 0.25})
    module.save_pretrained(out, dtype="float32")
    assert read(out, "config.json") == read(base, "config.json") | {"torch_dtype": "float32", "attention_dropout": 0.25}
    assert read(out, "tokenizer_config.json") == read(base, "tokenizer_config.json") | {"chat_template": template}
    for name in ("tokenizer.json", "tokenizer.model", "generation_config.json"):
        assert (out / name).read_bytes() == (base / name).read_bytes()
    assert AutoTokenizer.from_pretrained(out).chat_template == template
    assert_same_logps(AutoModelForCausalLM.from_pretrained(out), module.policy)


def test_an_export_does_without_a_source_that_is_gone(tmp_path):
    module = trained(tiny.save(tmp_path / "base"))
    shutil.rmtree(tmp_path / "base")
    module.save_pretrained(tmp_path / "out")
    assert_same_logps(load_model(tmp_path / "out"), module.policy)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tiny.CHATML


def test_layers_that_only_servers_use_are_carried_along(tmp_path):
    base = families.save(tmp_path / "base", "qwen3_5")
    rewrite(base, lambda stored: stored | {"mtp.fc.weight": torch.ones(3)})
    AlignmentModule(base).save_pretrained(tmp_path / "out")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(base))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: {k: v for k, v in stored.items() if "lm_head" not in k}, "lack 1 .* lm_head.weight"),
        (lambda stored: stored | {"model.norm.weight": torch.ones(3)}, r"norm.weight has the shape \[3\]"),
    ],
)
def test_weights_that_would_be_random_are_refused(tmp_path, change, message):
    rewrite(tiny.save(tmp_path), change)
    with pytest.raises(UserError, match=message):
        AlignmentModule(tmp_path, lora={}).configure_model()


def test_unused_weights_a_cut_file_and_another_kind_of_model_are_told(tmp_path):
    rewrite(tiny.save(tmp_path), lambda stored: stored | {"v_head.weight": torch.ones(3)})
    with pytest.warns(UserWarning, match="not used or exported, such as v_head"):
        load_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match="Cannot load the model"):
        load_model(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(UserError, match="a t5 model, and not a causal"):
        load_model(tmp_path)


def test_an_adapter_keeps_its_bases_revision(tmp_path):
    """Two revisions, as the Hub's client stores them."""
    repository = tmp_path / "models--maker--model"
    (repository / "refs").mkdir(parents=True)
    for seed, revision in enumerate(["main", "v1"]):
        (repository / "refs" / revision).write_text(str(seed) * 40)
        folder = tiny.save(repository / "snapshots" / (str(seed) * 40), seed=seed)
        edit(folder, "config.json", note=revision)
    cache = {"cache_dir": str(tmp_path), "local_files_only": True}
    module = trained("maker/model", lora={"r": 2}, model_kwargs=cache | {"revision": "v1"})
    module.save_pretrained(tmp_path / "out")
    assert read(tmp_path / "out", "adapter_config.json")["revision"] == "1" * 40
    assert_same_logps(load_model(tmp_path / "out", **cache), module.policy)
    export_checkpoint(AlignmentModule(tmp_path / "out", model_kwargs=cache), None, tmp_path / "merged", merge=True)
    assert read(tmp_path / "merged", "config.json") == read(folder, "config.json")


def test_mxfp4_is_unpacked_and_its_experts_train(tmp_path):
    """Each four bits are an index into E2M1's values, and each 32 of them share a power of two."""
    base, values = families.save(tmp_path / "base", "gpt_oss", intermediate_size=32), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    model, stored = load_model(base), {name: value.clone() for name, value in weights(base).items()}
    for name in [name for name in stored if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes = torch.randint(8, stored.pop(name).mT.shape, dtype=torch.uint8)
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).unsqueeze(2)
        stored[f"{name}_scales"] = torch.full((*codes.shape[:2], 1), 127 - 6, dtype=torch.uint8)
        model.get_parameter(name).data = torch.tensor(values)[codes.long()].mT / 64
    save_file(stored, f"{base}/model.safetensors", {"format": "pt"})
    edit(base, "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.warns(UserWarning, match="stored in mxfp4"):
        module = trained(base)
    assert_same_logps(module.reference, model)
    assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in module.policy.parameters())
    module.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in read(tmp_path / "out", "config.json")
    assert_same_logps(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), module.policy)
    with pytest.raises(UserError, match="lit-align export --model.policy"):
        AlignmentModule(base, lora={}, quantize="4bit").configure_model()
    export_checkpoint(AlignmentModule(base), None, tmp_path / "unpacked", merge=False)
    assert_same_logps(load_model(tmp_path / "unpacked"), model)


def test_an_export_holds_one_file_at_a_time(tmp_path):
    base = families.save(tmp_path / "base", "qwen3_moe", num_hidden_layers=8, tie_word_embeddings=True)
    copies, held, on_host = weakref.WeakSet(), [], weight_files.on_host

    def watched(*arguments):
        def convert(name, tensor):
            copies.add(value := on_host(*arguments)(name, tensor))
            held.append(sum(copy.nbytes for copy in copies))
            return value

        return convert

    with patch.multiple(weight_files, FILE_BYTES=50_000, on_host=watched):
        AlignmentModule(base).save_pretrained(tmp_path / "out")
    torch.testing.assert_close(weights(tmp_path / "out"), weights(base))
    assert max(held) < 50_000 + 40_000 < sum(value.nbytes for value in weights(base).values()) / 3
    assert_same_logps(load_model(tmp_path / "out"), load_model(base))


@pytest.mark.parametrize("lora", [None, {"r": 2, "modules_to_save": ["lm_head"]}], ids=["full", "lora"])
def test_a_checkpoint_is_rounded_once(tmp_path, lora):
    module = AlignmentModule(as_version_4_wrote_it(tmp_path / "base"), lora=lora, learning_rate=0.01)
    run = trainer(max_steps=1)
    run.fit(module, PreferenceDataModule(tiny.thumbs(2, 2), val_fraction=0))
    run.save_checkpoint(tmp_path / "a.ckpt")
    flags = ["--ckpt_path", tmp_path / "a.ckpt", *["--merge"] * bool(lora)]
    exact, half = export(tmp_path / "exact", *flags, "--dtype", "float32"), export(tmp_path / "half", *flags)
    torch.testing.assert_close(logps(load_model(exact)), logps(module.policy), rtol=0, atol=1e-5)
    once = {name: rounded(name, value, torch.bfloat16) for name, value in weights(exact).items()}
    torch.testing.assert_close(weights(half), once, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(half).dtype == torch.bfloat16


def test_the_command_merges_an_adapter_folder_and_refuses_what_it_cannot_do(llama, tmp_path):
    module = trained(llama, lora={"r": 2})
    module.save_pretrained(tmp_path / "adapter")
    merged = export(tmp_path / "merged", "--model.policy", tmp_path / "adapter", "--merge")
    assert_same_logps(load_model(merged), module.policy)
    assert "Aligned with" not in (merged / "README.md").read_text()
    rewrite(merged, lambda stored: stored | {"model.norm.weight": torch.full((32,), 1e5)})
    for flag, message in {
        "--merge": "holds a whole model",
        "--dtype=int8": "bfloat16",
        "--dtype=float16": "large",
    }.items():
        assert (
            message
            in run_arguments(tmp_path, ["export", "--model.policy", merged, "--output", tmp_path / "x", flag]).error
        )
    assert not (tmp_path / "x").exists()
