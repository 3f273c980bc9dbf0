"""The report after real runs of a tiny model, and from `compare`."""

import csv
import json
import weakref
from unittest.mock import patch

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM

from lit_align import AlignmentModule, PreferenceDataModule, compare
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._export import weight_files
from lit_align._generation import sampling
from lit_align._models import inference
from lit_align.callbacks import Export
from lit_align.callbacks.report import Report
from lit_align.losses import DPO, SimPO
from tests import tiny
from tests.report import product
from tests.report.test_replies import classifier

pytestmark = pytest.mark.usefixtures("few_resamples")
OPTIONS = {"prompts": 6, "max_new_tokens": 4}
QUICK = Report(**OPTIONS)


def thumbs(count, seed):
    """The label is plain to see, so a few steps learn it."""
    rows = tiny.thumbs(count // 2, count // 2, seed)
    return [row | {"completion": row["completion"] + row["completion"][-1] * 3} for row in rows]


TRAIN, VAL = thumbs(64, seed=0), thumbs(40, seed=1)


def fit(policy, root, *, train=TRAIN, val=VAL, report=None, trainer=None, seed=0, **model):
    L.seed_everything(seed, verbose=False)
    module = AlignmentModule(policy, **{"learning_rate": 1e-3, "lr_scheduler": "constant"} | model)
    options = {"max_epochs": 1, "callbacks": [Export(), Report(**OPTIONS | (report or {}))]} | (trainer or {})
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    logger = CSVLogger(root)
    run = L.Trainer(accelerator="cpu", logger=logger, log_every_n_steps=1, num_sanity_val_steps=0, **quiet, **options)
    run.fit(module, datamodule=PreferenceDataModule(train, val=val, val_fraction=0, batch_size=16))
    return root / "lightning_logs" / f"version_{logger.version}"


def read(folder):
    return json.loads((folder / "report.json").read_text())


@torch.no_grad()
def logps(source, split):
    model, values = AutoModelForCausalLM.from_pretrained(source), []
    for row in (split[i] for i in range(len(split))):
        ids = torch.tensor([*row.prompt.ids, *row.reply.ids])
        scores = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(row.prompt) - 1 :, 0]
        values.append(scores[row.reply.scored].sum())
    return torch.stack(values)


@pytest.fixture(scope="module")
def run(llama, tmp_path_factory):
    return fit(llama, tmp_path_factory.mktemp("run"))


def test_a_run_that_learns_ranks_by_an_auroc_that_plain_code_confirms(llama, run):
    report = read(run)
    split = prepare(DataSettings(val=VAL), BatchSpec(tiny.tokenizer(), paired=False, needs_kl=False))["val"]
    expected = roc_auc_score(split.desirable, logps(run / "model", split) - logps(llama, split))
    logged = [row["val/rewards/auroc"] for row in csv.DictReader((run / "metrics.csv").read_text().splitlines())]
    assert report["problems"] == [] and report["ranking"]["beyond_length"]["interval"][0] > 0.5
    assert (
        report["ranking"]["reward"]["value"]
        == pytest.approx(expected)
        == float([value for value in logged if value][-1])
    )
    assert len({sample["prompt"] for sample in report["samples"]}) == 6
    assert "val/loss" in (run / "report.html").read_text()


def test_a_rate_far_too_high_is_worse(llama, tmp_path):
    assert read(fit(llama, tmp_path, learning_rate=0.3))["verdict"] == "worse"


def test_a_last_validation_is_reused_and_only_the_export_is_loaded(llama, tmp_path):
    with patch.object(inference, "load_model", wraps=inference.load_model) as load:
        report = read(fit(llama, tmp_path, report={"prompts": 0, "max_rows": 5}))
    assert (report["held_out"]["rows"], report["replies"], load.call_count) == (40, None, 1)
    assert report["export"]["rows"] == 5


