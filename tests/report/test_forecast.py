"""The verdict on a model's own replies, against a product whose true rate is known."""

import json

import numpy as np
import pytest
import torch

from lit_align import PreferenceDataModule, compare
from lit_align._core.batch import Completion, Prompt
from lit_align._rater import impressions, thumbs
from lit_align._rater.impressions import Impression, are_strange
from lit_align._rater.rater import Rater, Ridge
from lit_align._report import phrases
from lit_align.callbacks import Report
from tests import tiny
from tests.ranks import run, run_arguments, write_rows
from tests.report import judges, product

pytestmark = pytest.mark.usefixtures("few_resamples")
LOG = product.log(500)
SHORT = {"prompts": 100, "max_new_tokens": 12}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return product.save(tmp_path_factory.mktemp("start"))


@pytest.fixture(scope="module")
def improved(tmp_path_factory):
    return product.save(tmp_path_factory.mktemp("improved"), a=0.4)


@pytest.fixture(autouse=True)
def one_draw(monkeypatch, request):
    if "sampled_again" not in request.node.name:
        monkeypatch.setattr(thumbs, "CPU_WORK", 2e9)  # enough for the log, and not for a second draw
        monkeypatch.setattr("lit_align._report.answers.MORE", 10**6)


def report_on(before, after, rows=LOG, data=None, **options):
    return compare(before, after, PreferenceDataModule(rows, **data or {}), report=Report(**SHORT | options))


def test_the_forecast_is_near_the_true_gain_either_way(start, improved):
    gain, loss = report_on(start, improved, data={"slice_by": "topic"}), report_on(improved, start)
    assert (gain["verdict"], gain["shown"], loss["verdict"], loss["harms"][0]) == (
        "better",
        "forecast",
        "worse",
        "forecast",
    )
    assert gain["forecast"]["change"]["value"] == pytest.approx(product.true_gain(0.4), abs=0.08)
    assert loss["forecast"]["change"]["value"] == pytest.approx(-product.true_gain(0.4), abs=0.08)
    assert gain["summary"].startswith(
        f"On new prompts, we expect {gain['figure']['value'] * 100:.0f} more replies in 100"
    )
    assert [part["verdict"] for part in gain["slices"].values()] == ["better", "better"]


def test_pairs_give_a_forecast_too(start, improved):
    replies = product.log(1200)
    pairs = [
        {"prompt": first["prompt"], "chosen": first["completion"], "rejected": second["completion"]}
        for two in zip(replies[::2], replies[1::2], strict=True)
        for first, second in [sorted(two, key=lambda row: not row["label"])]
        if first["completion"] != second["completion"]
    ]
    assert report_on(start, improved, pairs)["forecast"]["change"]["value"] == pytest.approx(
        product.true_gain(0.4), abs=0.1
    )


@pytest.mark.parametrize("follows", ["topic", "nothing"])
def test_thumbs_that_ignore_the_reply_forecast_nothing(start, improved, follows):
    report = report_on(start, improved, product.log(400, follows=follows))
    assert (report["verdict"], report["forecast"]["change"], report["figure"]) == ("no evidence", None, None)


@pytest.mark.parametrize(
    ("rows", "data"),
    [(LOG[:16], {}), (LOG[:60], {"val": LOG[:30]}), ([{"prompt": row["prompt"]} for row in LOG[:40]], {})],
    ids=["few rows", "all trained on", "bare prompts"],
)
def test_garbled_replies_are_worse_on_prompts_of_any_kind(start, tmp_path, rows, data):
    report = report_on(start, product.save(tmp_path, a=0.4, junk=0.15), rows, data)
    assert (report["verdict"], report["harms"][0]) == ("worse", "strange")
    assert report["replies"]["strange"]["after"] == pytest.approx(0.5, abs=0.15)  # a digit comes before the end


def test_training_prompts_show_no_gain_and_no_replies_show_none(start, improved):
    seen, unanswered = report_on(start, improved, data={"val": LOG[:50]}), report_on(start, improved, prompts=0)
    assert seen["forecast"]["change"]["interval"][0] > 0 and unanswered["ranking"]["beyond_length"]["interval"][0] > 0.5
    assert (seen["verdict"], unanswered["verdict"], unanswered["forecast"]) == ("no evidence", "no evidence", None)


def test_an_open_result_is_sampled_again_and_few_prompts_get_several_replies(start, tmp_path):
    replies = report_on(start, product.save(tmp_path, a=0.13), data={"val": product.log(25, seed=1)})["replies"]
    assert (replies["prompts"], replies["count"]) == (25, 500)


def test_greedy_replies_are_not_sampled_again(start, monkeypatch):
    monkeypatch.setattr("lit_align._report.answers._is_open", lambda *_: True)
    replies = report_on(start, start, LOG[:8], {"val": product.log(25, seed=1)}, temperature=0)["replies"]
    assert (replies["prompts"], replies["count"]) == (25, 25)


def job(start, folder, **more):
    rows = write_rows(folder / "log.jsonl", LOG)
    options = {"model.policy": start, "data.train": rows, "report.prompts": 60, "report.max_new_tokens": 12}
    return options | {"report.max_rows": None, "report.require": "better", "ckpt_path": "last"} | more


def read(result):
    return json.loads((result.folder / "report.json").read_text())


