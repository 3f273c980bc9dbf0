"""The anchor equals its formula, worked out with the model's own forward pass, on rated rows and unrated turns."""

import copy
import math

import pytest
import torch

from lit_align import AlignmentModule, PreferenceDataModule, collate
from lit_align._core.errors import UserError
from lit_align._objective import anchor
from lit_align.losses import DPO, KTO, SimPO
from tests import tiny
from tests.single import fit, trainer

WEIGHT = 0.5
CHATS = [
    {"messages": [{"role": "user", "content": f"Unrated {word} {n}"}, {"role": "assistant", "content": word * n}]}
    for n, word in enumerate(tiny.WORDS, 1)
]
LOG = CHATS + [
    {
        "messages": [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": row["completion"], "rating": "up" if row["label"] else "down"},
        ]
    }
    for row in tiny.thumbs(4, 4)
]


def chances(model, prompt, reply):
    logits = model(torch.tensor([[*prompt, *reply]])).logits[0, len(prompt) - 1 : -1]
    return logits.double().softmax(1)[range(len(reply)), list(reply)]


def drift(policy, reference, prompt, reply):
    now, before = chances(policy, prompt, reply), chances(reference, prompt, reply).detach()
    fall, doubt = (before / now).log(), ((1.0001 - now) / (1.0001 - before)).log()
    return (fall**2 / 2 + 3 * doubt**2)[now < before].sum()


def module_of(loss, **settings):
    options = {"optimizer": torch.optim.SGD, "learning_rate": 0.01, "lr_scheduler": "constant", "anchor": WEIGHT}
    models = {"reference": tiny.model(seed=1), "tokenizer": tiny.tokenizer()}
    return AlignmentModule(tiny.model(), loss=loss, **models, **options | settings)


@pytest.mark.parametrize(
    ("cache", "data"), [(False, {"batch_size": 8}), (True, {"global_batch_size": 8, "max_tokens": 130})]
)
def test_a_step_adds_the_anchors_gradient_and_logs_it_beside_the_loss(cache, data):
    plain, anchored = (module_of(KTO(kl_from="previous_step"), anchor=a, cache_reference=cache) for a in (0, WEIGHT))
    (without,), (step,) = (fit(module, LOG, data, max_steps=1) for module in (plain, anchored))
    prepared = anchored.trainer.datamodule
    rows = [*prepared.splits["train"], *prepared.anchors().of(range(8))]
    assert ["Unrated" in anchored.tokenizer.decode(row.prompt.ids) for row in rows] == [False] * 8 + [True] * 2

    start, reference = tiny.model(), tiny.model(seed=1)
    expected = (
        WEIGHT * sum(drift(start, reference, row.prompt.ids, row.reply.ids[row.reply.scored]) for row in rows) / 8
    )
    expected.backward()
    assert step["anchor"] == pytest.approx(expected.item(), rel=1e-4) and "anchor" not in without
    assert step["loss"] == pytest.approx(without["loss"], abs=1e-5)
    for ours, other, weight in zip(*(m.parameters() for m in (anchored.policy, plain.policy, start)), strict=True):
        torch.testing.assert_close(ours, other - 0.01 * weight.grad, rtol=0, atol=1e-5)


def test_the_unrated_turns_count_towards_the_token_budget():
    module, widths = module_of(KTO()), []
    module.configure_model()
    module.policy.model.embed_tokens.register_forward_pre_hook(lambda _, ids: widths.append(ids[0].size(1)))
    module.on_train_batch_start = lambda _, index: widths.clear() if index == 0 else None
    fit(module, LOG, {"global_batch_size": 8, "max_tokens": 200}, max_steps=1)
    assert 100 < max(widths) <= 200


def test_it_holds_both_replies_of_a_users_own_pairs_and_only_in_training():
    rows, modules = tiny.token_pairs(3), [module_of(DPO(), anchor=weight) for weight in (0, WEIGHT)]
    without, anchored = (module.compute_loss(collate(rows)) for module in modules)
    models = tiny.model(), tiny.model(seed=1)
    drifts = [drift(*models, row["prompt_ids"], row[side]) for row in rows for side in ("chosen_ids", "rejected_ids")]
    assert (anchored - without).item() == pytest.approx(WEIGHT * sum(drifts).item() / 3, rel=1e-4)
    with torch.no_grad():
        assert modules[1].compute_loss(collate(rows)).item() == pytest.approx(without.item())


def test_a_resumed_run_keeps_its_anchor(llama, tmp_path):
    def run(steps, ckpt_path=None, **settings):
        module = AlignmentModule(llama, learning_rate=1e-2, **settings)
        job = trainer(max_steps=steps)
        job.fit(module, PreferenceDataModule(copy.deepcopy(LOG), batch_size=4, val_fraction=0), ckpt_path=ckpt_path)
        job.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return module.policy.state_dict()

    unbroken = run(5, anchor=WEIGHT)
    run(3, anchor=WEIGHT)
    torch.testing.assert_close(run(5, tmp_path / "3.ckpt"), unbroken, rtol=0, atol=0)


@pytest.mark.parametrize(("loss", "anchor"), [(KTO(), -1), (KTO(), float("nan")), (KTO(), True), (SimPO(), 0.1)])
def test_a_weight_that_cannot_apply_is_refused(llama, loss, anchor):
    AlignmentModule(llama, loss=loss, anchor=0)
    with pytest.raises(UserError, match="model.anchor"):
        AlignmentModule(llama, loss=loss, anchor=anchor)


@pytest.mark.parametrize(("before", "now"), [(0.999, 0.99), (0.9, 0.5), (0.01, 0.001), (0.5, 0.9), (0.99, 0.999)])
def test_a_token_costs_only_where_it_falls_and_most_where_it_was_nearly_certain(before, now):
    expected = math.log(before / now) ** 2 / 2 + 3 * math.log((1.0001 - now) / (1.0001 - before)) ** 2
    logps, ref_logps = torch.tensor([[now], [before]], dtype=torch.float64).log()
    assert float(anchor.drift(logps, ref_logps)) == pytest.approx(expected if now < before else 0)
