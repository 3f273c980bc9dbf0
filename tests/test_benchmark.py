"""The benchmark gives every contender the same work, and counts that work right. No time is asserted."""

import importlib
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lit_align._core.batch import Completion, Prompt, Row
from tests import tiny


@pytest.fixture
def scripts(monkeypatch):
    """The scripts, with contenders run in this process, and learning fast enough for other rows to show."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    main, run, work, table = (importlib.import_module(f"benchmark{part}") for part in ("", "_run", "_work", "_table"))
    monkeypatch.setattr(main, "in_a_process", lambda folder, device: run.main(folder))
    monkeypatch.setattr(main, "matmul_flops", lambda args: 1e9)
    monkeypatch.setattr(run, "LEARNING_RATE", 1e-3)
    with mock.patch.dict(os.environ):  # seeding sets variables
        yield SimpleNamespace(main=main.main, benchmark=main, work=work, table=table)


@pytest.fixture
def shared_prompts(tmp_path):
    rows = [row | {"prompt": f"question {i // 2}"} for i, row in enumerate(tiny.pairs(12))]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(tmp_path / "rows.jsonl")


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ("--loss kto --model random-tiny", ["ours", "trl", "trl-2"]),
        (
            "--loss dpo --model {llama} --data {rows} --group-by-prompt --cache-reference --gradient-checkpointing",
            ["ours", "trl", "trl-1", "trl-2"],
        ),
    ],
)
def test_both_sides_follow_the_same_losses(options, names, scripts, llama, shared_prompts, capsys):
    options = [word.format(llama=llama, rows=shared_prompts) for word in options.split()]
    assert not scripts.main(
        [*options, "--anchor", "0", "--quick", "--device", "cpu", "--precision", "32-true", "--json"]
    )
    report = json.loads(capsys.readouterr().out)
    assert list(report["contenders"]) == names
    ours, theirs = (report["contenders"][name]["rounds"][0] for name in ("ours", "trl"))
    assert len(ours["seconds"]) == len(theirs["seconds"]) == 2
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=2e-5)
    assert abs(ours["losses"][0] - ours["losses"][1]) > 2e-4
    assert report["ratios"]["same_settings"]["speed"] == pytest.approx(sum(theirs["seconds"]) / sum(ours["seconds"]))
    assert report["ratios"]["fastest"]["speed"] <= report["ratios"]["same_settings"]["speed"]


TINY = ["--model", "random-tiny", "--device", "cpu", "--precision", "32-true", "--quick", "--steps", "1"]
FIXED = ["--batch-size", "8", "--prompt-tokens", "11", "--completion-tokens", "20"]


def test_token_passes_are_counted_as_they_happen(scripts, capsys):
    names = ["ours", "ours-64", "trl"]
    assert not scripts.main([*TINY, *FIXED, "--contenders", *names, "--json"])
    results = json.loads(capsys.readouterr().out)["contenders"]
    ours, budget, theirs = (results[name]["passes_per_step"] for name in names)
    # A prompt's last token goes with its reply, whose last is not fed. Two partners are scored.
    assert ours == budget == 8 * 4 * (10 + 20) + 2 * 2 * 20
    assert theirs == 8 * 6 * (11 + 20)
    assert results["ours"]["ratios"]["same_settings"]["passes"] == theirs / ours


def test_results_are_written_as_they_come_and_need_no_trl(scripts, tmp_path, monkeypatch, capsys):
    path, seen, run = tmp_path / "figures.json", [], scripts.benchmark.in_a_process
    monkeypatch.setattr(scripts.benchmark, "find_spec", lambda name: name != "trl")
    monkeypatch.setattr(scripts.benchmark, "in_a_process", lambda *given: seen.append(path.exists()) or run(*given))
    assert scripts.main([*TINY, "--rounds", "2", "--json", str(path)])
    assert seen == [False, True] and len(json.loads(path.read_text())["contenders"]["ours"]["rounds"]) == 2
    assert "failed: TRL is not installed" in capsys.readouterr().out


def test_the_table_gathers_comparisons(scripts, llama, shared_prompts, tmp_path):
    files = ["--thumbs", shared_prompts, "--pairs", shared_prompts, "--output", str(tmp_path), "--tokenizer", llama]
    assert not scripts.table.main([*files, "--only", "lora", *TINY, "--batch-size", "1"])
    *_, line = (tmp_path / "table.md").read_text().splitlines()
    gain = json.loads((tmp_path / "lora.json").read_text())["ratios"]["fastest"]["speed"]
    assert line.startswith("| DPO on `pairs` with LoRA |") and f"| {gain:.2f}x |" in line
    for comparison in scripts.table.COMPARISONS.values():
        names = [*comparison.rows, *comparison.rivals.split()]
        args = scripts.benchmark.parse([*comparison.options.split(), "--data", "rows", "--contenders", *names])
        assert scripts.benchmark.micro_batches(args).keys() > comparison.rows.keys()


def test_the_timed_batches_are_the_typical_ones(scripts):
    def batch(*lengths):
        return [Row(Prompt(np.full(5, i)), Completion(np.arange(n), np.ones(n, bool))) for i, n in enumerate(lengths)]

    batches = [batch(5, 5), batch(50, 50), batch(1, 99), batch(30, 70), batch(70, 120)]
    assert scripts.work.typical_first(batches)[::4] == [3, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch-size 1", "trl cannot run kto at batch size 1"),
        ("--contenders trl-3", "trl-3 cannot run kto at batch size 8"),
        ("--data {rows} --steps 50", "fills 2 batches"),
    ],
)
def test_impossible_requests_are_explained(options, message, scripts, llama, shared_prompts):
    with pytest.raises(SystemExit, match=message):
        scripts.main(["--model", llama, *(word.format(rows=shared_prompts) for word in options.split())])


def test_useful_flops_against_torchs_counter(scripts, llama):
    model = tiny.model()
    model.set_attn_implementation("eager")

    def forward(prompt, completion):
        tokens = prompt + completion - 1
        with FlopCounterMode(display=False) as counter:
            model.lm_head(model.model(torch.ones(1, tokens, dtype=torch.long)).last_hidden_state[:, prompt - 1 :])
        masked = 4 * 2 * 32 * tokens * (tokens - 1) // 2  # eager attention computes the upper triangle too
        rotary = sum(counter.get_flop_counts().get("LlamaModel.rotary_emb", {}).values())
        return counter.get_total_flops() - masked - rotary

    prompt, completion, partner = forward(20, 0), forward(20, 7) - forward(20, 0), forward(20, 5) - forward(20, 0)
    row = {"prompt": [5] * 20, "completions": [[6] * 7], "partner": [7] * 5}
    assert scripts.work.useful_flops(llama, [[row, row]], cached=False) == 4 * prompt + 4 * completion + 2 * partner
    assert scripts.work.useful_flops(llama, [[row], [row]], cached=True) == 2 * (3 * prompt + 3 * completion + partner)
