"""An export computes what was validated: its dtype and rounding, merged adapters, and the trained template."""

import os
import stat

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align._export.output_folder import MANIFEST
from lit_align._export.rounding import rounded
from lit_align._models.load import load_model
from lit_align.callbacks import Export, Report
from lit_align.losses import DPO
from tests import tiny
from tests.models.helpers import assert_same_logps, edit, export, export_checkpoint, logps, read, trained, weights
from tests.single import trainer

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    """A model that is published in bfloat16."""
    folder = tiny.save(tmp_path_factory.mktemp("half"))
    tiny.model().bfloat16().save_pretrained(folder)
    return folder


def fitted(policy, checkpoint, precision="32-true", **settings):
    module = AlignmentModule(policy, loss=DPO(), lr_scheduler="constant", **{"learning_rate": 3e-5} | settings)
    run = trainer(max_steps=2, precision=precision)
    run.fit(module, PreferenceDataModule(tiny.pairs(4), val_fraction=0, batch_size=2))
    run.save_checkpoint(checkpoint)
    return module


def share_of_update(start, exact, written):
    """The written update, projected on the exact one."""
    moved, kept = (
        torch.cat([(end[k].float() - start[k].float()).flatten() for k in start]) for end in (exact, written)
    )
    return (moved @ kept / (moved @ moved)).item()


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 2**-7), (torch.float16, 2**-10)])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("share", [0, 0.1, 0.8])
def test_a_weight_goes_to_either_neighbour_with_the_odds_that_keep_its_mean(dtype, step, sign, share):
    weight = torch.full((200, 200), sign * (1 + share * step))
    result = rounded("a", weight, dtype)
    assert set(result.unique().tolist()) <= {sign, sign * (1 + step)}
    assert (result != sign).float().mean() == pytest.approx(share, rel=0.05)
    assert torch.equal(result, rounded("a", weight, dtype))
    assert torch.equal(result, rounded("b", weight, dtype)) == (share == 0)


@pytest.mark.parametrize(
    ("lora", "precision"), [(None, "32-true"), ({"r": 2}, "32-true"), ({"r": 2}, "bf16-mixed")], ids=str
)
def test_an_update_below_one_step_of_bfloat16_is_kept(half, tmp_path, lora, precision):
    module, merge = fitted(half, tmp_path / "a.ckpt", precision, lora=lora), bool(lora)
    module.save_pretrained(tmp_path / "saved", merge=merge)
    module.save_pretrained(tmp_path / "exact", dtype=torch.float32, merge=merge)
    exported = export(tmp_path / "exported", "--ckpt_path", tmp_path / "a.ckpt", *["--merge"] * merge)
    start, exact, saved = weights(half), weights(tmp_path / "exact"), weights(tmp_path / "saved")
    torch.testing.assert_close(weights(exported), saved, rtol=0, atol=0)
    assert AutoModelForCausalLM.from_pretrained(exported).dtype == torch.bfloat16
    assert {value.dtype for value in saved.values()} == {torch.bfloat16}
    assert share_of_update(start, exact, saved) == pytest.approx(1, abs=0.15)
    assert share_of_update(start, exact, {name: value.bfloat16() for name, value in exact.items()}) < 0.5


def test_the_shards_of_a_weight_round_as_the_whole_does():
    weight = torch.randn(7, 5, generator=torch.Generator().manual_seed(0))
    shards = [rounded("a", weight[:3], torch.bfloat16), rounded("a", weight[3:], torch.bfloat16, start=15)]
    assert torch.equal(torch.cat(shards), rounded("a", weight, torch.bfloat16))


def test_two_roundings_in_a_row_keep_the_mean():
    twice = rounded("a", rounded("a", torch.full((400, 400), 1 + 2**-13), torch.float16), torch.bfloat16)
    assert twice.double().mean() - 1 == pytest.approx(2**-13, rel=0.1)


def validated(module):
    (scores,) = module.run_state().validation.values()
    return scores["reply"]["logp"]


