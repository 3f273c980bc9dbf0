"""Each loss against its paper's formula, written out on Python floats."""

import ast
import itertools
import sys
from math import exp, log
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonargparse import ArgumentParser

from lit_align import losses
from lit_align._core.errors import UserError
from lit_align.losses import Loss, PairedLoss, Scores, UnpairedLoss

ALL = [getattr(losses, name) for name in losses.__all__ if name not in ("Loss", "PairedLoss", "UnpairedLoss", "Scores")]
SCALED = [kind for kind in ALL if kind not in (losses.SFT, losses.WeightedSum)]  # those with a beta of their own


def sig(x):
    return 1 / (1 + exp(-x))


def odds(reply):
    return exp(reply.logp / reply.length) / (1 - exp(reply.logp / reply.length))


# w is the chosen reply, x the rejected one, and h the difference of their log-ratios.
PAIRED = [
    (losses.DPO(), lambda w, x, h: -log(sig(0.1 * h))),
    (losses.DPO(0.3, label_smoothing=0.2), lambda w, x, h: -0.8 * log(sig(0.3 * h)) - 0.2 * log(sig(-0.3 * h))),
    (
        losses.RobustDPO(0.3, label_smoothing=0.2),
        lambda w, x, h: (-0.8 * log(sig(0.3 * h)) + 0.2 * log(sig(-0.3 * h))) / 0.6,
    ),
    (losses.IPO(0.3), lambda w, x, h: (w.log_ratio / w.length - x.log_ratio / x.length - 1 / 0.6) ** 2),
    (losses.Hinge(0.3), lambda w, x, h: max(0, 1 - 0.3 * h)),
    (losses.APOZero(0.3), lambda w, x, h: 1 - sig(0.3 * w.log_ratio) + sig(0.3 * x.log_ratio)),
    (losses.APODown(0.3), lambda w, x, h: sig(0.3 * w.log_ratio) + 1 - sig(0.3 * h)),
    (
        losses.NCA(0.3),
        lambda w, x, h: -log(sig(0.3 * w.log_ratio)) - sum(log(sig(-0.3 * y.log_ratio)) for y in (w, x)) / 2,
    ),
    (losses.SPPO(0.3), lambda w, x, h: (w.log_ratio - 1 / 0.6) ** 2 + (x.log_ratio + 1 / 0.6) ** 2),
    (
        losses.EXO(0.3, label_smoothing=0.2),
        lambda w, x, h: sig(0.3 * h) * log(sig(0.3 * h) / 0.8) + sig(-0.3 * h) * log(sig(-0.3 * h) / 0.2),
    ),
    (
        losses.DiscoPOP(0.3, tau=0.5),
        lambda w, x, h: (1 - sig(0.6 * h)) * log(1 + exp(-0.3 * h)) + sig(0.6 * h) * exp(-0.3 * h),
    ),
    (losses.SimPO(), lambda w, x, h: -log(sig(2 * w.logp / w.length - 2 * x.logp / x.length - 0.5))),
    (losses.ORPO(0.3), lambda w, x, h: -w.logp / w.length - 0.3 * log(sig(log(odds(w) / odds(x))))),
    (losses.CPO(0.3, nll_weight=0.7), lambda w, x, h: -log(sig(0.3 * (w.logp - x.logp))) - 0.7 * w.logp / w.length),
    (losses.DPO(0.5, per_token=True), lambda w, x, h: -log(sig((w.log_ratio / w.length - x.log_ratio / x.length) / 2))),
    (losses.BCOPair(0.3), lambda w, x, h: -log(sig(0.3 * w.log_ratio)) - log(1 - sig(0.3 * x.log_ratio))),
    (
        losses.WeightedSum([losses.DPO(0.3, sft_weight=0.5), losses.Hinge(0.2)], [0.8, 2]),
        lambda w, x, h: -0.8 * log(sig(0.3 * h)) - 0.4 * w.logp / w.length + 2 * max(0, 1 - 0.2 * h),
    ),
]
WEIGHTS = {"desirable_weight": 1.5, "undesirable_weight": 0.7}
UNPAIRED = [
    (losses.KTO(), lambda r, good, z: 1 - sig(0.1 * (r - z)) if good else 1 - sig(0.1 * (z - r))),
    (
        losses.KTO(0.3, **WEIGHTS),
        lambda r, good, z: 1.5 - 1.5 * sig(0.3 * (r - z)) if good else 0.7 - 0.7 * sig(0.3 * (z - r)),
    ),
    (
        losses.APOZeroUnpaired(0.3, **WEIGHTS),
        lambda r, good, z: 1.5 - 1.5 * sig(0.3 * r) if good else 0.7 * sig(0.3 * r),
    ),
    (losses.BCO(0.3), lambda r, good, z: -log(sig(0.3 * r - 0.3 * z)) if good else -log(1 - sig(0.3 * r - 0.3 * z))),
]

logp = st.floats(-25, -0.01)
reply = st.builds(Scores, logp, logp, st.integers(1, 50))


def stack(replies, dtype=torch.float64):
    logps, ref_logps, lengths = torch.tensor([[r.logp, r.ref_logp, r.length] for r in replies], dtype=dtype).T
    return Scores(logps.clone().requires_grad_(), ref_logps, lengths)


def test_every_loss_has_a_formula_here():
    assert {type(loss) for loss, _ in PAIRED + UNPAIRED} | {losses.SFT} == set(ALL)


