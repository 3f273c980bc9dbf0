"""Other tools' adapters continue whole, and a vocabulary grows with its tokenizer."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from lit_align import AlignmentModule
from lit_align._core.errors import UserError
from lit_align._models.load import load_model
from tests import families, tiny
from tests.models.helpers import assert_same_logps, edit, export_checkpoint, logps, read, trained, weights
from tests.ranks import run, write_rows

NEW = torch.tensor([[5, tiny.VOCAB, 14, tiny.VOCAB + 1, 7]])


def adapted(model, **settings):
    model = get_peft_model(model, LoraConfig(r=2, task_type="CAUSAL_LM", **{"target_modules": ["q_proj"]} | settings))
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    return model


def merged(adapter, output):
    export_checkpoint(AlignmentModule(adapter), None, output, merge=True)
    return load_model(output)


def assert_continues(adapter, expected, folder):
    """It starts as `expected`, and the export and its merge hold all that was trained."""
    assert_same_logps(load_model(adapter), expected)
    module = trained(adapter)
    with module._models.reference.frozen.active() as reference:
        assert_same_logps(reference, expected)
    module.save_pretrained(folder / "out")
    assert_same_logps(merged(folder / "out", folder / "merged"), module.policy)
    return module


@pytest.mark.parametrize(
    ("family", "made_with"),
    [("qwen3_5", AutoModelForImageTextToText), ("qwen3_5", AutoModelForCausalLM), ("llama4", AutoModelForCausalLM)]
    + [("gemma3", AutoModelForImageTextToText)],  # its tower has a `q_proj` too
)
def test_an_adapter_of_the_whole_or_the_text_only_class_continues(tmp_path, family, made_with):
    base = families.save(tmp_path / "base", family)
    sft = adapted(made_with.from_pretrained(base))
    sft.save_pretrained(tmp_path / "sft")
    module = assert_continues(tmp_path / "sft", sft, tmp_path)
    whole = AutoModelForImageTextToText.from_pretrained(base)
    assert_same_logps(PeftModel.from_pretrained(whole, tmp_path / "out", strict_adapter_check="error"), module.policy)
    assert len(weights(tmp_path / "out")) == len(weights(tmp_path / "sft"))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["frozen embeddings", "added tokens", "some rows", "lora on embeddings"])
def test_an_adapter_with_embeddings_continues_whole(tmp_path, kind, tied):
    base = tiny.save(tmp_path / "base", tie_word_embeddings=tied)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    model.get_input_embeddings().weight.data[::2] += 0.1
    if kind == "added tokens":
        tokenizer.add_tokens(["<knot>", "<tide>"], special_tokens=True)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = {
        "added tokens": {"modules_to_save": ["embed_tokens", "lm_head"]},
        "some rows": {"trainable_token_indices": list(range(3, 200))},
        "lora on embeddings": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    }
    sft = adapted(model, **settings.get(kind, {}))
    sft.save_pretrained(tmp_path / "sft", save_embedding_layers=True)
    tokenizer.save_pretrained(tmp_path / "sft")
    module = assert_continues(tmp_path / "sft", sft, tmp_path)
    assert_same_logps(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), module.policy)
    assert read(tmp_path / "merged", "config.json")["tie_word_embeddings"] == (
        tied and kind in ("frozen embeddings", "some rows")
    )


@pytest.mark.parametrize(("change", "message"), [("lose", "lacks 1 of its weights"), ("add", "has no place for")])
def test_an_adapter_that_does_not_fit_is_refused(llama, tmp_path, change, message):
    adapted(AutoModelForCausalLM.from_pretrained(llama)).save_pretrained(tmp_path)
    stored = weights(tmp_path)
    name = min(stored)
    stored |= {name.replace("layers.0", "layers.7"): stored[name].clone()} if change == "add" else {}
    stored.pop(name if change == "lose" else None, None)
    save_file(stored, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UserError, match=message):
        AlignmentModule(tmp_path).configure_model()


def base_model(folder, **overrides):
    """One whose tokenizer has no template, and other special tokens than ChatML's."""
    tiny.save(folder, **overrides)
    (folder / "chat_template.jinja").unlink()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace("<|im_", "<|text_"))
    return folder


