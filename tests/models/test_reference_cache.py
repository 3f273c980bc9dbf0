"""Stored reference scores are reused where they hold, and never otherwise."""

import shutil
from itertools import combinations

import pytest
from safetensors.torch import load_file, save_file

from lit_align import AlignmentModule
from lit_align._core.disk import cache_folder
from lit_align._lightning import models
from lit_align._reference.frozen_model import FrozenModel
from lit_align.losses import BCO, DPO, KTO
from tests import tiny
from tests.data.helpers import train
from tests.single import fit, logp

ROWS = tiny.thumbs(5, 3)
ALL = 2 * len(ROWS)  # each row's reply and its partner


@pytest.fixture
def scored(tmp_path, monkeypatch, llama):
    """Run a step with the cache on. Returns how many replies the reference scored."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    loaded, counts = [], []
    build, score = models.build_reference, FrozenModel.logps
    monkeypatch.setattr(models, "build_reference", lambda *args: loaded.append(1) or build(*args))
    monkeypatch.setattr(FrozenModel, "logps", lambda *args: counts.append(len(args[-1])) or score(*args))

    def run(policy=llama, rows=ROWS, data=None, precision="32-true", **options):
        loaded.clear()
        counts.clear()
        module = AlignmentModule(policy, cache_reference=True, **{"tokenizer": llama} | options)
        (step,) = fit(module, rows, data, max_steps=1, precision=precision)
        assert step["rewards/chosen"] == pytest.approx(0, abs=1e-5 if precision == "32-true" else 0.02)
        assert module.reference is None and (counts or not loaded)
        return sum(counts)

    assert run() == ALL
    return run


def test_another_beta_rate_batch_size_or_place_reuses_them(scored, llama, tmp_path):
    assert scored(loss=KTO(beta=0.5), learning_rate=1e-3, data={"batch_size": 3}) == 0
    assert scored(shutil.copytree(llama, tmp_path / "moved")) == 0


def test_whatever_changes_a_score_recomputes_them(scored, llama, tmp_path):
    folder = tmp_path / "model"
    for seed in (1, 2):  # the second time in place
        assert scored(tiny.save(folder, seed=seed)) == ALL
    assert [scored(tiny.model(seed=seed)) for seed in (3, 4, 3)] == [ALL, ALL, 0]
    assert scored(precision="bf16-mixed") == ALL
    assert scored(model_kwargs={"rms_norm_eps": 0.1}) == ALL
    assert scored(chat_template="x" + tiny.CHATML) == ALL
    assert scored(data={"max_length": 42}) > 0
    assert scored(rows=[*ROWS[:-1], ROWS[-1] | {"completion": "other"}]) == 2  # as a reply, and as a partner


def test_a_grown_vocabulary_recomputes_them(scored, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<new{number}>" for number in range(8)])
    assert [scored(tokenizer=tokenizer) for _ in range(2)] == [ALL, 0]


def test_a_change_in_any_shard_recomputes_them(scored, tmp_path):
    model = tiny.model()
    for value in (1.0, 2.0):
        model.model.norm.weight.data[0] = value
        model.save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
        assert scored(tmp_path / "sharded") == ALL
    assert len(list(tmp_path.glob("sharded/*.safetensors"))) > 2


def test_a_changed_adapter_recomputes_them(scored, llama, tmp_path):
    for rate in (0.01, 0.02):
        module = AlignmentModule(llama, lora={"r": 2}, learning_rate=rate)
        fit(module, ROWS, max_steps=1)
        module.save_pretrained(tmp_path / "adapter")
        assert [scored(tmp_path / "adapter") for _ in range(2)] == [ALL, 0]


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_cache_is_recomputed(scored, damage):
    (file,) = cache_folder("reference").iterdir()
    if damage == "cut":
        file.write_bytes(file.read_bytes()[:-20])
    else:
        state = {name: tensor.clone() for name, tensor in load_file(file).items()}
        state["values"][-1] = 0
        save_file(state, file)
    assert [scored(), scored()] == [ALL, 0]


def test_a_log_that_has_grown_scores_only_its_new_rows(scored):
    assert scored(loss=BCO()) == 0
    assert scored(loss=BCO(), rows=[*tiny.thumbs(2, 1, seed=7), *ROWS[::-1]]) == 3
    assert scored(loss=BCO(), rows=ROWS[2:]) == 0


@pytest.mark.parametrize("cache", [False, True])
def test_equal_replies_are_scored_once(llama, tmp_path, monkeypatch, cache):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    passes, logps = [], FrozenModel.logps
    monkeypatch.setattr(FrozenModel, "logps", lambda *args: passes.append(args[-1]) or logps(*args))
    rows = [{"prompt": f"Q{q}", "chosen": a, "rejected": b} for a, b in combinations("abcd", 2) for q in range(3)]
    other = tiny.model(seed=1)
    module = AlignmentModule(llama, reference=other, loss=DPO(), cache_reference=cache, learning_rate=0)
    steps = fit(module, rows, {"batch_size": 2}, max_epochs=2)
    assert sum(map(len, passes)) == 3 * 4
    if cache:  # in prompt order
        assert [len({prompt.key for prompt, _ in requests}) for requests in passes] == [1, 1, 1]
    split = train(rows, paired=True)
    expected = [
        0.1 * (logp(module.policy, row.prompt, row.reply) - logp(other, row.prompt, row.reply)) for row in split
    ]
    assert sum(step["rewards/chosen"] for step in steps) == pytest.approx(sum(expected), rel=1e-4)


@pytest.mark.parametrize("cache", [False, True])
def test_the_references_passes_keep_to_the_token_budget(llama, tmp_path, monkeypatch, cache):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    other, widths = tiny.model(seed=1), []
    other.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].size(1)))
    logged = []
    for budget in (None, 130):
        widths.clear()
        loss = KTO(kl_from="previous_step")
        module = AlignmentModule(llama, reference=other, loss=loss, cache_reference=cache and bool(budget))
        (step,) = fit(
            module, tiny.thumbs(8, 8), {"global_batch_size": 16, "batch_size": 16, "max_tokens": budget}, max_steps=1
        )
        logged.append([step[name] for name in ("rewards/chosen", "rewards/rejected", "kl_raw")])
    assert 100 < max(widths) <= 130 and logged[1] == pytest.approx(logged[0], abs=1e-4)
