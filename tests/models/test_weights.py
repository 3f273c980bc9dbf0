"""What trains moves, what trained is saved, and a model or adapter that would be scored wrongly is refused."""

import logging

import lightning as L
import peft
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from lit_align import AlignmentModule, PreferenceDataModule, collate
from lit_align._core.errors import UserError
from lit_align._models.load import load_model
from lit_align.losses import DPO
from tests import families, tiny
from tests.models.helpers import TEXT, assert_same_logps, edit, export, weights
from tests.models.test_adapters import adapted
from tests.single import fit, trainer

PAIRS = tiny.pairs(8)
SGD = {"loss": DPO(), "optimizer": "sgd", "learning_rate": 0.1, "lr_scheduler": "constant"}
WHOLE = {"r": 2, "modules_to_save": ["embed_tokens", "norm", "lm_head"]}


@pytest.fixture(scope="module")
def half(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("half"))
    tiny.model().bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("precision", "dtype", "lora"),
    [
        ("bf16-mixed", "auto", None),
        ("32-true", "bfloat16", None),
        ("bf16-mixed", None, WHOLE),
        ("32-true", "auto", WHOLE),
    ],
    ids=str,
)
def test_every_trained_weight_is_fp32_and_moves(half, precision, dtype, lora):
    module = AlignmentModule(half, loss=DPO(), lora=lora, model_kwargs=dtype and {"dtype": dtype}, warmup=0)
    first, _ = fit(module, PAIRS, max_steps=2, precision=precision)
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-4)
    assert {weight.dtype for weight in module.parameters() if weight.requires_grad} == {torch.float32}
    head = next(weight for weight in module.policy.get_output_embeddings().parameters() if weight.requires_grad)
    assert (head != weights(half)["lm_head.weight"]).float().mean() > 0.5
    assert module.policy(TEXT).logits.isfinite().all(), "it also runs without autocast"


def test_a_continued_adapters_whole_layers_are_not_rounded(half, tmp_path):
    adapted(AutoModelForCausalLM.from_pretrained(half).float(), modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    module = AlignmentModule(tmp_path, loss=DPO(), learning_rate=1e-20)
    (first,) = fit(module, PAIRS, max_steps=1, precision="bf16-mixed")
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-4)
    assert torch.equal(module.policy.lm_head.weight, weights(tmp_path)["base_model.model.lm_head.weight"])


def test_true_half_precision_evaluates_and_does_not_train(llama):
    module = AlignmentModule(llama, loss=DPO())
    with pytest.raises(UserError, match="rounded away. Use bf16-mixed"):
        fit(module, PAIRS, max_steps=1, precision="bf16-true")
    trainer(precision="bf16-true").validate(module, PreferenceDataModule(PAIRS, val=PAIRS[:2]), verbose=False)
    fit(module, PAIRS, max_steps=1, precision="bf16-mixed")
    assert {weight.dtype for weight in module.policy.parameters()} == {torch.float32}


class Freeze(L.Callback):
    """Freezes the embeddings from a step on."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_step >= self.step:
            module.policy.get_input_embeddings().requires_grad_(False)


class ByHand(AlignmentModule):
    """Has a frozen weight of its own, and changes that and the policy's frozen final norm after each step."""

    def configure_model(self):
        super().configure_model()
        if not hasattr(self, "count"):
            self.count = torch.nn.Parameter(torch.zeros(3), requires_grad=False)
        self.by_hand()[1].requires_grad_(False)

    def by_hand(self):
        return self.count, self.policy.get_decoder().norm.weight

    def on_train_batch_end(self, *_):
        for weight in self.by_hand():
            getattr(weight, "ds_tensor", weight).data.add_(0.25)


