"""`better` means that the model may be shipped: leaks, slices, forgetting and the exit code."""

import json
import random

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from lit_align import AlignmentModule, PreferenceDataModule, compare
from lit_align._core.batch import BatchSpec
from lit_align._core.errors import UserError
from lit_align._data.prepare import prepare
from lit_align._data.settings import DataSettings
from lit_align._generation.sampling import Reply
from lit_align._models import inference
from lit_align._report.contender import Contender
from lit_align.callbacks import Export, Report
from tests import tiny
from tests.ranks import run, run_arguments, write_rows
from tests.report.test_runs import OPTIONS, TRAIN, VAL, fit, out_of_memory, read, thumbs

pytestmark = pytest.mark.usefixtures("few_resamples")
NO_REPLIES = Report(prompts=0)


def flipped(rows):
    return [row | {"label": not row["label"]} for row in rows]


@pytest.fixture(scope="module")
def learned(llama, tmp_path_factory):
    return str(fit(llama, tmp_path_factory.mktemp("learned"), report={"prompts": 0}) / "model")


def splits(rows, **settings):
    found = prepare(DataSettings(train=rows, **settings), BatchSpec(tiny.tokenizer(), paired=False, needs_kl=False))
    return [[rows[split.origin(at)["record"]] for at in range(len(split))] for split in found.values()]


def test_before_is_the_model_that_the_run_started_from_and_not_the_reference(llama, learned, tmp_path):
    report = read(fit(learned, tmp_path, train=flipped(TRAIN), reference=llama, learning_rate=2e-4))
    assert (report["verdict"], report["models"]["before"]) == ("worse", learned)
    assert "--data.columns" in report["advice"][0]


def test_rows_that_were_trained_on_are_left_out_and_counted(llama, learned):
    copies = [row | {"prompt": " " + row["prompt"].upper()} for row in TRAIN[::4]]
    report = compare(llama, learned, PreferenceDataModule(TRAIN, val=VAL + copies), report=NO_REPLIES)
    assert (report["held_out"]["rows"], report["held_out"]["trained_on"]) == (40, 16)


def test_copies_under_system_turns_that_hold_the_time_are_held_out_together():
    def at(minute, row):
        turns = [{"role": "system", "content": f"It is 9:{minute}."}, {"role": "user", "content": row["prompt"]}]
        return row | {"prompt": turns}

    train, val = splits([at(7 * number + copy, row) for number, row in enumerate(TRAIN) for copy in range(3)])
    assert val and not {row["prompt"][1]["content"] for row in train} & {row["prompt"][1]["content"] for row in val}


def test_a_column_keeps_users_apart_or_holds_out_the_latest_rows():
    rng = random.Random(0)
    rows = [row | {"user": rng.randrange(12), "day": f"2026-03-{rng.randint(1, 28):02}"} for row in TRAIN]
    train, val = splits(rows, hold_out_by="user")
    assert val and not {row["user"] for row in train} & {row["user"] for row in val}
    train, val = splits(rows, hold_out_latest="day")
    assert max(row["day"] for row in train) <= min(row["day"] for row in val)
    with pytest.raises(UserError, match="hold_out_by"):
        splits(rows, hold_out_by="usr")


def test_a_slice_that_is_ranked_wrong_makes_the_run_worse(llama, learned):
    parts = {"chat": thumbs(200, seed=2), "safety": flipped(thumbs(40, seed=3))}
    column = [row | {"topic": name} for name, rows in parts.items() for row in rows]
    for data in (PreferenceDataModule(val=parts), PreferenceDataModule(test=column, slice_by="topic")):
        report = compare(llama, learned, data, report=NO_REPLIES)
        assert {name: part["verdict"] for name, part in report["slices"].items()} == {
            "chat": "no evidence",
            "safety": "worse",
        }
        assert report["verdict"] == "worse" and "'safety'" in report["reasons"][0]
        prompts = {row["prompt"] for row in parts["safety"]}
        assert f"On {len(prompts)} held-out prompts" in report["slices"]["safety"]["reasons"][0]


def test_a_slice_that_is_too_small_says_so(llama, learned):
    report = compare(llama, learned, PreferenceDataModule(val={"a": VAL, "b": thumbs(4, seed=2)}), report=NO_REPLIES)
    assert (report["verdict"], report["slices"]["b"]["verdict"]) == ("no evidence", "no evidence")
    assert "too few" in report["slices"]["b"]["reasons"][0]


def test_forgetting_is_a_harm(llama, learned):
    retain = [{"prompt": row["prompt"], "completion": "????????"} for row in VAL]
    report = compare(llama, learned, VAL, report=Report(prompts=0, retain=retain))
    assert (report["verdict"], report["harms"]) == ("worse", ["forgetting"])


