"""AlignmentModule in one process, through the Python interface."""

import math

import lightning as L
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align.callbacks import Export, Summary
from lit_align.losses import BCO, DPO, KTO, SimPO
from tests import tiny
from tests.data.helpers import make_batch
from tests.ranks import run_arguments
from tests.single import fit, logp, trainer

TEXT = torch.tensor([[5, 9, 14, 20, 7, 7, 30]])


def first_step(module, rows):
    return fit(module, rows, max_steps=1)[0]


def changed(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def sft_adapter(llama, **settings):
    return changed(get_peft_model(AutoModelForCausalLM.from_pretrained(llama), LoraConfig(r=2, **settings)))


def test_kto_follows_the_formula_over_two_steps(llama):
    """Worked out here from plain forward passes: the loss, the KL estimate, the SFT term, and their source step."""
    reference = tiny.model(seed=1, initializer_range=0.3)
    for kl_from in ("batch", "previous_step"):
        loss = KTO(0.02, desirable_weight=1.5, undesirable_weight=0.5, kl_from=kl_from, sft_weight=0.3)
        module = AlignmentModule(llama, reference=reference, loss=loss, anchor=0)
        data = PreferenceDataModule(tiny.thumbs(3, 3), val_fraction=0, spec=module.batch_spec)
        data.setup("fit")
        module.configure_model()
        previous = 0
        for indices in ([0, 3, 4], [1, 5]):
            batch = make_batch(data.splits["train"], indices)

            def ratio(row, completion, policy=module.policy):
                return logp(policy, row.prompt, completion) - logp(reference, row.prompt, completion)

            estimate = max(0, sum(ratio(row, row.partner) for row in batch.rows) / len(batch))
            assert estimate > 1
            z, previous, expected = estimate if kl_from == "batch" else previous, estimate, 0
            for row in batch.rows:
                (reply,) = row.replies
                win = 1 / (1 + math.exp(-0.02 * (ratio(row, reply) - z)))
                nll = -logp(module.policy, row.prompt, reply) / reply.scored.sum()
                expected += 1.5 * (1 - win) + 0.3 * nll if row.desirable else 0.5 * win
            assert module.compute_loss(batch).item() == pytest.approx(expected / len(batch), rel=1e-5)


def test_bco_compares_with_the_running_mean(llama):
    reference = tiny.model(seed=1)
    module = AlignmentModule(llama, reference=reference, loss=BCO(), anchor=0)
    data = PreferenceDataModule(tiny.thumbs(3, 1), val_fraction=0, spec=module.batch_spec)
    data.setup("fit")
    ratios = []
    for index in range(3):
        batch = make_batch(data.splits["train"], [index])
        got, (row,) = module.compute_loss(batch).item(), batch.rows
        ratios.append(logp(module.policy, row.prompt, *row.replies) - logp(reference, row.prompt, *row.replies))
        assert got == pytest.approx(math.log1p(math.exp(-0.1 * (ratios[-1] - sum(ratios) / len(ratios)))), rel=1e-4)


@pytest.mark.parametrize(("loss", "rows"), [(KTO, tiny.thumbs(40, 24)), (DPO, tiny.pairs(64)), (SimPO, tiny.pairs(64))])
def test_it_learns(llama, loss, rows):
    module = AlignmentModule(llama, loss=loss(), learning_rate=3e-3)
    run = trainer(max_epochs=4)
    run.fit(module, PreferenceDataModule(rows, val_fraction=0.3))
    assert run.callback_metrics["val/rewards/auroc"] > 0.8 and run.callback_metrics["val/rewards/margins"] > 0
    assert (module.reference is None) == (loss is SimPO)


@pytest.mark.parametrize(("loss", "rows", "value"), [(KTO, tiny.thumbs(4, 4), 0.5), (DPO, tiny.pairs(4), math.log(2))])
@pytest.mark.parametrize(
    "start", ["dropout", "changed in memory", "adapter object", "adapter folder", "half precision"]
)
def test_the_reference_is_the_starting_point(llama, tmp_path, start, loss, rows, value):
    if start == "adapter folder":
        sft_adapter(llama, modules_to_save=["lm_head"]).save_pretrained(tmp_path)
    policy = {
        "dropout": lambda: tiny.model("gpt2", resid_pdrop=0.5, attn_pdrop=0.5),
        "changed in memory": lambda: changed(AutoModelForCausalLM.from_pretrained(llama)),
        "adapter object": lambda: sft_adapter(llama, lora_dropout=0.5),
        "adapter folder": lambda: tmp_path,
        "half precision": lambda: tiny.model(attention_dropout=0.5).bfloat16(),
    }[start]()
    module = AlignmentModule(
        policy, tokenizer=None if start == "adapter folder" else llama, loss=loss(), learning_rate=0.01
    )
    first, second = fit(module, rows, max_steps=2)
    assert (first["loss"], first["rewards/chosen"], first["rewards/rejected"]) == pytest.approx((value, 0, 0), abs=1e-5)
    assert second["rewards/margins"] > 1e-3, "the reference moved with the policy"
    assert (module.reference is None) == start.startswith("adapter")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora": {"r": 2}},
        {"lora": {"target_modules": ["lm_head", "v_proj"]}},
        {"lora": {"modules_to_save": ["lm_head"]}},
        "adapter",
    ],
    ids=str,
)
def test_an_export_gives_the_trained_log_probs(llama, tmp_path, options):
    policy = llama
    if options == "adapter":
        policy, options = tmp_path / "sft", {}
        sft_adapter(llama).save_pretrained(policy)
    module = AlignmentModule(policy, learning_rate=0.05, chat_template=tiny.CHATML + "{# ours #}", **options)
    fit(module, tiny.thumbs(4, 4), max_steps=2)
    out = tmp_path / "out"
    module.save_pretrained(out)
    base = AutoModelForCausalLM.from_pretrained(llama)
    assert not torch.allclose(base(TEXT).logits, module.policy(TEXT).logits, atol=1e-3)
    adapted = (out / "adapter_config.json").exists()
    loaded = PeftModel.from_pretrained(base, out) if adapted else AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(loaded(TEXT).logits, module.policy(TEXT).logits)
    assert loaded.generate(TEXT, max_new_tokens=2, min_new_tokens=2).shape == (1, 9)
    assert AutoTokenizer.from_pretrained(out).chat_template.endswith("{# ours #}")
    assert (out / "generation_config.json").exists() and not any(path.is_dir() for path in out.iterdir())
    assert "Aligned with KTO" in (out / "README.md").read_text()


