"""The logic of `scripts/gpu.sh`, with stand-ins for Python and `timeout` that note how they were called."""

import importlib
import os
import subprocess

import pytest

from tests import test_gpu
from tests.ranks import ROOT

PYTHON = """#!/usr/bin/env bash
[ "$1" = -c ] && [ -n "$3" ] && { [[ " $MISSING " != *" $3 "* ]]; exit; }
[ "$1" = -c ] && { echo "A card"; exit ${NO_GPU:-0}; }
cat "$OUT/summary.txt"
case "$*" in *"${FAILS:-none}") exit 1 ;; *"${HANGS:-none}") exec sleep 60 ;; esac
"""
TIMEOUT = """#!/usr/bin/env bash
(IFS=$'\\t'; echo "$*") >> "$OUT/calls"
PATH=${PATH#*:} exec timeout 3 "${@:4}"
"""


@pytest.fixture
def script(tmp_path):
    for name, text in {"python": PYTHON, "timeout": TIMEOUT}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    out = tmp_path / "results here"
    variables = {"PYTHON": str(tmp_path / "python"), "OUT": str(out), "PATH": f"{tmp_path}:{os.environ['PATH']}"}

    def call(*arguments, **more):
        command = [ROOT / "scripts/gpu.sh", *arguments]
        return subprocess.run(
            command, env=os.environ | variables | more, capture_output=True, text=True, timeout=60
        ), out

    return call


def test_a_part_that_fails_or_hangs_costs_no_other_its_turn(script):
    done, out = script(FAILS="not verdict", HANGS="zero2")
    outcomes = dict(line.split()[:2] for line in (out / "summary.txt").read_text().splitlines()[1:])
    assert done.returncode == 1
    assert outcomes.pop("kernels:") == "failed," and outcomes.pop("zero2:") == "ran"
    assert outcomes == dict.fromkeys(["verdict:", "runs:", "zero3:", "fsdp2:", "benchmark:"], "passed")
    assert "fsdp2: passed" in (out / "benchmark.log").read_text(), "results are written before the next part starts"


def test_the_parts_cover_every_run_within_eight_minutes(script, monkeypatch):
    done, out = script("--steps", "7")
    *checks, benchmark = calls = [line.split("\t") for line in (out / "calls").read_text().splitlines()]
    assert done.returncode == 0 and sum(int(call[1]) + int(call[2]) for call in calls) < 8 * 60 - 10
    assert {call[-1] for call in checks[3:]} == {name for name in test_gpu.RUNS if "sharded" in name}
    monkeypatch.syspath_prepend(ROOT / "scripts")
    args = importlib.import_module("benchmark").parse(benchmark[5:])
    assert args.steps == 7 and args.json == str(out / "benchmark.json")


def test_without_a_gpu_it_says_so(script):
    done, out = script(NO_GPU="1")
    assert done.returncode == 1 and "There is no GPU" in done.stderr and not out.exists()


def test_it_names_what_is_missing_and_runs_the_rest(script):
    done, out = script(MISSING="trl deepspeed")
    summary, calls = (out / "summary.txt").read_text(), (out / "calls").read_text()
    assert done.returncode == 0 and "trl is not installed" in summary and "deepspeed is not installed" in summary
    assert "sharded_fsdp2" in calls and "sharded_zero" not in calls and "trl" not in calls.splitlines()[-1]