@pytest.mark.parametrize("lora", [None, {"r": 2}], ids=["full", "lora"])
@pytest.mark.parametrize("shape", [{}, {"tie_word_embeddings": True}, {"vocab_size": 272}], ids=str)
def test_a_templates_new_tokens_train_and_end_the_exports_replies(tmp_path, lora, shape):
    base, end = base_model(tmp_path / "base", **shape), tiny.VOCAB + 1
    rows = [{"prompt_ids": [tiny.VOCAB, 5], "chosen_ids": [9, end], "rejected_ids": [9, 8]}]
    module = trained(base, rows, chat_template="chatml", lora=lora)
    with module._models.reference.frozen.active() as reference:
        before = logps(reference, torch.tensor([[tiny.VOCAB, 5, 9]]))[0, -1]
        assert "vocab_size" in shape or before[end] == before[end - 1], "both rows start as the mean"
    assert logps(module.policy, torch.tensor([[tiny.VOCAB, 5, 9]]))[0, -1, end] > before[end]
    head = module.policy.get_output_embeddings()(torch.eye(32)).T
    assert not torch.equal(head[end], head[end - 1])

    out = tmp_path / "out"
    module.save_pretrained(out)
    if lora:
        assert_same_logps(AutoPeftModelForCausalLM.from_pretrained(out), module.policy, NEW)
        assert_continues(out, module.policy, tmp_path / "again")
    model, out = (merged(out, tmp_path / "m"), tmp_path / "m") if lora else (load_model(out), out)
    assert_same_logps(model, module.policy, NEW)
    assert model.generation_config.eos_token_id[0] == model.config.eos_token_id[0] == end
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.eos_token_id == end and tokenizer.chat_template == module.tokenizer.chat_template
    assert tokenizer.encode("<|im_start|>a<|im_end|>")[::2] == [end - 1, end]


def test_a_base_model_with_new_tokens_gets_its_report_and_can_be_sampled(tmp_path):
    options = {"model.policy": base_model(tmp_path / "base"), "model.chat_template": "chatml", "model.loss": "SFT"}
    options["data.train"] = write_rows(tmp_path / "pairs.jsonl", tiny.pairs(12))
    result = run(tmp_path, options | {"report.prompts": 1, "report.max_new_tokens": 2})
    report = read(result.folder, "report.json")
    assert not report["problems"] and report["ranking"]["changed"] and report["replies"]["prompts"] == 1
    sampled = run(tmp_path, options | {"output": tmp_path / "out.jsonl", "n": 1, "max_new_tokens": 2}, "sample")
    assert "Wrote 12 rows" in sampled.printed


def test_new_tokens_on_a_continued_adapter_are_refused(tmp_path):
    adapted(AutoModelForCausalLM.from_pretrained(base_model(tmp_path / "base"))).save_pretrained(tmp_path / "sft")
    with pytest.raises(UserError, match="Merge it first"):
        AlignmentModule(tmp_path / "sft", chat_template="chatml").configure_model()


def test_a_published_token_that_has_no_row_changes_nothing(tmp_path):
    """As Gemma 3's image token, in the sizes that have no tower."""
    edit(tiny.save(tmp_path), "tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})
    module = trained(tmp_path)
    assert len(module.tokenizer) == tiny.VOCAB + 1 and module.policy.config.vocab_size == tiny.VOCAB


def test_another_models_tokenizer_is_refused(llama):
    with pytest.raises(UserError, match="259 tokens, and the policy only 100"):
        AlignmentModule(tiny.model(vocab_size=100), tokenizer=llama).batch_spec  # noqa: B018