@pytest.mark.parametrize("lora", [None, {"r": 2, "modules_to_save": ["lm_head"]}], ids=str)
def test_half_precision_validates_the_export_and_keeps_the_update(half, tmp_path, lora):
    def data():
        return PreferenceDataModule(tiny.pairs(4), val=tiny.pairs(3, seed=1), batch_size=2)

    module = AlignmentModule(half, loss=DPO(), lr_scheduler="constant", learning_rate=3e-5, lora=lora)
    run = trainer(max_steps=2, precision="bf16-mixed", val_check_interval=1, inference_mode=True)
    run.fit(module, data())
    run.save_checkpoint(tmp_path / "a.ckpt")
    module.generate(["Hi"], max_new_tokens=1)
    never_validated = fitted(half, tmp_path / "b.ckpt", "bf16-mixed", lora=lora)
    torch.testing.assert_close(module.policy.state_dict(), never_validated.policy.state_dict(), rtol=0, atol=0)

    module.save_pretrained(tmp_path / "saved")
    AlignmentModule.load_from_checkpoint(tmp_path / "a.ckpt").save_pretrained(tmp_path / "loaded")
    export(tmp_path / "exported", "--ckpt_path", tmp_path / "a.ckpt")
    for name in ("loaded", "exported"):
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "saved"), rtol=0, atol=0)
    served = AlignmentModule(tmp_path / "saved", loss=DPO())
    trainer(precision="bf16-mixed").validate(served, data(), verbose=False)
    assert torch.equal(validated(served), validated(module))

    for name, dtype in (("exact", torch.float32), ("whole", None)):
        module.save_pretrained(tmp_path / name, dtype=dtype, merge=bool(lora))
    kept = share_of_update(weights(half), weights(tmp_path / "exact"), weights(tmp_path / "whole"))
    assert kept == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("changed", ["config", "vocabulary", "weights"])
def test_a_checkpoint_is_exported_with_the_config_and_vocabulary_that_trained(tmp_path, changed):
    base = tiny.save(tmp_path / "base")
    module = fitted(base, tmp_path / "a.ckpt")
    if changed == "weights":  # the checkpoint replaces them all
        tiny.save(base, seed=1)
        export_checkpoint(AlignmentModule(base), tmp_path / "a.ckpt", tmp_path / "out", merge=False)
        assert_same_logps(load_model(tmp_path / "out"), module.policy)
        return
    if changed == "config":
        edit(base, "config.json", rms_norm_eps=0.1)
    else:
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["<new>"])
        tokenizer.save_pretrained(base)
    with pytest.raises(UserError, match=changed):
        export_checkpoint(AlignmentModule(base), tmp_path / "a.ckpt", tmp_path / "out", merge=False)


def test_the_report_judges_an_adapter_on_a_model_that_has_no_name(tmp_path):
    module = AlignmentModule(tiny.model(), tokenizer=tiny.tokenizer(), loss=DPO(), lora={"r": 2}, learning_rate=1e-2)
    report = Report(prompts=2, max_new_tokens=2)
    run = trainer(max_steps=2, default_root_dir=tmp_path, callbacks=[Export(), report])
    run.fit(module, PreferenceDataModule(tiny.pairs(4), val=tiny.pairs(3, seed=1), batch_size=2))
    proof = report.result["export"]
    assert proof["gain"]["value"] == pytest.approx(proof["validated_gain"]["value"], abs=1e-3) != 0


def test_an_object_keeps_the_dtype_that_it_was_loaded_in(half, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(half)
    model.name_or_path = ""
    module = trained(model, tokenizer=half)
    for name in ("first", "second"):
        module.save_pretrained(tmp_path / name)
        assert read(tmp_path / name, "config.json")["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "lora",
    [
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "lora_bias": True, "lora_alpha": 6},
        {"use_dora": True},
    ],
    ids=str,
)
def test_merging_gives_the_trained_logps_and_leaves_the_module_as_it_was(tmp_path, lora):
    base = tiny.save(tmp_path / "base", tie_word_embeddings=True, attention_bias=True)
    module = trained(base, lora={"r": 2} | lora)
    before = logps(module.policy)
    module.save_pretrained(tmp_path / "merged", merge=True)
    assert torch.equal(logps(module.policy), before) and module.policy.config.tie_word_embeddings
    module.save_pretrained(tmp_path / "adapter")
    export_checkpoint(AlignmentModule(tmp_path / "adapter"), None, tmp_path / "later", merge=True)
    for name in ("merged", "later"):
        assert_same_logps(AutoModelForCausalLM.from_pretrained(tmp_path / name), module.policy)


