"""Every supported family, packed, against the model's own forward on one row at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_align._core.batch import Prompt
from lit_align._models import checkpointing
from lit_align._scoring import Scorer
from tests import tiny
from tests.families import FAMILIES
from tests.scoring.test_scorer import CPU, completion, with_gradients

PACKED = Scorer(CPU, packed=True, chunked=True)


def rows():
    """Past the windows, the chunks and the delta rule's 64 tokens, and on both sides of LongRoPE's switch at 16."""
    rng = np.random.default_rng(0)
    system = rng.integers(3, tiny.VOCAB, 10)
    long, forked, short = (np.concatenate([system, rng.integers(3, tiny.VOCAB, n)]) for n in (60, 2, 0))
    main = [(long, 70), (long, 2), (forked, 4), (forked, 5), (short, 1), (system[:1], 9), (system[:2], 3)]
    detached = [(long, 3), (short, 12), (system[:1], 2)]
    return [[(Prompt(prompt), completion(rng, length)) for prompt, length in part] for part in (main, detached)]


def alone(model, main, detached):
    """As `with_gradients`, from nothing but the model."""
    model.zero_grad()
    sums = []
    for prompt, (ids, scored) in [*main, *detached]:
        logits = model(input_ids=torch.tensor([[*prompt.ids, *ids]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        sums.append(logits.float().log_softmax(-1)[range(len(ids)), ids][scored].sum())
    (torch.stack(sums[: len(main)]) @ torch.linspace(-1, 2, len(main))).backward()
    return torch.stack(sums).detach(), {n: p.grad.clone() for n, p in model.named_parameters() if p.grad is not None}


def assert_scores_as(expected, scorer, model, main, detached):
    want, want_gradients = expected
    torch.testing.assert_close(with_gradients(scorer, model, main, detached)[0], want, rtol=1e-6, atol=1e-4)
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert gradients.keys() == want_gradients.keys()
    for name, want in want_gradients.items():  # one by one: a sink's or a decay's would be lost in the sum
        assert (gradients[name] - want).norm() <= 1e-4 * want.norm() + 1e-5, name


def lively(family, **overrides):
    """The family's model, with states that last. As initialised, most forget a prompt within a few tokens."""
    model = FAMILIES[family](**overrides).train()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = torch.linspace(-5, 0, len(parameter))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_equals_the_models_own_on_one_row_at_a_time(family):
    model = lively(family)
    expected, scorer = alone(model, *rows()), Scorer.choose(model)
    assert (scorer.packed, scorer.chunked, scorer.warning) == (True, True, None)
    assert_scores_as(expected, scorer, model, *rows())
    checkpointing.enable(model, True, sharded=False)
    assert_scores_as(expected, scorer, model, *rows())


@pytest.mark.parametrize("family", ["phi4", "granite4", "gemma4"])
@pytest.mark.parametrize("chunked", [False, True])
def test_so_does_padded(family, chunked):
    model = lively(family)
    scorer = Scorer(CPU, chunked=chunked, logits=Scorer.choose(model).logits)
    assert_scores_as(alone(model, *rows()), scorer, model, *rows())


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "phi4"])
@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from([(3,), (4,), (5,) * 8]), min_size=1, max_size=4), st.integers(1, 5)),
        min_size=1,
        max_size=5,
    )
)
@settings(max_examples=8)
def test_any_overlap_of_prompts(family, shapes):
    model, rng = lively(family), np.random.default_rng(0)
    main = [(Prompt(np.array(sum(pieces, ()))), completion(rng, length)) for pieces, length in shapes]
    detached = [(prompt, completion(rng, 6)) for prompt, _ in main[::-2]]
    assert_scores_as(alone(model, main, detached), PACKED, model, main, detached)


@pytest.mark.parametrize("family", ["qwen3_5", "granite4", "lfm2", "phi4"])
def test_the_same_modules_are_called_whatever_a_batch_holds(family):
    model, (main, detached), calls = lively(family), rows(), []
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: calls[-1].append(name))
    for batch in ((main, detached), (main[5:6], detached[2:])):  # the second has no trunk
        calls.append([])
        PACKED.score(model, *batch)
    assert calls[0] == calls[1]


@pytest.mark.parametrize(
    ("family", "has_one"), [("llama4", False), ("granite4_dense", False), ("granite4", True), ("qwen3_5_moe", True)]
)
def test_a_router_loss_is_added_only_where_the_model_has_one(family, has_one):
    model = lively(family, router_aux_loss_coef=0.5)
    for scorer in (Scorer.choose(model), Scorer(CPU)):
        assert (scorer.score(model, rows()[0][2:]).router_loss is not None) == has_one
