"""The benchmark gives every contender the same work, and counts that work right. No time is asserted."""

import importlib
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests import tiny


@pytest.fixture
def scripts(monkeypatch):
    """The scripts, with contenders run in this process, and learning fast enough for other rows to show."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    main, run, work = (importlib.import_module(f"benchmark{part}") for part in ("", "_run", "_work"))

    def in_process(command, **_):
        run.main(Path(command[-1]))
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr(main, "subprocess", mock.Mock(run=in_process))
    monkeypatch.setattr(main, "matmul_flops", lambda args: 1e9)
    monkeypatch.setattr(run, "LEARNING_RATE", 1e-3)
    with mock.patch.dict(os.environ):  # seeding sets variables
        yield SimpleNamespace(main=main.main, work=work)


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
        [*options, "--quick", "--device", "cpu", "--precision", "32-true", "--warmup", "1", "--json"]
    )
    report = json.loads(capsys.readouterr().out)
    assert list(report["contenders"]) == names
    ours, theirs = (report["contenders"][name]["rounds"][0] for name in ("ours", "trl"))
    assert len(ours["seconds"]) == len(theirs["seconds"]) == 2
    assert ours["losses"] == pytest.approx(theirs["losses"], abs=2e-5)
    assert abs(ours["losses"][0] - ours["losses"][1]) > 2e-4
    assert report["ratios"]["same_settings"]["speed"] == pytest.approx(sum(theirs["seconds"]) / sum(ours["seconds"]))
    assert report["ratios"]["fastest"]["speed"] <= report["ratios"]["same_settings"]["speed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch-size 1", "trl cannot run kto at batch size 1"),
        ("--contenders trl-3", "trl-3 cannot run kto at batch size 8"),
        ("--data {rows} --steps 50", "fills 3 batches"),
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
