"""A user's own DataLoader, through `collate`, and several validation sets."""

import json
import math

import lightning as L
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lit_align import AlignmentModule, PreferenceDataModule, collate
from lit_align._core.errors import UserError
from lit_align.losses import DPO, KTO, Scores
from tests import tiny
from tests.ranks import run, write_rows
from tests.single import History, ids_logp, trainer

OTHER = tiny.model(seed=1, initializer_range=0.3)


def loader(rows, batch_size=4):
    return DataLoader(rows, batch_size, collate_fn=collate)


@pytest.fixture(scope="module")
def modules(llama):
    return {loss: AlignmentModule(llama, reference=OTHER, loss=loss(0.02), anchor=0) for loss in (KTO, DPO)}


def ratio(module, prompt, reply):
    return ids_logp(module.policy, prompt, reply) - ids_logp(OTHER, prompt, reply)


tokens = st.lists(st.integers(0, tiny.VOCAB - 1), min_size=1, max_size=12)


@settings(max_examples=15)
@given(st.lists(st.tuples(tokens, tokens, tokens), min_size=1, max_size=4), st.sampled_from([list, torch.tensor]))
def test_pairs_score_as_the_models_own_forward(modules, rows, kind):
    module = modules[DPO]
    batch = collate([dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), map(kind, r), strict=True)) for r in rows])
    scores = module.score(batch)
    assert isinstance(scores.chosen, Scores) and scores.rejected.length.tolist() == [len(row[2]) for row in rows]
    chosen, rejected = (np.array([ratio(module, row[0], row[side]) for row in rows]) for side in (1, 2))
    assert scores.chosen.log_ratio.tolist() == pytest.approx(chosen, abs=1e-4)
    assert scores.rejected.log_ratio.tolist() == pytest.approx(rejected, abs=1e-4)
    assert module.compute_loss(batch).item() == pytest.approx(np.log1p(np.exp(0.02 * (rejected - chosen))).mean(), 1e-4)


@pytest.mark.parametrize(
    ("prompts", "partners"), [([0, 1, 2], [2, 0, 1]), ([0, 0, 1], [2, 2, 1]), ([0, 0], []), ([0], [])]
)
def test_kto_takes_its_mismatched_replies_from_the_batch(modules, prompts, partners):
    module, rows = modules[KTO], tiny.token_thumbs(len(prompts))
    rows = [row | {"prompt_ids": rows[at]["prompt_ids"]} for row, at in zip(rows, prompts, strict=True)]
    loss, scores = module.compute_loss(collate(rows)), module.score(collate(rows))
    mismatched = [ratio(module, rows[at]["prompt_ids"], rows[of]["completion_ids"]) for at, of in enumerate(partners)]
    z = np.mean(mismatched) if partners else 0
    assert z > 0.5 or not partners
    wins = [1 / (1 + math.exp(-0.02 * (ratio(module, r["prompt_ids"], r["completion_ids"]) - z))) for r in rows]
    assert loss.item() == pytest.approx(np.mean([1 - w if r["label"] else w for r, w in zip(rows, wins, strict=True)]))
    assert scores.desirable.tolist() == [row["label"] for row in rows] and len(scores.replies.logp) == len(rows)


def test_an_unpaired_loss_takes_a_pair_as_two_rows(modules):
    assert modules[KTO].score(collate(tiny.token_pairs(2))).desirable.tolist() == [True, False, True, False]


def test_a_partner_is_cut_to_the_models_positions(llama):
    module = AlignmentModule(tiny.model("gpt2", max_position_embeddings=32), tokenizer=llama)
    rows = [{"prompt_ids": [5] * n, "completion_ids": [6] * (32 - n), "label": True} for n in (2, 30)]
    assert module.compute_loss(collate(rows)).item() == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_ids": None}, "row 1 of the batch has no prompt_ids"),
        ({"label": None}, "has no label"),
        ({"label": 4}, "the label in row 1"),
        ({"label": "false"}, "the label in row 1"),
        ({"chosen_ids": [3]}, "has no rejected_ids"),
        ({"completion_ids": []}, "completion_ids in row 1"),
        ({"completion_ids": [4, -100]}, "none below 0"),
        ({"completion_ids": [[4, 5]]}, "a flat list"),
        ({"completion_ids": "text"}, "token ids"),
        ({"completion_ids": [4.5]}, "token ids"),
        ({"completion_ids": [tiny.VOCAB]}, "beyond the model's 259 tokens"),
        ({"completion_ids": [4] * 512}, "more than the model's 512 positions"),
    ],
)
def test_a_bad_row_is_named(modules, change, message):
    first, second = tiny.token_thumbs(2)
    with pytest.raises(UserError, match=message):
        modules[KTO].score(collate([first, second | change]))