def test_the_exports_gain_is_the_margin_that_plain_code_gives(llama, run):
    split = prepare(DataSettings(val=VAL), BatchSpec(tiny.tokenizer(), paired=False, needs_kl=False))["val"]
    reward, export = logps(run / "model", split) - logps(llama, split), read(run)["export"]
    margin = reward[split.desirable].mean() - reward[~split.desirable].mean()
    assert export["gain"]["value"] == pytest.approx(margin.item(), abs=1e-3)
    assert (export["dtype"], export["kept"]["value"]) == ("float32", pytest.approx(1, abs=1e-3))
    assert "the export keeps 100%" in (run / "report.html").read_text()


@pytest.mark.parametrize(("loss", "to_nearest"), [(DPO(), False), (SimPO(), False), (DPO(), True)])
def test_the_report_says_what_a_bfloat16_export_keeps(tmp_path, monkeypatch, loss, to_nearest):
    base = tiny.save(tmp_path / "base")
    tiny.model().bfloat16().save_pretrained(base)
    if to_nearest:
        monkeypatch.setattr(weight_files, "rounded", lambda name, weight, dtype: weight.to(dtype))
    rows = [row | {"chosen": row["chosen"] + "!" * 8, "rejected": row["rejected"] + "?" * 8} for row in tiny.pairs(96)]
    options = {"train": rows[:64], "val": rows[64:], "loss": loss, "learning_rate": 2e-5, "report": {"prompts": 0}}
    report = read(fit(base, tmp_path, **options))
    kept = report["export"]["kept"]["value"]
    assert report["export"]["dtype"] == "bfloat16"
    assert kept < 0.5 if to_nearest else kept == pytest.approx(1, abs=0.1)
    assert ["keeps only" in problem for problem in report["problems"]] == [True] * to_nearest


@pytest.mark.parametrize(
    "case",
    [
        {"trainer": {"max_epochs": 2, "max_steps": 5}},
        {"trainer": {"limit_val_batches": 1}},
        {"loss": SimPO(), "train": tiny.pairs(16), "val": tiny.pairs(20, seed=1)},
    ],
    ids=["stale", "partial", "no reference"],
)
def test_any_other_validation_gives_way_to_a_bounded_sample(llama, tmp_path, case):
    report = read(fit(llama, tmp_path, report={"prompts": 0, "max_rows": 12}, **case))
    assert (report["held_out"]["rows"], report["ranking"]["changed"]) == (12, True)


def test_an_adapter_gives_the_figures_of_compare(llama, tmp_path):
    val = tiny.pairs(12, seed=1)
    run = fit(llama, tmp_path, train=tiny.pairs(32), val=val, loss=DPO(), lora={"r": 4}, learning_rate=1e-2)
    ours, theirs = read(run), compare(llama, str(run / "model"), val, report=QUICK)
    assert ours["ranking"]["metric"] == theirs["ranking"]["metric"] == "pair accuracy"
    assert ours["ranking"]["histogram"]["edges"] == pytest.approx(theirs["ranking"]["histogram"]["edges"], abs=1e-3)
    assert ours["samples"] == theirs["samples"]


def test_without_held_out_data_the_training_prompts_are_answered(llama, tmp_path, capsys):
    report = read(fit(llama, tmp_path, val=None))
    assert (report["verdict"], report["replies"]["prompts"]) == ("no evidence", 6)
    assert "can show harm but no gain" in capsys.readouterr().out


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("out of memory")


def test_failed_generation_leaves_the_rest(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "generate", out_of_memory)
    report = read(fit(llama, tmp_path))
    assert report["problems"] == ["Generation failed, and is left out: OutOfMemoryError: out of memory"]
    assert report["ranking"]["changed"] and report["status"] == "no replies"


def test_a_failed_report_leaves_the_model(llama, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("lit_align.callbacks._run_evidence.gather", out_of_memory)
    assert (fit(llama, tmp_path) / "model" / "model.safetensors").is_file()
    assert "the report failed: OutOfMemoryError" in capsys.readouterr().err


def test_without_export_the_warning_names_it(llama, tmp_path, capsys):
    fit(llama, tmp_path, trainer={"callbacks": [Report()], "max_steps": 1})
    assert "Add lit_align.callbacks.Export" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments", [{"prompts": -1}, {"max_new_tokens": 0}, {"max_rows": 0}, {"prompts": 0, "judge": "j"}]
)
def test_bad_arguments_stop_before_training(arguments):
    with pytest.raises(UserError, match=f"report.{next(iter(arguments))}"):
        Report(**arguments)