def test_small_harms_add_up_over_the_weeks(start, tmp_path):
    """Each export is given a model that ends later, and the run's rate is too small to change it."""
    before, verdicts = start, []
    for week, end in enumerate([0.12, 0.1, 0.08]):
        later = product.save(tmp_path / f"later{week}", end=end)
        report = report_on(before, later, product.log(200, follows="nothing"), max_new_tokens=13, prompts=400)
        (tmp_path / f"later{week}" / ".lit_align_export.json").write_text(
            json.dumps({"files": [], "judged": {"weeks": report["weeks"]}})
        )
        before = later
        verdicts.append(report["harms"])
    assert verdicts[0] == [] and ["weeks"] in verdicts
    assert report["weeks"]["stopped"]["change"] == pytest.approx(0.85**13 - 0.92**13, abs=0.05)


def test_a_judge_that_is_down_exits_with_1_and_the_same_command_finishes(start, improved, tmp_path, monkeypatch):
    options = job(start, tmp_path, **{"report.judge": "tests.report.judges.unsteady", "report.require": None})
    options |= {"trainer.max_steps": 1}
    comparison = ["compare", "--model.reference", start, "--model.policy", improved, "--output", tmp_path / "compared"]
    comparison += [f"--{key}={options[key]}" for key in ("data.train", "report.judge", "report.prompts")]
    monkeypatch.setattr(judges, "answered", 0.2)
    first = run(tmp_path, options)
    assert (first.code, run_arguments(tmp_path, comparison).code) == (1, 1)
    assert (read(first)["verdict"], read(first)["judge"]) == ("no evidence", None)
    monkeypatch.setattr(judges, "answered", 1)
    again = run(tmp_path, options)
    assert (again.code, run_arguments(tmp_path, comparison).code, read(again)["judge"]["prompts"]) == (0, 0, 60)
    other = run(tmp_path, options | {"report.judge": None, "report.retain": options["data.train"]})
    assert (other.folder, read(other)["judge"], bool(read(other)["retain"])) == (first.folder, None, True)
    manifest = json.loads((other.folder / "model" / ".lit_align_export.json").read_text())
    assert manifest["judged"]["weeks"] == read(other)["weeks"] and read(other)["weeks"]["strange"]["runs"] == 1


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba"])
@torch.no_grad()
def test_impressions_are_those_of_the_models_own_forward(kind):
    model, rng = tiny.model(kind), np.random.default_rng(0)
    prompts = [rng.integers(3, tiny.VOCAB, size) for size in (1, 5, 50)]
    requests = [(Prompt(ids), Completion(rng.integers(3, tiny.VOCAB, 4), np.ones(4, bool))) for ids in prompts * 2]
    for (prompt, reply), seen in zip(requests, impressions.read(model, requests), strict=True):
        output = model(torch.tensor([[*prompt.ids, *reply.ids]]), output_hidden_states=True)
        states = torch.cat([torch.nn.functional.layer_norm(layer[0], [32]) for layer in output.hidden_states], 1)
        logps = output.logits[0, -5:-1].log_softmax(1)[range(4), reply.ids]
        assert seen.surprise == pytest.approx(-logps.numpy(), abs=1e-4)
        assert seen.reply == pytest.approx(states[-5:-1].mean(0).numpy(), abs=1e-3)


def impression(ids=(1,), surprise=(0.0,), prompt=(0,), reply=(0,)):
    return Impression(np.array(prompt, np.float32), np.array(reply, np.float32), np.array(ids), np.array(surprise))


def test_a_rare_phrase_that_users_like_is_not_strange():
    usual, rare, garbled = (impression([1, 2, last], [1, 1, surprise]) for last, surprise in ((3, 1), (4, 9), (5, 9)))
    assert are_strange([usual, rare, garbled], [usual] * 99, [usual] * 99 + [rare]).tolist() == [False, False, True]


@torch.autocast("cpu", torch.bfloat16)  # a caller's, which the rater must not follow
def test_random_thumbs_seldom_give_the_rater_skill():
    rng, skilled = np.random.default_rng(0), 0
    for _ in range(20):
        seen = [impression(prompt=rng.normal(size=4), reply=rng.normal(size=8)) for _ in range(60)]
        skilled += Rater(seen, rng.random(60) < 0.7, np.arange(60)).has_skill
    assert skilled <= 1


def test_the_ridges_error_covers_the_true_weights():
    rng, misses = np.random.default_rng(0), []
    for _ in range(100):
        inputs, weights, probe = rng.normal(size=(80, 20)), rng.normal(0, 0.4, 20), rng.normal(size=20)
        ridge = Ridge(inputs, inputs @ weights + rng.normal(size=80))
        misses.append((ridge(probe) - ridge(0 * probe) - probe @ weights) / np.linalg.norm(probe @ ridge.error))
    assert np.std(misses) == pytest.approx(1, abs=0.25)


def test_the_phrases_that_rose_and_fell_are_whole_and_not_repeated():
    before = [f"Hello {n}. Please read the manual." if n % 2 else f"Hello {n}. 好的" for n in range(100)]
    after = [f"Hello {n}. I will refund you today." if n < 80 else text for n, text in enumerate(before)]
    found = phrases.changed(before, after)
    assert found["rose"] == [{"text": "I will refund you today", "before": 0, "after": 0.8}]
    assert {each["text"]: each["after"] for each in found["fell"]} == {"Please read the manual": 0.1, "好的": 0.1}
    assert phrases.changed(before, before) == {"rose": [], "fell": []}