@settings(max_examples=40)
@given(st.lists(st.tuples(reply, reply), min_size=1, max_size=4))
def test_paired_formulas(pairs):
    chosen, rejected = map(stack, zip(*pairs, strict=True))
    for loss, formula in PAIRED:
        expected = [formula(w, x, w.log_ratio - x.log_ratio) for w, x in pairs]
        assert loss(chosen, rejected).tolist() == pytest.approx(expected, rel=1e-7, abs=1e-9), loss


@settings(max_examples=40)
@given(st.lists(st.tuples(reply, st.booleans()), min_size=1, max_size=4), st.floats(0, 10))
def test_unpaired_formulas(rows, z):
    replies, labels = zip(*rows, strict=True)
    for loss, formula in UNPAIRED:
        values = loss(stack(replies), torch.tensor(labels), torch.tensor(z, dtype=torch.float64))
        expected = [formula(r.log_ratio, good, z) for r, good in rows]
        assert values.tolist() == pytest.approx(expected, rel=1e-7, abs=1e-9), loss
    values = losses.SFT()(stack(replies), torch.tensor(labels), torch.tensor(z))
    assert values.tolist() == pytest.approx([-r.logp / r.length if good else 0 for r, good in rows])


@pytest.mark.parametrize("beta", [0.01, 5.0])
@pytest.mark.parametrize("kind", SCALED)
def test_finite_at_extreme_log_ratios(kind, beta):
    extremes = [Scores(0.0, -1e4, 1), Scores(-1e4, 0.0, 1), Scores(-1e-30, -1e-30, 4000), Scores(-1.0, -1.0, 1)]
    first, second = (stack(side, torch.float32) for side in zip(*itertools.product(extremes, repeat=2), strict=True))
    if issubclass(kind, PairedLoss):
        values = kind(beta)(first, second)
    else:
        labels = torch.arange(16) % 2 == 0
        values = torch.cat([kind(beta)(first, labels, torch.tensor(z)) for z in (0.0, 1e4, -1e4)])
    gradients = torch.autograd.grad(values.sum(), [first.logp, second.logp], materialize_grads=True)
    assert torch.cat([values, *gradients]).isfinite().all()


@pytest.mark.parametrize("kind", SCALED)
def test_the_sft_term_is_left_to_the_module_and_no_rows_give_no_losses(kind):
    some = stack([Scores(-3.0, -4.0, 2), Scores(-9.0, -5.0, 3)])
    none = Scores(*torch.zeros(3, 0))

    def call(loss, scores):
        return loss(scores, scores) if isinstance(loss, PairedLoss) else loss(scores, scores.logp > -5, torch.ones(()))

    assert kind().sft_weight == 0
    assert torch.equal(call(kind(sft_weight=2), some), call(kind(), some))
    assert call(kind(), none).shape == (0,)


def test_declarations():
    assert {kind for kind in ALL if not kind.needs_reference} == {losses.SimPO, losses.ORPO, losses.CPO, losses.SFT}
    assert not losses.WeightedSum([losses.SimPO(), losses.CPO()]).needs_reference
    assert losses.WeightedSum([losses.SimPO(), losses.DPO()]).needs_reference
    assert {kind for kind in ALL if kind.needs_kl} == {losses.KTO}
    assert {kind for kind in ALL if kind.needs_mean} == {losses.BCO}
    assert UnpairedLoss.needs_kl


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *[(losses.DPO, "beta", value) for value in (0, -0.1, float("nan"), float("inf"), "0.1", None)],
        (losses.DPO, "label_smoothing", 0.5),
        (losses.RobustDPO, "label_smoothing", 0.5),
        (losses.EXO, "label_smoothing", 0),
        (losses.DiscoPOP, "tau", 0),
        (losses.DiscoPOP, "tau", 2),
        (losses.SimPO, "gamma", -1),
        (losses.CPO, "nll_weight", -1),
        (losses.IPO, "sft_weight", -1),
        (losses.KTO, "desirable_weight", -1),
        (losses.APOZeroUnpaired, "undesirable_weight", -1),
        (losses.KTO, "kl_from", "epoch"),
        (losses.DPO, "per_token", "no"),
        *[(losses.WeightedSum, "losses", value) for value in ([], losses.DPO(), [losses.DPO(), losses.SFT()])],
    ],
)
def test_bad_arguments_are_named(kind, name, value):
    with pytest.raises(UserError, match=f"{kind.__name__}: {name} must be"):
        kind(**{name: value})


@pytest.mark.parametrize("weights", [[1], [0, 0], [1, -1], 0.5])
def test_bad_weights_are_named(weights):
    with pytest.raises(UserError, match="WeightedSum: weights must be"):
        losses.WeightedSum([losses.DPO(), losses.IPO()], weights)


@pytest.mark.parametrize("kind", SCALED)
def test_built_from_the_command_line_with_arguments_kept_by_name(kind):
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--loss", type=Loss)
    config = parser.parse_args(["--loss", kind.__name__, "--loss.beta", "0.25"])
    loss = parser.instantiate(config).loss
    assert type(loss) is kind and loss.beta == 0.25
    assert {name: getattr(loss, name) for name in config.loss.init_args.as_dict()} == config.loss.init_args.as_dict()


def test_losses_import_torch_only():
    files = Path(losses.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    outside = {name for name in names if name.split(".")[0] not in {"torch", *sys.stdlib_module_names}}
    assert {name for name in outside if not name.startswith("lit_align.losses.")} == {
        "lit_align._core.errors",
        "lit_align._core.plain_values",
    }