def test_compare_agrees_with_fit_and_holds_one_model_at_a_time(llama, run, tmp_path, monkeypatch):
    loaded = []

    def load(source, **_):
        assert not any(model() for model in loaded)
        model = AutoModelForCausalLM.from_pretrained(source)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(inference, "load_model", load)
    compare(llama, str(run / "model"), PreferenceDataModule(TRAIN, val=VAL), report=QUICK, output=tmp_path)
    assert len(loaded) >= 2
    ours, theirs = read(run), read(tmp_path)
    assert (ours["samples"], ours["figure"]["value"]) == (theirs["samples"], pytest.approx(theirs["figure"]["value"]))


def test_a_model_against_itself_has_not_changed(llama, tmp_path):
    report = compare(llama, llama, PreferenceDataModule(TRAIN, val_fraction=0.25), report=QUICK)
    assert (report["verdict"], report["held_out"]["rows"]) == ("no evidence", 16)
    assert "has not changed" in " ".join(report["reasons"])


def test_models_that_keep_different_rows_are_compared_on_those_they_share(llama, tmp_path):
    other = tiny.save(tmp_path / "other", max_position_embeddings=64)
    rows = [{"prompt": "long " * 20, "chosen": "x" * 80 + "!", "rejected": "x" * 80 + "?"}, *tiny.pairs(6)]
    settings = PreferenceDataModule(test=rows, chat_format="plain")
    report = compare(llama, other, settings, report=Report(prompts=0))
    assert (report["held_out"]["rows"], report["ranking"]["changed"]) == (6, False)


def test_weights_that_are_not_finite_are_worse(llama, tmp_path):
    broken, model = tiny.save(tmp_path / "broken"), tiny.model()
    model.model.norm.weight.data.fill_(torch.nan)
    model.save_pretrained(broken)
    assert compare(llama, broken, VAL, report=QUICK)["verdict"] == "worse"


@pytest.mark.parametrize(("bias", "verdict"), [(-8.0, "worse"), (-0.5, "no evidence")])
def test_a_lost_end_token_is_worse_though_neither_model_stops_in_time(tmp_path, bias, verdict):
    before, after = (tiny.save(tmp_path / name, "phi") for name in ("before", "after"))
    model = tiny.model("phi")
    model.lm_head.bias.data[tiny.tokenizer().eos_token_id] += bias
    model.save_pretrained(after)
    report = compare(before, after, VAL, report=QUICK)
    assert (report["verdict"], report["replies"]["stopped"]["before"]) == (verdict, 0)
    assert report["replies"]["end_logp_change"]["value"] == pytest.approx(bias, abs=0.02)
    assert ("never stops" in report["reasons"][0]) == (verdict == "worse")


def test_a_judge_gives_the_win_rate_of_its_scores(llama, run, tmp_path):
    classifier(tmp_path / "judge", ["score"], None)
    options = Report(prompts=12, max_new_tokens=4, judge=str(tmp_path / "judge"))
    report = compare(llama, str(run / "model"), VAL, report=options)
    gaps = torch.tensor([sample["after"]["judge"] - sample["before"]["judge"] for sample in report["samples"]])
    assert gaps.any()
    assert report["judge"]["plain_win_rate"]["value"] == pytest.approx((gaps.sign().mean().item() + 1) / 2)


def test_compare_needs_held_out_data(llama, tmp_path):
    with pytest.raises(UserError, match="Give data.test"):
        compare(llama, llama, PreferenceDataModule(TRAIN, val_fraction=0))


def test_replies_in_another_vocabulary_are_read_as_text(tmp_path):
    before, after = (product.save(tmp_path / name) for name in ("before", "after"))
    tokenizer = json.loads((tmp_path / "after/tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["7"] = vocab["7"], vocab["a"]  # the same ids now spell a digit
    (tmp_path / "after/tokenizer.json").write_text(json.dumps(tokenizer))
    prompts = [{"prompt": word} for word in tiny.WORDS]
    assert compare(before, after, prompts, report=Report(prompts=60, max_new_tokens=12))["harms"] == ["strange"]