def test_the_wrong_kind_of_batch_is_refused(modules):
    with pytest.raises(UserError, match="needs chosen_ids and rejected_ids"):
        modules[DPO].score(collate(tiny.token_thumbs(2)))
    with pytest.raises(UserError, match="collate_fn=lit_align.collate"):
        modules[DPO].score({"prompt_ids": torch.ones(2, 2)})


def test_it_trains_and_logs_as_our_datamodule_does(llama):
    results = []
    for own in (False, True):
        module, history = AlignmentModule(llama, loss=DPO(), optimizer=torch.optim.SGD, learning_rate=0.5), History()
        data = PreferenceDataModule(tiny.pairs(6), val_fraction=0, spec=module.batch_spec)
        data.setup("fit")
        rows = [
            {"prompt_ids": row.prompt.ids, "chosen_ids": row.reply.ids, "rejected_ids": row.rejected.ids}
            for row in (data.splits["train"][i] for i in range(6))
        ]
        for row in rows:  # the template's newline after the end token is not scored
            row["chosen_ids"], row["rejected_ids"] = row["chosen_ids"][:-1], row["rejected_ids"][:-1]
        options = {"max_epochs": 3, "logger": history, "log_every_n_steps": 1, "accumulate_grad_batches": 1 + own}
        trainer(**options).fit(module, loader(rows, 3) if own else data)
        results.append(
            (module.state_dict(), [{k: v for k, v in s.items() if "second" not in k} for s in history.steps])
        )
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-5)


class Collect(L.Callback):
    def __init__(self):
        self.rewards = []

    def on_validation_batch_end(self, trainer, module, outputs, *_):
        self.rewards += module.loss.reward(outputs.chosen).tolist()


@pytest.mark.parametrize("names", [("a", "b"), (0, 1)], ids=["a mapping", "a list"])
def test_several_loaders_are_logged_apart_and_together(modules, names):
    module, rows, collect = modules[DPO], tiny.token_pairs(8), Collect()
    sets = dict(zip(names, (loader(rows[:3], 2), loader(rows[3:], 2)), strict=True))
    run = trainer(callbacks=[collect])
    run.validate(module, sets if names[0] else list(sets.values()), verbose=False)
    rewards = [0.02 * ratio(module, row["prompt_ids"], row["chosen_ids"]) for row in rows]
    assert collect.rewards == pytest.approx(rewards, abs=1e-5)
    for prefix, part in ((f"val/{names[0]}", rewards[:3]), (f"val/{names[1]}", rewards[3:]), ("val", rewards)):
        assert run.callback_metrics[f"{prefix}/rewards/chosen"] == pytest.approx(np.mean(part), abs=1e-5)
        assert run.callback_metrics[f"{prefix}/count/chosen"] == len(part)


def test_named_validation_sets_on_the_command_line(llama, tmp_path):
    files = {name: str(write_rows(tmp_path / f"{name}.jsonl", tiny.pairs(n, n))) for name, n in (("a", 3), ("b", 5))}
    options = {
        "model.policy": llama,
        "model.loss": "DPO",
        "data.train": write_rows(tmp_path / "t.jsonl", tiny.pairs(8)),
    }
    both = run(tmp_path, options | {"data.val": files})
    logged, report = both.logged, json.loads((both.folder / "report.json").read_text())
    assert report["held_out"]["rows"] == 8 and list(report["data"]) == ["train", "val/a", "val/b"]
    for name, source in ({f"val/{name}": file for name, file in files.items()} | {"val": list(files.values())}).items():
        alone = run(tmp_path, options | {"data.val": source}).logged
        for metric in ("loss", "rewards/auroc", "count/chosen"):
            assert logged[0, f"{name}/{metric}"] == pytest.approx(alone[0, f"val/{metric}"], abs=1e-6)
    assert "needs a name for each source" in run(tmp_path, options | {"data.val": {"a/b": files["a"]}}).error


def test_micro_steps_that_the_trainer_would_not_accumulate_are_refused(llama):
    module = AlignmentModule(llama, loss=DPO())
    data = PreferenceDataModule(tiny.pairs(8), global_batch_size=8, max_tokens=200, spec=module.batch_spec)
    data.setup("fit")
    with pytest.raises(UserError, match="micro-steps a step, and the Trainer accumulates 1"):
        trainer().fit(module, data.train_dataloader())
