"""The whole job from Python: inspect, train, pick, judge, try and save."""

import json

import lightning as L
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import lit_align
from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.errors import UserError
from lit_align.callbacks import Export, KeepBest, Report
from lit_align.losses import DPO
from tests import single, tiny
from tests.ranks import run, run_arguments, write_rows
from tests.report import judges


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def sgd_module(policy, **options):
    settings = {"loss": DPO(), "optimizer": torch.optim.SGD, "learning_rate": 0.05, "lr_scheduler": "constant"}
    return AlignmentModule(policy, **settings | options)


def test_python_gives_what_the_command_line_gives(llama, tmp_path):
    rows = str(write_rows(tmp_path / "rows.jsonl", tiny.pairs(40)))
    common = {"model.policy": llama, "model.loss": "DPO", "data.train": rows}
    theirs = run(tmp_path / "cli", common | {"keep_best": "val/loss", "val_every": 1, "report.max_rows": None})
    L.seed_everything(0, verbose=False)
    module, data, report = sgd_module(llama), PreferenceDataModule(rows), Report(prompts=0)
    inspection = lit_align.inspect(module, data)
    callbacks = [report, KeepBest("val/loss"), Export()]
    options = {"val_check_interval": 1, "gradient_clip_val": 1.0, "enable_checkpointing": True}
    single.trainer(max_epochs=1, callbacks=callbacks, **options).fit(module, data)
    stored = json.loads((theirs.folder / "report.json").read_text())
    assert [report.result[key] for key in ("verdict", "reasons")] == [stored[key] for key in ("verdict", "reasons")]
    torch.testing.assert_close(load_file("lightning_logs/version_0/model/model.safetensors"), theirs.weights)
    printed = run_arguments(tmp_path, ["inspect", "--json", *(f"--{key}={value}" for key, value in common.items())])
    assert json.loads(printed.printed) == json.loads(json.dumps(inspection))
    assert "<iframe sandbox" in report.result._repr_html_()


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize("as_object", [False, True])
def test_the_best_step_is_exported_and_the_module_keeps_its_last_weights(llama, lora, as_object):
    reversed_rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pairs(16, seed=1)]
    policy = AutoModelForCausalLM.from_pretrained(llama) if as_object else llama
    module, steps = sgd_module(policy, tokenizer=llama, lora=lora, learning_rate=0.2), []
    ids = torch.tensor([[5, 6, 7]])
    note = L.pytorch.callbacks.LambdaCallback(on_validation_end=lambda *_: steps.append(module(ids).logits))
    best, report = KeepBest("val/loss"), Report(prompts=0)
    options = {"val_check_interval": 1, "num_sanity_val_steps": 0, "enable_checkpointing": True}
    trainer = single.trainer(max_epochs=1, callbacks=[best, Export(), report, note], **options)
    trainer.fit(module, PreferenceDataModule(tiny.pairs(32), val=reversed_rows))
    assert best.step < trainer.global_step
    exported = AlignmentModule("lightning_logs/version_0/model")
    torch.testing.assert_close(exported(ids).logits, steps[best.step - 1])
    torch.testing.assert_close(module(ids).logits, steps[-1])
    assert report.result["verdict"] != "better"

    def saved(**options):
        module.save_pretrained("saved", **options)
        return AlignmentModule("saved")(ids).logits

    single.trainer().validate(module, PreferenceDataModule(val=tiny.pairs(2)), verbose=False)
    torch.testing.assert_close(saved(merge=bool(lora), dtype=torch.float32), steps[best.step - 1])
    torch.testing.assert_close(module(ids).logits, steps[-1])
    if as_object:
        with torch.no_grad():
            next(weight for weight in module.parameters() if weight.requires_grad).add_(0.1)
    else:
        single.trainer(max_steps=1).fit(module, PreferenceDataModule(tiny.pairs(8), val_fraction=0))
    torch.testing.assert_close(saved(), module(ids).logits)


def test_generate_gives_the_models_own_greedy_replies(llama):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "tea"}]
    tokenizer, expected = tiny.tokenizer(), []
    for turns in ([{"role": "user", "content": "a red cat"}], chat):
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        new = tiny.model().generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        expected.append(tokenizer.decode(new, skip_special_tokens=True))
    assert AlignmentModule(llama).generate(["a red cat", chat], max_new_tokens=6) == expected


def test_predictions_name_their_source_row_after_one_was_dropped(llama):
    rows = [row | {"id": f"row {at}"} for at, row in enumerate(tiny.pairs(3))]
    rows[1]["prompt"] = "long " * 200
    batches = single.trainer().predict(sgd_module(llama), PreferenceDataModule(test=rows))
    assert [record["id"] for batch in batches for record in batch] == ["row 0", "row 2"]


def test_a_changed_beta_is_what_the_checkpoint_and_the_card_say(llama, tmp_path):
    module, trainer = sgd_module(llama), single.trainer(max_steps=1)
    module.loss.beta = 0.5
    trainer.fit(module, PreferenceDataModule(tiny.pairs(8), val_fraction=0))
    trainer.save_checkpoint("a.ckpt")
    module.save_pretrained("model")
    card = (tmp_path / "model/README.md").read_text()
    assert AlignmentModule.load_from_checkpoint("a.ckpt").loss.beta == 0.5
    assert "beta: 0.5" in card and llama not in card and tiny.pairs(8)[0]["chosen"] not in card


def test_the_report_is_whole_under_any_logger_which_gets_its_figures(llama, tmp_path):
    class Figures(L.pytorch.loggers.logger.DummyLogger):
        seen = {}

        def log_metrics(self, metrics, step=None):
            self.seen |= metrics

    report = Report(prompts=0)
    trainer = single.trainer(max_epochs=1, logger=Figures(), callbacks=[Export(), report])
    trainer.fit(sgd_module(llama), PreferenceDataModule(tiny.pairs(40)))
    assert "train/loss" in report.result.page
    assert trainer.logger.seen["report/verdict"] == {"better": 1, "no evidence": 0}[report.result["verdict"]]


def test_compare_on_bare_prompts_shows_the_replies_and_the_judges_verdict(llama, tmp_path):
    other, prompts = tiny.save(tmp_path / "other", seed=1), [{"prompt": word} for word in tiny.WORDS]
    plain = lit_align.compare(llama, other, prompts, report=Report(max_new_tokens=6))
    assert (plain["verdict"], len(plain["samples"])) == ("no evidence", 10)
    options = {"prompts": 10, "max_new_tokens": 6, "judge": judges.vowels, "judge_length": "keep"}
    judged = lit_align.compare(llama, other, prompts, report=Report(**options), output="out")
    gaps = [sample["after"]["judge"] - sample["before"]["judge"] for sample in judged["samples"]]
    assert judged["judge"]["win_rate"]["value"] == pytest.approx(sum((gap > 0) + (gap == 0) / 2 for gap in gaps) / 10)
    assert json.loads((tmp_path / "out/report.json").read_text()) == judged
    with pytest.raises(UserError, match="already exists"):
        lit_align.compare(llama, other, prompts, output="out")
