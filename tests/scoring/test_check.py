"""The start-up check accepts a right path and refuses a wrong one, in half precision too."""

import pytest
import torch

from lit_align._core.errors import UserError
from lit_align._scoring import Scorer
from lit_align._scoring.attention import by_segment
from tests import tiny
from tests.families import FAMILIES
from tests.scoring.test_scorer import requests

PRECISIONS = pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])


def choose(model, precision):
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16-mixed"):
        return Scorer.choose(model.to(torch.bfloat16) if precision == "bf16-true" else model)


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_rounding_alone_is_no_fault(family, precision):
    assert choose(FAMILIES[family](), precision).warning is None


@PRECISIONS
@pytest.mark.parametrize(
    ("family", "wrong"),
    [
        ("gpt_oss", lambda *args, sinks, chunk: by_segment(*args)),
        ("llama3", lambda *args, **options: 0.9 * by_segment(*args, **options)),
        ("qwen3_moe", lambda *args, **options: 0.9 * by_segment(*args, **options)),
    ],
    ids=["no sinks", "scaled by 0.9", "scaled by 0.9, with experts"],
)
def test_wrong_attention_is_caught(family, wrong, precision, monkeypatch):
    monkeypatch.setattr("lit_align._scoring.scorer.by_segment", wrong)
    scorer = choose(FAMILIES[family](), precision)
    assert not scorer.packed and "differ" in scorer.warning


@PRECISIONS
def test_a_layer_that_mixes_positions_is_caught(precision):
    model = tiny.model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output + 0.1 * output.cumsum(1))
    assert "differ" in choose(model, precision).warning


def given_to_attention(model, **arguments):
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | arguments), with_kwargs=True)
    return model


def test_an_unknown_argument_of_attention_is_never_dropped():
    """Not even one that changes nothing on the probe, or that only comes later."""
    assert "top_blocks" in Scorer.choose(given_to_attention(tiny.model(), top_blocks=2048)).warning
    model = given_to_attention(tiny.model(), top_blocks=None)
    scorer = Scorer.choose(model)
    assert scorer.packed
    with pytest.raises(UserError, match="top_blocks"):
        scorer.score(given_to_attention(model, top_blocks=2048), *requests())


def test_the_probe_avoids_special_tokens_which_are_unstable_in_bf16():
    model = tiny.model(vocab_size=5000)
    model.model.embed_tokens.weight.data[1:100] = torch.nan
    assert Scorer.choose(model).packed