@pytest.mark.parametrize(
    "lora",
    [{}, {"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}, {"modules_to_save": ["lm_head"]}],
    ids=str,
)
def test_a_merged_export_gives_the_trained_log_probs_with_tied_embeddings(tmp_path, lora):
    module = AlignmentModule(tiny.save(tmp_path / "base", tie_word_embeddings=True), lora=lora, learning_rate=0.1)
    run = trainer(max_steps=2)
    run.fit(module, PreferenceDataModule(tiny.thumbs(4, 4)))
    run.save_checkpoint(tmp_path / "a.ckpt")
    result = run_arguments(
        tmp_path, ["export", "--ckpt_path", tmp_path / "a.ckpt", "--output", tmp_path / "m", "--merge"]
    )
    assert result.error is None
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    torch.testing.assert_close(merged(TEXT).logits, module.policy(TEXT).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"lora": {"r": 2}}], ids=str)
def test_load_from_checkpoint(llama, tmp_path, options):
    module, run = AlignmentModule(llama, loss=DPO(0.3), learning_rate=0.05, **options), trainer(max_steps=2)
    data = PreferenceDataModule(tiny.pairs(20))
    run.fit(module, data)
    run.save_checkpoint(tmp_path / "a.ckpt")
    saved = torch.load(tmp_path / "a.ckpt", weights_only=True)
    assert saved["lit_align"]["format_version"] == 3
    assert set(saved["state_dict"]) == {name for name, p in module.named_parameters() if p.requires_grad}

    loaded = AlignmentModule.load_from_checkpoint(tmp_path / "a.ckpt")
    assert isinstance(loaded.loss, DPO) and loaded.loss.beta == 0.3
    (got,), (expected,) = (trainer().validate(m, data, verbose=False) for m in (loaded, module))
    assert got == pytest.approx(expected, abs=1e-5) and abs(got["val/rewards/chosen"]) > 1e-3

    saved["state_dict"].popitem()
    with pytest.raises(RuntimeError, match="Missing key"):
        loaded.load_state_dict(saved["state_dict"])
    saved["lit_align"]["format_version"] = 4
    with pytest.raises(UserError, match="format 4"):
        loaded.on_load_checkpoint(saved)