@pytest.mark.parametrize(
    ("kind", "lora", "callback"),
    [(AlignmentModule, None, Freeze(0)), (AlignmentModule, None, Freeze(1)), (ByHand, {"r": 2}, L.Callback())],
    ids=["frozen at the start", "frozen after it trained", "updated by hand"],
)
def test_a_checkpoint_holds_what_the_source_cannot_restore(llama, tmp_path, kind, lora, callback):
    def run(steps, ckpt_path=None):
        module, runner = kind(llama, lora=lora, **SGD), trainer(max_steps=steps, callbacks=[callback])
        runner.fit(module, PreferenceDataModule(PAIRS, val_fraction=0), ckpt_path=ckpt_path)
        runner.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module

    stopped, path = run(2), tmp_path / "2.ckpt"
    left_out = {name for name, _ in stopped.named_parameters()} - torch.load(path)["state_dict"].keys()
    assert left_out and not any(name.endswith("model.norm.weight") and "policy" in name for name in left_out)
    torch.testing.assert_close(
        dict(kind.load_from_checkpoint(path).named_parameters()), dict(stopped.named_parameters())
    )
    assert_same_logps(load_model(export(tmp_path / "out", "--ckpt_path", path)), stopped.policy)
    if kind is ByHand:  # its base is its reference, so the scores that it remembers are not those of a new pass
        assert run(3, path).count.tolist() == [0.75] * 3
    else:
        torch.testing.assert_close(dict(run(3, path).named_parameters()), dict(run(3).named_parameters()))


ON = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "down_proj"]}
CONTINUED = {
    "pissa": peft.LoraConfig(r=2, init_lora_weights="pissa", **ON),
    "olora": peft.LoraConfig(r=2, init_lora_weights="olora", **ON),
    "dora": peft.LoraConfig(r=2, use_dora=True, use_rslora=True, **ON),
    "bdlora": peft.LoraConfig(
        r=2, use_bdlora={"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["down_proj"], "nblocks": 2}, **ON
    ),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **ON),
    "loha": peft.LoHaConfig(r=2, **ON),
    "lokr": peft.LoKrConfig(r=2, **ON),
    "oft": peft.OFTConfig(oft_block_size=4, **ON),
    "boft": peft.BOFTConfig(boft_block_size=4, **ON),
    "hra": peft.HRAConfig(r=2, **ON),
    "vera": peft.VeraConfig(r=2, **ON),
    "fourierft": peft.FourierFTConfig(n_frequency=8, **ON),
}


def saved_adapter(base, config, folder):
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", CONTINUED)
def test_an_adapter_continues_from_pefts_own_log_probs(llama, tmp_path, name):
    expected = saved_adapter(llama, CONTINUED[name], tmp_path / "sft")
    module = AlignmentModule(tmp_path / "sft", **SGD)
    first, second = fit(module, PAIRS, max_steps=2)
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-5) and second["rewards/margins"] > 0
    with module._models.reference.frozen.active() as reference:
        assert_same_logps(reference, expected)
    module.save_pretrained(tmp_path / "out")
    assert_same_logps(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), module.policy)


@pytest.mark.parametrize(
    "setting", [{"alora_invocation_tokens": [5]}, {"layer_replication": [[0, 2], [1, 2]]}], ids=str
)
def test_a_lora_that_changes_the_computation_is_refused(llama, tmp_path, setting):
    (name,) = setting
    with pytest.raises(UserError, match=name):
        AlignmentModule(llama, lora=setting)
    for policy in (saved_adapter(llama, peft.LoraConfig(**setting, **ON), tmp_path), tmp_path):
        with pytest.raises(UserError, match=name):
            AlignmentModule(policy).configure_model()


def test_a_base_that_trains_cannot_be_the_reference(llama):
    policy = adapted(AutoModelForCausalLM.from_pretrained(llama))
    policy.get_decoder().norm.requires_grad_(True)
    with pytest.raises(UserError, match="norm.weight trains.*modules_to_save"):
        fit(AlignmentModule(policy, loss=DPO()), PAIRS, max_steps=1)


def test_adalora_is_refused(llama, tmp_path):
    saved_adapter(llama, peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9, **ON), tmp_path)
    with pytest.raises(UserError, match="ADALORA"):
        AlignmentModule(tmp_path).configure_model()


def start(policy, **settings):
    module = AlignmentModule(policy, loss=DPO(), **settings)
    assert module.compute_loss(collate(tiny.token_pairs(1))).item() == pytest.approx(0.6931, abs=1e-2)
    return module


