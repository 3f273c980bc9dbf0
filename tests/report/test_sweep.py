"""The `sweep` command. Most runs here are made in this process, which spares each the imports."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from lit_align._reference.frozen_model import FrozenModel
from lit_align._report import ranking
from lit_align._sweep import jobs, leaders
from tests.ranks import arguments, run_arguments, write_rows
from tests.report import product
from tests.report.test_length import replies
from tests.report.test_runs import TRAIN, VAL

pytestmark = pytest.mark.usefixtures("few_resamples")


@pytest.fixture
def launched(monkeypatch):
    """The commands that the sweep has started."""
    commands = []

    def launch(command):
        commands.append(command)
        result = run_arguments(".", command)
        if result.code > 128:
            raise SystemExit(result.code)
        return result.error

    monkeypatch.setattr(jobs, "launch", launch)
    return commands


@pytest.fixture
def sweep(llama, tmp_path):
    shared = {
        "model.policy": llama,
        "model.optimizer": None,
        "model.learning_rate": 1e-3,
        "data.train": write_rows(tmp_path / "train.jsonl", TRAIN),
        "data.val": write_rows(tmp_path / "val.jsonl", VAL),
        "data.batch_size": 16,
        "trainer.default_root_dir": None,
        "report.max_rows": None,
        "output": tmp_path / "sweep",
    }
    return lambda grid, **more: run_arguments(tmp_path, arguments(None, shared | {"grid": grid} | more, "sweep"))


def read(result):
    assert result.error is None, result.error
    return json.loads((result.root / "sweep" / "sweep.json").read_text())


def test_the_runs_score_the_reference_once_and_pass_over_a_ruinous_rate(sweep, launched, tmp_path, monkeypatch):
    scoring, logps = set(), FrozenModel.logps
    monkeypatch.setattr(FrozenModel, "logps", lambda *args: scoring.add(len(launched)) or logps(*args))
    result = sweep(
        "{model.learning_rate: [1, 0.001, 1e-9]}",
        **{"model.policy": product.save(tmp_path / "product"), "report.prompts": 100, "report.max_new_tokens": 16},
        **{"data.train": write_rows(tmp_path / "log.jsonl", product.log(400)), "data.val": None},
        **{"data.test": write_rows(tmp_path / "test.jsonl", product.log(100, seed=2))},
    )
    found = read(result)
    assert ([command[0] for command in launched], scoring) == (["fit"] * 3 + ["compare"], {1})
    assert [(run["settings"]["model.learning_rate"], run["verdict"]) for run in found["runs"]] == [
        (0.001, "better"),
        (1e-9, "no evidence"),
        (1, "worse"),
    ]
    assert found["runs"][0]["figure"]["kind"] == "forecast"
    assert found["best"] == found["runs"][0]["folder"] and (Path(found["best"]) / "model").is_dir()
    assert (found["test"]["verdict"], found["test"]["held_out"]["rows"]) == ("better", 100)
    page = (tmp_path / "sweep" / "sweep.html").read_text()
    assert all(f"The winner is {found['runs'][0]['name']}" in text for text in (result.printed, page))
    assert page.count('<polyline class="run') >= 3


def test_a_sweep_goes_on_after_a_stop_and_a_failure_and_refuses_other_data(sweep, launched, tmp_path, monkeypatch):
    grid = "{model.loss: [KTO, DPO, Nothing], trainer.max_steps: [2]}"
    launch = jobs.launch
    with monkeypatch.context() as patch:
        patch.setattr(jobs, "launch", lambda command: sys.exit(143) if launched else launch(command))
        stopped = sweep(grid)
    assert stopped.code == 143 and "1 of 3 runs are still to come" in read(stopped)["findings"][0]
    runs = {run["settings"]["model.loss"]: run for run in read(sweep(grid))["runs"]}
    assert len(launched) == 2 and runs["KTO"]["figure"]
    assert (runs["DPO"]["verdict"], runs["Nothing"]["verdict"]) == ("failed", "failed")
    assert "pair" in runs["DPO"]["reasons"][0]
    write_rows(tmp_path / "train.jsonl", TRAIN[1:])
    assert "began with other settings, data or weights" in sweep(grid).error


def test_a_judge_that_is_down_fails_the_sweep_and_the_same_command_finishes_it(sweep, launched, monkeypatch):
    judged = {"report.judge": f"{__name__}.moody", "report.prompts": 8, "report.max_new_tokens": 2}
    with monkeypatch.context() as patch:
        patch.setitem(JUDGE, "is_down", True)
        assert "The same command finishes it" in sweep("{trainer.max_steps: [1]}", **judged).error
    assert read(sweep("{trainer.max_steps: [1]}", **judged))["runs"][0]["figure"]["kind"] == "replies"


JUDGE = {"is_down": False}


def moody(prompts, replies):
    if JUDGE["is_down"] and len(replies) > 1:  # the trial before the run has one reply
        raise ConnectionError
    return [len(reply) for reply in replies]


@pytest.mark.parametrize(
    ("grid", "more", "message"),
    [
        ("{model.learning_rate: 0.1}", {}, "needs a list of values"),
        ("{model: {learning_rate: [0.1]}}", {}, "with dots"),
        ("[1, 2", {}, "not YAML"),
        ("{model.lerning_rate: [0.1]}", {}, "model.learning_rate"),
        ("{trainer.default_root_dir: [a]}", {}, "Leave it out"),
        ("{model.warmup: [1]}", {"data.val": "gone.jsonl"}, "gone.jsonl"),
        ("{model.warmup: [1]}", {"output": Path(__file__).parent}, "holds no sweep"),
    ],
)
def test_a_mistake_is_named_before_any_run(sweep, launched, tmp_path, grid, more, message):
    assert message in sweep(grid, **more).error
    assert not launched and not (tmp_path / "sweep").exists()


@pytest.fixture
def child(tmp_path, monkeypatch):
    """Starts a script as the sweep starts a run. Python finds the one in the current folder first."""

    def launch(script):
        (tmp_path / "lit_align.py").write_text(f"import os, signal, sys, time\n{script}")
        monkeypatch.chdir(tmp_path)
        return jobs.launch(["fit"])

    return launch


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("print('warning: fine', file=sys.stderr)", None),
        ("sys.exit('warning: a\\n\\nerror: No data.\\nGive some.')", "No data. Give some."),
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), 9)", "It was killed by signal 9, as when memory runs out."),
    ],
)
def test_a_run_that_fails_gives_its_reason(child, script, reason):
    assert child(script) == reason


def test_a_signal_to_the_sweep_lets_the_run_save_and_then_ends_both(child, tmp_path):
    os.mkfifo(tmp_path / "ready")
    threading.Thread(target=lambda: (tmp_path / "ready").read_text() or os.kill(os.getpid(), signal.SIGTERM)).start()
    with pytest.raises(SystemExit, match="143"):
        child(
            "signal.signal(15, lambda *_: (time.sleep(0.2), open('saved', 'w'), sys.exit(143)))\n"
            "time.sleep(0.5); open('ready', 'w').close(); time.sleep(60)"
        )
    assert (tmp_path / "saved").exists()


def entry(name, verdict, gain):
    figure = {"kind": "ranking", **ranking.beyond_length(replies(0, gain=gain))}
    return leaders.outcome(Path(name), verdict, "") | {"name": name, "figure": figure}


def test_a_harmed_or_failed_run_never_wins_and_only_a_clear_lead_breaks_a_tie():
    failed = leaders.outcome(Path("failed"), leaders.FAILED, "") | {"name": "failed"}
    losers = [failed, entry("ruined", "worse", 5), entry("backwards", "no evidence", -0.3)]
    assert leaders.rank(losers)["best"] is None
    ranked = leaders.rank([*losers, entry("weak", "better", 0.7), *(entry(name, "better", 2) for name in "ab")])
    assert [run["name"] for run in ranked["runs"]] == ["a", "b", "weak", "backwards", "ruined", "failed"]
    assert (ranked["best"], ranked["tied"]) == ("a", ["b"])