def test_weights_load_into_a_module_that_is_not_built_yet(llama):
    """As Lightning hands them back to the main process after `ddp_spawn`."""
    trained, fresh = (AlignmentModule(llama, learning_rate=0.05) for _ in range(2))
    fit(trained, tiny.thumbs(2, 2), max_steps=1)
    fresh.load_state_dict(trained.state_dict(), strict=False)
    torch.testing.assert_close(fresh.policy(TEXT).logits, trained.policy(TEXT).logits)


def test_a_non_finite_validation_value_is_left_out(llama):
    model = tiny.model()
    model.lm_head.weight.data[5] = torch.nan
    with pytest.warns(UserWarning, match="val/loss is not finite"):
        (logged,) = trainer().validate(
            AlignmentModule(model, tokenizer=llama), PreferenceDataModule(val=tiny.thumbs(2, 2)), verbose=False
        )
    assert all(map(math.isfinite, logged.values()))


class Bigram(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(tiny.VOCAB, tiny.VOCAB)

    def forward(self, tokens):
        return self.table(tokens)


@pytest.mark.parametrize("build", [Bigram, lambda: tiny.model("mamba")])
def test_any_model_trains_on_the_padded_path(llama, tmp_path, build):
    module = AlignmentModule(build(), tokenizer=llama, learning_rate=0.01)
    with pytest.warns(UserWarning, match="padded path"):
        steps = fit(module, tiny.thumbs(2, 2), max_steps=3)
    assert steps[0]["loss"] == pytest.approx(0.5, abs=1e-5) and steps[-1]["loss"] < 0.4995
    module.save_pretrained(tmp_path)
    assert any(tmp_path.glob("*model.*"))


def test_the_router_loss_reaches_the_gradient(llama):
    norms = [
        first_step(AlignmentModule(tiny.model("mixtral", router_aux_loss_coef=c), tokenizer=llama), tiny.thumbs(2, 2))
        for c in (0.0, 10.0)
    ]
    assert norms[1]["grad_norm"] > 1.5 * norms[0]["grad_norm"] and norms[1]["loss"] == pytest.approx(0.5, abs=1e-5)


def test_gradient_checkpointing_really_runs_layers_twice(llama):
    module = AlignmentModule(llama, loss=SimPO(), gradient_checkpointing=True)
    module.configure_model()
    calls = []
    module.policy.model.layers[0].self_attn.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    first_step(module, tiny.pairs(2))
    assert sum(calls) == 2


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("rows", [tiny.thumbs(3, 1), tiny.thumbs(1, 0)])
def test_small_and_odd_batches_leave_out_what_they_lack(llama, rows, batch_size):
    steps = fit(AlignmentModule(llama), rows, {"batch_size": batch_size, "balance": "none"}, max_epochs=2)
    assert sum(step["count/chosen"] + step["count/rejected"] for step in steps) == 2 * len(rows)
    for step in steps:
        assert all(map(math.isfinite, step.values()))
        assert ("kl" in step) == (len(rows) > 1)
        for side in ("chosen", "rejected"):
            assert (f"rewards/{side}" in step) == (step[f"count/{side}"] > 0)


def test_kl_raw_shows_a_negative_estimate(llama):
    step = first_step(
        AlignmentModule(tiny.model(initializer_range=0.3), reference=llama, tokenizer=llama), tiny.thumbs(4, 4)
    )
    assert step["kl"] == 0 and step["kl_raw"] < -1


def test_one_row_at_a_time_equals_the_whole_batch(llama):
    results = []
    for batch_size in (8, 4, 1):
        module = AlignmentModule(llama, loss=DPO(), optimizer=torch.optim.SGD, learning_rate=0.5)
        steps = fit(
            module, tiny.pairs(11), {"batch_size": batch_size}, max_epochs=2, accumulate_grad_batches=8 // batch_size
        )
        results.append((module.state_dict(), [step["loss"] for step in steps]))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=1e-5)


def test_validation_counts_each_row_once_whatever_the_batch_size(llama):
    module = AlignmentModule(llama, reference=tiny.model(seed=1, initializer_range=0.2))
    one, five = (
        trainer().test(module, PreferenceDataModule(test=tiny.thumbs(9, 2), batch_size=size), verbose=False)[0]
        for size in (1, 5)
    )
    assert one == pytest.approx(five, rel=1e-5)
    assert (one["test/count/chosen"], one["test/count/rejected"]) == (9, 2) and one["test/kl"] > 0