def test_targets_that_match_nothing_are_refused(llama, tmp_path):
    oss = families.save(tmp_path, "gpt_oss")
    with pytest.raises(UserError, match=r"names gate_proj.*target_parameters.*experts.down_proj, experts.gate_up_p"):
        start(oss, lora={"target_modules": ["q_proj", "gate_proj"]})
    start(oss, lora={"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj", "experts.gate_up_proj"]})
    for setting in ("modules_to_save", "target_parameters"):
        with pytest.raises(UserError, match=f"{setting} names nowhere"):
            start(llama, lora={setting: ["nowhere"]})


def test_a_stored_run_whose_targets_matched_nothing_goes_on(llama):
    module = AlignmentModule(llama, loss=DPO(), lora={"target_modules": ["q_proj", "nowhere"]})
    module.load_state_dict(start(llama, lora={"target_modules": ["q_proj"]}).state_dict())
    assert len(fit(module, PAIRS, max_steps=1)) == 1


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "gate_proj", "up_proj", "down_proj"]], ids=str)
def test_a_continued_adapter_takes_its_own_settings_and_refuses_others(tmp_path, family, targets):
    lora = {"r": 2, "lora_alpha": 4, "target_modules": targets}
    start(families.save(tmp_path / "base", family), lora=lora).save_pretrained(tmp_path / "sft")
    start(tmp_path / "sft", lora=lora)
    for name, value in {"r": 4, "target_modules": ["v_proj"]}.items():
        with pytest.raises(UserError, match=f"model.lora.{name} is .* Set model.lora to null"):
            start(tmp_path / "sft", lora=lora | {name: value})


@pytest.mark.parametrize("given_as", ["folder", "adapter", "object"])
def test_a_reference_with_another_vocabulary_is_refused(llama, tmp_path, given_as):
    """Its tokenizer is stored as vocab.json and merges.txt."""
    other = tmp_path / "other"
    tiny.model().save_pretrained(other)
    edit(other, "vocab.json", **{token: tiny.VOCAB - 1 - id for token, id in tiny.tokenizer().get_vocab().items()})
    edit(other, "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    (other / "merges.txt").write_text("#version: 0.2\n")
    adapted(AutoModelForCausalLM.from_pretrained(other)).save_pretrained(tmp_path / "adapter")
    reference = {
        "folder": other,
        "adapter": tmp_path / "adapter",
        "object": AutoModelForCausalLM.from_pretrained(other),
    }
    for tokenizer in (None, llama):
        with pytest.raises(UserError, match="numbers its tokens differently"):
            AlignmentModule(llama, reference=reference[given_as], tokenizer=tokenizer).batch_spec  # noqa: B018


def test_stored_rotary_buffers_that_the_model_no_longer_has_are_ignored(llama, tmp_path):
    layer = ["rotary_emb.cos_cached", "rotary_emb._sin_cached", "rotary_emb.scale", "rope.cache", "embed_positions"]
    names = ["freqs_cis", "model.rotary_emb.original_inv_freq", *(f"model.layers.0.self_attn.{n}" for n in layer)]
    stored = {name: value.clone() for name, value in weights(tiny.save(tmp_path)).items()}
    save_file(stored | {name: torch.ones(4) for name in names}, tmp_path / "model.safetensors")
    assert_same_logps(load_model(tmp_path), load_model(llama))
    save_file(stored | {"model.layers.0.self_attn.k_rope.weight": torch.ones(4)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="k_rope.weight"):
        load_model(tmp_path)


def test_a_config_that_describes_less_than_its_weights_is_refused(tmp_path):
    edit(tiny.save(tmp_path, num_hidden_layers=4), "config.json", num_hidden_layers=2)
    with pytest.raises(UserError, match="18 weights that its config has no place for, such as model.layers.2"):
        load_model(tmp_path)
    with pytest.warns(UserWarning, match="not used"):
        assert len(load_model(tmp_path, num_hidden_layers=2).model.layers) == 2
    stored = {name: value.clone() for name, value in weights(tiny.save(tmp_path)).items()}
    save_file(stored | {"model.layers.0.self_attn.q_proj.bias": torch.ones(32)}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="q_proj.bias"):
        load_model(tmp_path)


def test_bitsandbytes_advice_about_a_cpu_kernel_is_not_shown(caplog):
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    logger.warning("Failed to load CPU gemm_4bit_forward from kernels-community: %s", "no kernels")
    logger.warning("anything else")
    assert caplog.messages == ["anything else"]