def test_what_cannot_be_merged_is_refused(llama, tmp_path):
    with pytest.raises(UserError, match="lora_bias.*has no bias"):
        trained(llama, lora={"lora_bias": True}).save_pretrained(tmp_path / "out", merge=True)
    with pytest.raises(UserError, match="a whole model"):
        AlignmentModule(llama).save_pretrained(tmp_path / "out", merge=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("recorded_in", ["manifest", "card"])
def test_a_qlora_folder_is_merged_into_the_base_that_it_trained_on(tmp_path, recorded_in):
    pytest.importorskip("bitsandbytes")
    base = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=128, head_dim=16)
    module = trained(base, lora={"r": 2}, quantize="4bit")
    module.save_pretrained(tmp_path / "merged", merge=True)
    module.save_pretrained(tmp_path / "adapter")
    if recorded_in == "card":  # as earlier releases wrote it
        edit(tmp_path / "adapter", MANIFEST, ["judged"])
    else:
        (tmp_path / "adapter" / "README.md").unlink()
    export_checkpoint(AlignmentModule(tmp_path / "adapter"), None, tmp_path / "later", merge=True)
    for name in ("merged", "later"):
        assert_same_logps(load_model(tmp_path / name), module.policy)


@pytest.mark.parametrize("fate", ["edited", "deleted"])
def test_the_trained_template_is_exported_with_its_variables_as_defaults(llama, tmp_path, fate):
    file, text = tmp_path / "template.jinja", "\n{{ persona.name }}{{ '!' if loud }}\n" + tiny.CHATML
    file.write_text(text)
    variables = {"persona": {"name": 'Zoë "%}\\ 😀\n', "more": [None, 1.5]}, "loud": True}
    module = fitted(llama, tmp_path / "a.ckpt", chat_template=str(file), chat_template_kwargs=variables)
    file.write_text(tiny.CHATML) if fate == "edited" else file.unlink()
    module.save_pretrained(tmp_path / "saved")
    export(tmp_path / "exported", "--ckpt_path", tmp_path / "a.ckpt")
    for name in ("saved", "exported"):
        served = AutoTokenizer.from_pretrained(tmp_path / name)
        for given in ({}, {"loud": False}):
            expected = tiny.tokenizer(text).apply_chat_template(CHAT, tokenize=False, **variables | given)
            assert served.apply_chat_template(CHAT, tokenize=False, **given) == expected
    with pytest.raises(UserError, match="trained with another chat template"):
        export_checkpoint(
            AlignmentModule(llama, chat_template="zephyr"), tmp_path / "a.ckpt", tmp_path / "x", merge=False
        )


@pytest.mark.parametrize(
    ("lora", "as_adapter"),
    [
        ({}, True),
        ({"target_modules": ["q_proj", "lm_head"]}, False),
        ({"target_modules": ".*(q_proj|embed_tokens)"}, False),
        ({"alpha_pattern": {"q_proj": 4}}, False),
    ],
    ids=str,
)
def test_the_card_says_to_merge_what_a_server_would_drop(llama, tmp_path, lora, as_adapter):
    AlignmentModule(llama, lora=lora).save_pretrained(tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert ("--enable-lora" in card, "merge it first" in card) == (as_adapter, not as_adapter)


def test_the_card_holds_nothing_private(tmp_path):
    base = tiny.save(tmp_path / "acme")
    private = {"chat_template": "{{ client }}{# acme #}" + tiny.CHATML, "chat_template_kwargs": {"client": "acme"}}
    options = {"cache_dir": str(tmp_path / "acme"), "proxies": {"https": "acme"}}
    module = AlignmentModule(
        base, reference=base, tokenizer=base, model_kwargs=options, lora={"r": 3}, learning_rate=5e-6, **private
    )
    module.save_pretrained(tmp_path / "out")
    card = (tmp_path / "out" / "README.md").read_text()
    assert "acme" not in card
    assert all(line in card for line in ("name: KTO", "beta: 0.1", "learning_rate: 5.0e-06", "r: 3"))


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660), (0o077, 0o600)])
@pytest.mark.parametrize("lora", [None, {}])
def test_an_export_follows_the_umask(llama, tmp_path, umask, mode, lora):
    before = os.umask(umask)
    try:
        AlignmentModule(llama, lora=lora).save_pretrained(tmp_path / "out")
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()} == {mode}