@pytest.mark.parametrize("variables", [None, {"persona": "Sam"}])
def test_a_model_that_no_longer_calls_its_tools_is_worse(tmp_path, monkeypatch, variables):
    from trl import chat_template_utils

    folder = tiny.save(tmp_path / "model", max_position_embeddings=2048)
    needs = "{% if not persona %}{{ raise_exception('No persona') }}{% endif %}{{ persona }}" if variables else ""
    tiny.tokenizer(needs + chat_template_utils.qwen2_5_chat_template).save_pretrained(folder)
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "find", "arguments": {}}}]}
    tools = [{"type": "function", "function": {"name": "find", "parameters": {}}}]
    rows = [
        {"prompt": [{"role": "user", "content": word}], "completion": [call], "label": True, "tools": tools}
        for word in tiny.WORDS
    ]

    def generate(self, prompts, *_):
        text = '<tool_call>\n{"name": "find", "arguments": {}}\n</tool_call>'
        return [Reply(text if "before" in self.name else text[:-16], [1, 2, 3], True, 2) for _ in prompts]

    monkeypatch.setattr(Contender, "generate", generate)
    report = compare(folder, AlignmentModule(folder, chat_template_kwargs=variables), rows)
    assert (report["harms"], report["replies"]["tool_calls"]["before"]) == (["tools"], 1)


def test_a_report_that_could_look_at_no_reply_exits_with_3(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "shortage", lambda *_: "there is no room")
    job = {"model.policy": llama, "data.train": write_rows(tmp_path / "a.jsonl", TRAIN), "trainer.max_steps": 1}
    done = run(tmp_path, job | {"report.prompts": 2, "report.require": None})
    assert (done.code, read(done.folder)["verdict"]) == (3, "no evidence")
    assert "there is no room" in read(done.folder)["problems"][0]


def test_a_judge_that_fails_stops_the_run_before_step_1(llama, tmp_path):
    with pytest.raises(UserError, match="judge"):
        fit(llama, tmp_path, report={"judge": "tests.report.judges.one_short"})
    assert not list(tmp_path.rglob("metrics.csv"))


@pytest.mark.parametrize(("rows", "codes"), [(VAL, [0, 3, 0]), (flipped(VAL), [3, 3, 0])])
def test_the_exit_code_follows_the_verdict(llama, learned, tmp_path, rows, codes):
    given = ["compare", "--model.reference", llama, "--model.policy", learned, "--report.prompts", "0"]
    given += ["--data.test", write_rows(tmp_path / "rows.jsonl", rows), "--trainer.default_root_dir", tmp_path]
    flags = [[], ["--report.require", "better"], ["--report.require", "none"]]
    assert [run_arguments(tmp_path, [*given, *more]).code for more in flags] == codes


def test_a_fit_that_is_worse_writes_everything_and_exits_with_3_each_time(llama, tmp_path):
    job = {"model.policy": llama, "report.require": None, "ckpt_path": "last"}
    job |= {
        "data.train": write_rows(tmp_path / "a.jsonl", TRAIN),
        "data.val": write_rows(tmp_path / "b.jsonl", flipped(VAL)),
    }
    first, again = run(tmp_path, job), run(tmp_path, job)
    assert (first.code, again.code) == (3, 3) and first.weights
    assert json.loads((first.folder / "report.json").read_text())["verdict"] == "worse"


def test_an_earlier_report_does_not_pass_a_job_whose_own_report_failed(llama, tmp_path, monkeypatch):
    job = {"model.policy": llama, "report.require": None, "ckpt_path": "last"}
    job |= {"data.train": write_rows(tmp_path / "a.jsonl", TRAIN), "data.val": write_rows(tmp_path / "b.jsonl", VAL)}
    assert run(tmp_path, job).code == 0
    monkeypatch.setattr("lit_align.callbacks._run_evidence.gather", out_of_memory)
    again = run(tmp_path, job | {"report.max_new_tokens": 3})
    assert again.code == 3 and "the report failed" in again.printed


def test_a_log_that_is_rotated_during_the_training_still_gets_its_report(llama, tmp_path):
    log = write_rows(tmp_path / "log.jsonl", [*TRAIN, *(row | {"label": None} for row in thumbs(20, seed=2))])
    rotate = LambdaCallback(on_train_start=lambda *_: log.unlink())
    callbacks = [rotate, Export(), Report(**OPTIONS)]
    report = read(fit(llama, tmp_path, train=str(log), anchor=0, trainer={"callbacks": callbacks}))
    assert (report["status"], report["problems"]) == ("whole", [])
