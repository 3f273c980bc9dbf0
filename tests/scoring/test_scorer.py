"""The packed path against the padded one, and the padded one against a loop written here."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lit_align._core.batch import Prompt
from lit_align._models import checkpointing
from lit_align._models.lora import add_lora
from lit_align._scoring import Scorer, head, varlen
from lit_align._scoring.plan import Plan
from tests import tiny
from tests.scoring.cases import MODELS, completion, requests, with_gradients

CPU = torch.device("cpu")
PADDED = Scorer(CPU)


def assert_equals_padded(scorer, model, main, detached):
    (logps, gradients), (want, want_gradients) = (with_gradients(s, model, main, detached) for s in (scorer, PADDED))
    torch.testing.assert_close(logps, want, rtol=1e-5, atol=1e-5)
    assert (gradients - want_gradients).norm() < 1e-4 * want_gradients.norm()


def test_padded_equals_one_sequence_at_a_time():
    model, (main, _) = tiny.model(), requests()
    expected = []
    for prompt, (ids, scored) in main:
        logps = model(torch.tensor([[*prompt.ids, *ids]])).logits[0].log_softmax(-1)
        expected.append(sum(logps[len(prompt) + i - 1, token] for i, token in enumerate(ids) if scored[i]))
    torch.testing.assert_close(PADDED.logps(model, main), torch.stack(expected))


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_packed_equals_padded(kind, checkpointed, monkeypatch):
    monkeypatch.setitem(head.CHUNK, "cpu", 1)  # three chunks of this vocabulary
    model = tiny.model(kind, **MODELS[kind]).train()
    if checkpointed:
        checkpointing.enable(model, True, sharded=False)
    scorer = Scorer.choose(model)
    assert (scorer.packed, scorer.chunked, scorer.warning) == (True, True, None)
    assert_equals_padded(scorer, model, *requests())


def test_a_long_completion_needs_no_mask():
    rng, model = np.random.default_rng(0), tiny.model(max_position_embeddings=1024)
    assert_equals_padded(Scorer.choose(model), model, [(Prompt(rng.integers(3, 99, 20)), completion(rng, 600))], [])


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from([(3,), (4,), (5,) * 8]), min_size=1, max_size=5), st.integers(1, 4)),
        min_size=1,
        max_size=8,
    )
)
@settings(max_examples=40)
def test_any_overlap_of_prompts_scores_as_padded(rows):
    model, rng = tiny.model(), np.random.default_rng(0)
    main = [(Prompt(np.array(sum(pieces, ()))), completion(rng, length)) for pieces, length in rows]
    assert_equals_padded(Scorer(CPU, packed=True, chunked=True), model, main, main[::-2])


def test_shared_tokens_are_fed_once():
    main, detached = requests()
    plan = Plan([prompt for prompt, _ in main], CPU)
    # Trunks: the first prompt, and the second's one token past where they part. The repeated row adds nothing.
    assert plan.stream(main, feed_trunks=True).ids.numel() == 21 + (14 + 1 + 5 + 9 + 3)
    assert plan.stream(detached, feed_trunks=False).ids.numel() == 40


def test_the_model_is_left_as_it_was():
    model = tiny.model("gemma2", **MODELS["gemma2"]).train()
    checkpointing.enable(model, True, sharded=False)

    def state():
        text = model.eval().generate(torch.tensor([[5, 6, 7]]), max_new_tokens=12, do_sample=False).tolist()
        return text, vars(model.config).copy(), [sorted(vars(module)) for module in model.train().modules()]

    before = state()
    with_gradients(Scorer.choose(model), model, *requests())
    assert state() == before


def after_the_head(function, kind="llama", **overrides):
    model = tiny.model(kind, **overrides)
    model.lm_head.register_forward_hook(lambda _, __, logits: function(logits))
    return model


def adapted(tied=False, **lora):
    return add_lora(tiny.model(tie_word_embeddings=tied), {"target_modules": ["q_proj"]} | lora, seed=0)


HEADS = {
    "scaled": (True, lambda: tiny.model("cohere", logit_scale=0.5)),
    "barely scaled": (True, lambda: tiny.model("granite", logits_scaling=1.01)),
    "scaled, with a bias": (True, lambda: after_the_head(lambda logits: 3 * logits, "phi")),
    "scaled, then capped": (True, lambda: after_the_head(lambda logits: 3 * logits, "gemma2", **MODELS["gemma2"])),
    "a cap that is never applied": (True, lambda: tiny.model(final_logit_softcapping=1.0)),
    "a trained copy": (True, lambda: adapted(modules_to_save=["lm_head"])),
    "trained tokens": (True, lambda: adapted(tied=True, trainable_token_indices=list(range(3, 99)))),
    "clamped": (False, lambda: after_the_head(lambda logits: logits.clamp(min=-50))),
    "LoRA on the head": (False, lambda: adapted(target_modules=["lm_head", "q_proj"])),
}


@pytest.mark.parametrize("name", HEADS)
def test_the_chunked_head_follows_the_models_own_or_steps_aside(name):
    chunked, build = HEADS[name]
    model = build()
    for key, parameter in model.named_parameters():
        if any(part in key for part in ("lora_B", "modules_to_save", "trainable_tokens", "lm_head.bias")):
            nn.init.normal_(parameter, std=0.3)
    scorer = Scorer.choose(model)
    assert (scorer.packed, scorer.chunked) == (True, chunked)
    assert_equals_padded(scorer, model, *requests())


def window_in_the_mask_only():
    model = tiny.model("mistral", sliding_window=100)
    for layer in model.model.layers:
        layer.self_attn.config = tiny.model("mistral", sliding_window=None).config
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tiny.model("mamba"), "recurrent layers other than"),
        (lambda: tiny.model("bloom"), "does not let its attention be replaced"),
        (lambda: nn.Sequential(nn.Embedding(tiny.VOCAB, 8), nn.Linear(8, tiny.VOCAB)), "not a transformers model"),
        (window_in_the_mask_only, "do not all hand"),
    ],
)
def test_other_models_take_the_padded_path_and_say_so(build, reason):
    model = build()
    scorer = Scorer.choose(model)
    assert not scorer.packed and reason in scorer.warning
    assert scorer.chunked == hasattr(model, "config")
    assert_equals_padded(scorer, model, *requests())


def test_the_padded_path_keeps_memory_linear_in_a_rows_length(monkeypatch):
    monkeypatch.setattr("lit_align._scoring.head.KEPT", 0)  # or all of so small a vocabulary would be
    model, scorer, rng = tiny.model(), Scorer(CPU, chunked=True), np.random.default_rng(0)

    def kept(length):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
            scorer.logps(model, [(Prompt(np.array([3, 4])), completion(rng, n)) for n in (length, length // 2)])
        assert not any(shape[-1:] == (tiny.VOCAB,) for shape in shapes)
        return sum(shape.numel() for shape in shapes)

    assert kept(1000) <= 10 * kept(100)


def test_the_router_loss_is_the_models_own():
    model, (main, _) = tiny.model("mixtral", router_aux_loss_coef=0.5), requests()
    prompt, (ids, _) = main[0]
    expected = model(torch.tensor([[*prompt.ids, *ids[:-1]]]), output_router_logits=True).aux_loss * 0.5
    for scorer in (Scorer.choose(model), PADDED):
        result = scorer.score(model, main[:1]).router_loss
        assert result.requires_grad
        torch.testing.assert_close(result, expected)


def kernel(bottom_right):
    """The variable-length kernel as torch documents it, in plain tensor code: there is none for a CPU."""

    def varlen_attn(q, k, v, starts_q, starts_k, max_q, max_k, *, scale, window_size):
        assert (starts_q.diff().max(), starts_k.diff().max(), starts_q.dtype) == (max_q, max_k, torch.int32)
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        outputs = []
        for qs, ks, vs in zip(
            q.split(starts_q.diff().tolist()), *(x.split(starts_k.diff().tolist()) for x in (k, v)), strict=True
        ):
            back = torch.arange(len(qs))[:, None] + (len(ks) - len(qs)) * bottom_right - torch.arange(len(ks))
            hidden = (back < 0) | ((back > window_size[0]) & (window_size[0] >= 0))
            weights = (torch.einsum("qhd,khd->hqk", qs, ks) * scale).masked_fill(hidden, -torch.inf).softmax(-1)
            outputs.append(torch.einsum("hqk,khd->qhd", weights, vs))
        return torch.cat(outputs)

    return varlen_attn


def test_the_variable_length_layout_equals_padded(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel(bottom_right=True))
    assert varlen.disagreement(CPU, torch.float32) is None
    scorer = Scorer(CPU, packed=True, chunked=True, varlen=True)
    assert_equals_padded(scorer, tiny.model("qwen2", **MODELS["qwen2"]), *requests())


@pytest.mark.parametrize(("stand_in", "reason"), [(kernel(bottom_right=False), "differ"), (None, "Error")])
def test_a_wrong_or_missing_kernel_steps_aside(monkeypatch, stand_in, reason):
    if stand_in:
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", stand_in)
    monkeypatch.setattr("lit_align._scoring.scorer._kernel_dtype", lambda *_: torch.float32)
    scorer = Scorer.choose(tiny.model())
    assert scorer.packed and not scorer.varlen and reason in scorer.warning