def test_schedules(llama):
    def rates(schedule):
        module = AlignmentModule(llama, learning_rate=1e-3, lr_scheduler=schedule)
        return [step["lr"] * 1e3 for step in fit(module, tiny.thumbs(1, 1), max_steps=14)]

    warmup = [(step + 1) / 10 for step in range(10)]
    assert rates(None) == pytest.approx([*warmup, 1, 1, 1, 1])
    assert rates("linear") == pytest.approx([*warmup, 1, 0.75, 0.5, 0.25])
    assert rates("cosine") == pytest.approx([*warmup, 1, 0.5 + 0.5**1.5, 0.5, 0.5 - 0.5**1.5])
    assert rates(lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))[:3] == pytest.approx(
        [1, 0.5, 0.25]
    )


def test_an_overflow_that_the_loss_scaler_handles_is_no_error(llama):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-10)
    plugin = L.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    steps = fit(AlignmentModule(llama), tiny.thumbs(2, 2), max_steps=4, plugins=plugin, gradient_clip_val=1.0)
    assert "grad_norm" not in steps[0] and math.isfinite(steps[-1]["grad_norm"])


def test_nothing_trainable_stops_before_step_one(llama):
    with pytest.raises(UserError, match="Nothing is trainable"):
        first_step(AlignmentModule(tiny.model().requires_grad_(False), tokenizer=llama), tiny.thumbs(2, 2))


def test_a_reference_that_does_not_equal_the_policy_stops_before_step_one(llama):
    model = Bigram()
    model.register_forward_hook(lambda _, __, logits: logits + torch.randn_like(logits))
    with pytest.raises(UserError, match="would not start at 0"), pytest.warns(UserWarning, match="padded"):
        first_step(AlignmentModule(model, tokenizer=llama), tiny.thumbs(2, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "4bit"}, "Add model.lora"),
        ({"quantize": "3bit", "lora": {}}, "4bit or 8bit"),
        ({"lora": {"rank": 3}}, "no setting rank"),
        ({"lora": {"bias": "all"}}, "trains the base model"),
        ({"lora": {"init_lora_weights": "pissa"}}, "change the reference"),
        ({"loss": SimPO(), "reference": "other"}, "uses no reference"),
        ({"loss": KTO}, "such as KTO()"),
        ({"learning_rate": -1}, "learning_rate"),
        ({"lr_scheduler": "cosin"}, "cosine"),
    ],
)
def test_what_cannot_work_is_refused_before_loading(llama, options, message):
    with pytest.raises(UserError, match=message):
        AlignmentModule(llama, **options)


@pytest.mark.parametrize(
    ("rows", "data", "weights", "line"),
    [
        ((90, 10), {}, (1, 1), "each undesirable row 4 times, and 40 of the 90 desirable"),
        ((90, 10), {"balance": "undersample"}, (1, 1), "the next 10 of the 90 desirable rows"),
        ((90, 10), {"balance": "none"}, (1, 9), "desirable_weight of 1 to 1.33"),
    ],
)
def test_the_summary_says_how_imbalance_is_corrected(llama, tmp_path, capsys, rows, data, weights, line):
    module = AlignmentModule(llama, loss=KTO(desirable_weight=weights[0], undesirable_weight=weights[1]))
    fit(module, tiny.thumbs(*rows), data, max_steps=1, callbacks=[Summary(), Export()], default_root_dir=tmp_path)
    assert line in capsys.readouterr().out
    assert (tmp_path / "lightning_logs/version_0/model/model.safetensors").exists()


@pytest.mark.parametrize("weight", [1, 9])
def test_an_imbalance_is_corrected_once(llama, weight):
    spec = AlignmentModule(llama, loss=KTO(undesirable_weight=weight)).batch_spec
    loader = PreferenceDataModule(tiny.thumbs(90, 10), val_fraction=0, spec=spec).train_dataloader()
    labels = [row.desirable for batch in loader for row in batch.rows]
    assert labels.count(True) == weight * labels.count(False)


def test_one_label_needs_balance_none(llama):
    with pytest.raises(UserError, match="balance: none"):
        first_step(AlignmentModule(llama), tiny.thumbs(5, 0))
