"""The `rounds` command."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lit_align._export.output_folder import weeks_of
from lit_align._sweep import jobs
from lit_align._sweep.rounds import best_of
from tests import mishaps, tiny
from tests.ranks import arguments, run_arguments, write_rows
from tests.report import judges, product
from tests.report.test_sample import read as read_rows

pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.fixture
def rounds(llama, tmp_path, monkeypatch):
    """Runs the phases in this process. Each of the `kills` ends the job in the phase of that number."""

    def start(output, kills=(), **more):
        def launch(command):
            start.launched.append(command[0])
            if len(start.launched) in kills:
                flags = ["--trainer.callbacks", json.dumps([STOP])] if command[0] == "fit" else None
                if flags:
                    assert run_arguments(".", command + flags).code == 143
                raise SystemExit(137)
            return run_arguments(".", command).error

        monkeypatch.setattr(jobs, "launch", launch)
        given = options | {"output": tmp_path / output} | more
        return run_arguments(tmp_path, arguments(None, given, "rounds"))

    rows = [{"question": f"{at} {word}", "letters": "aeiou"} for at in range(6) for word in tiny.WORDS]
    options = {"model.policy": llama, "model.loss": "DPO", "model.optimizer": None, "model.learning_rate": 0.01}
    options |= {"data.train": write_rows(tmp_path / "prompts.jsonl", rows), "data.columns": {"prompt": "question"}}
    options |= {"judge": "tests.report.judges.wanted_letters", "rounds": 2, "max_new_tokens": 4, "n": 8}
    options |= {"trainer.default_root_dir": None, "report.require": "better", "report.judge_length": "keep"}
    start.launched = []
    return start


STOP = {"class_path": f"{mishaps.__name__}.Terminate", "init_args": {"step": 1, "ranks": [0]}}


def read(folder):
    return json.loads((folder / "rounds.json").read_text())


def test_rounds_learn_what_the_judge_wants_and_go_on_after_a_kill_in_any_phase(rounds, tmp_path):
    done = rounds("whole")
    assert (done.error, done.code) == (None, 0), done.printed[-2000:]
    whole = read(tmp_path / "whole")
    assert rounds.launched == ["sample", "fit", "compare", "sample", "fit", "compare", "compare"]
    assert whole["best"] in [f"{each['folder']}/model" for each in whole["rounds"] if each["verdict"] == "better"]
    assert whole["rounds"][0]["tokens"]["value"] > 0 and "Win rate" in (tmp_path / "whole/rounds.html").read_text()
    files = [tmp_path / "whole" / name for name in ("held_out.jsonl", "round_1/scored.jsonl", "round_2/scored.jsonl")]
    held, *trained = [{json.loads(line)["prompt"] for line in file.read_bytes().splitlines()} for file in files]
    assert len(held) == 15 and all(len(each | held) == 60 == len(each) + 15 for each in trained)

    rounds.launched.clear()
    assert [rounds("killed", kills=(1, 3, 5, 8)).code for _ in range(5)] == [137, 137, 137, 137, 0]
    killed = read(tmp_path / "killed")
    assert [each["win_rate"] for each in killed["rounds"]] == [each["win_rate"] for each in whole["rounds"]]
    torch.testing.assert_close(
        *(load_file(Path(each["rounds"][1]["model"], "model.safetensors")) for each in (killed, whole))
    )
    assert "began with other settings" in rounds("killed", n=3).error


def test_rounds_stop_at_the_first_that_is_worse(rounds, tmp_path):
    done = rounds(
        "out",
        **{"report.judge": f"{judges.__name__}.other_letters", "rounds": 4, "report.prompts": 1, "max_new_tokens": 8},
    )
    assert done.error is None
    result = read(tmp_path / "out")
    verdicts = [each["verdict"] for each in result["rounds"]]
    assert (done.code, result["best"]) == (3, None) and verdicts.index("worse") == len(verdicts) - 1 < 3


def test_rounds_hold_out_the_latest_users_and_keep_each_prompts_slice(rounds, tmp_path):
    rows = [{"question": f"Q{n}", "user": n // 5, "day": n, "topic": "ab"[n % 2]} for n in range(60)]
    settings = {"data.hold_out_by": "user", "data.hold_out_latest": "day", "data.slice_by": "topic"}
    settings |= {"data.train": write_rows(tmp_path / "log.jsonl", rows), "data.val_fraction": 0.3}
    assert rounds("out", kills=(1,), **settings).code == 137
    held = [json.loads(line) for line in (tmp_path / "out/held_out.jsonl").read_bytes().splitlines()]
    assert [(row["prompt"], row["slice"]) for row in held] == [(row["question"], row["topic"]) for row in rows[40:]]
    assert "names 'usr', which no row has" in rounds("other", **settings | {"data.hold_out_by": "usr"}).error


def share_of_a(folder):
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[5, 6]])).logits[0, -1]
    return logits[tiny.tokenizer().convert_tokens_to_ids(list(product.LETTERS))].softmax(0)[0].item()


def test_rounds_from_thumbs_alone_are_judged_by_other_thumbs(rounds, tmp_path):
    log = product.log(400) + [row | {"label": None} for row in product.log(20, seed=1)]
    stars = [row | {"label": None if row["label"] is None else 1 + 4 * row["label"]} for row in log]
    thumbs = {"model.policy": product.save(tmp_path / "product"), "judge": None, "model.loss": "KTO", "n": 4}
    thumbs |= {"data.train": write_rows(tmp_path / "log.jsonl", stars), "data.columns": None, "max_new_tokens": 16}
    thumbs |= {"data.label_threshold": 4, "data.batch_size": 32, "report.max_rows": None, "report.prompts": 100}
    done = rounds("out", **thumbs | {"model.learning_rate": 0.0025})
    assert (done.error, done.code) == (None, 0), done.printed[-2000:]
    result = read(tmp_path / "out")
    assert product.true_gain(share_of_a(result["best"])) > 0.1
    assert result["rounds"][1]["forecast"]["value"] > result["rounds"][0]["forecast"]["value"] > 0
    assert "verdict is **better**" in Path(result["best"], "README.md").read_text()
    assert weeks_of(result["best"], {})["strange"]["runs"] == 1
    files = [tmp_path / "out" / f"{name}.jsonl" for name in ("held_out", "prompts", "unrated")]
    held, taught, unrated = ({str(row["prompt"]) for row in read_rows(file)} for file in files)
    assert unrated and len(held) + len(taught) + len(unrated) == len(held | taught | unrated) == 420

    random_thumbs = {"data.train": write_rows(tmp_path / "noise.jsonl", product.log(300, follows="topic"))}
    assert (
        "cannot predict these labels"
        in rounds("noise", **thumbs | random_thumbs | {"data.label_threshold": None}).error
    )
    assert "Give --judge" in rounds("bare", judge=None).error


@pytest.mark.parametrize(
    ("figure", "first", "later", "best"),
    [
        ("forecast", "better", ["better", "better"], 3),
        ("forecast", "better", ["better", "no evidence"], 2),
        ("forecast", "better", ["no evidence", "no evidence"], 1),
        ("forecast", "no evidence", ["no evidence", "no evidence"], 2),
        ("win_rate", "better", ["no evidence", "no evidence"], 3),
    ],
)
def test_a_rising_forecast_picks_a_round_only_with_a_gain_on_the_one_before(figure, first, later, best):
    verdicts = [{"first": first}, *({"first": "better", "previous": each} for each in later)]
    done = [
        {"round": number, "verdict": each["first"], "verdicts": each, "win_rate": None, figure: {"value": number / 4}}
        for number, each in enumerate(verdicts, 1)
    ]
    assert best_of(done)["round"] == best
