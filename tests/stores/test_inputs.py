"""Each input is changed in turn against each store, which must be rebuilt or refused exactly when it rests on it."""

import json
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file

from lit_align._data.tokens.build import Builder
from lit_align._generation import sampling
from lit_align._reference.frozen_model import FrozenModel
from lit_align._sweep import jobs
from tests import tiny
from tests.ranks import arguments, run, run_arguments, write_rows

OPTIONS = {
    "model.policy": "policy",
    "model.reference": "reference",
    "model.chat_template": "template.jinja",
    "model.loss": "DPO",
    "data.train": "rows.jsonl",
    "data.val_fraction": 0.3,
    "data.transform": "own_transform.rewrite",
    "trainer.max_steps": 1,
}
FILES = {
    "template.jinja": tiny.CHATML,
    "own_helper.py": "PREFIX = 'a '\n",
    "own_transform.py": "def rewrite(row):\n    import own_helper\n\n"
    "    return row | {'prompt': own_helper.PREFIX + row['prompt']}\n",
    "own_judge.py": "def score(prompts, replies):\n    return [1.0] * len(replies)\n",
}


def edit(name, old, new):
    Path(name).write_text(Path(name).read_text().replace(old, new))


def nudge(folder):
    weights = load_file(f"{folder}/model.safetensors")
    save_file({name: value * 1.01 for name, value in weights.items()}, f"{folder}/model.safetensors", {"format": "pt"})


CHANGES = {
    "nothing": lambda: write_rows(Path("rows.jsonl"), tiny.pairs(12)) and None,
    "data": lambda: write_rows(Path("rows.jsonl"), tiny.pairs(12, seed=1)) and None,
    "transform": lambda: edit("own_helper.py", "a ", "the "),
    "template": lambda: edit("template.jinja", "{{ m.role }}", "{{ m.role }}:"),
    "policy": lambda: nudge("policy"),
    "reference": lambda: nudge("reference"),
    "judge": lambda: edit("own_judge.py", "1.0", "22.0"),
    "loss": lambda: {"model.loss.beta": 0.5},
}


def calls_of(owner, name, job):
    with patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        result = job()
    assert result.error is None, result.error
    return spy.call_count


def tokens(changed, again):
    return calls_of(Builder, "build", lambda: run("run", OPTIONS | changed, "inspect")) > 0


def reference_scores(changed, again):
    options = OPTIONS | changed | {"model.cache_reference": True}
    return calls_of(FrozenModel, "logps", lambda: run("run", options, "validate")) > 0


def checkpoint(changed, again):
    return bool(run("run", OPTIONS | changed | {"ckpt_path": "last", "trainer.max_steps": 1 + again}).error)


def sampled_replies(changed, again):
    options = OPTIONS | changed | {"output": "out.jsonl", "n": 1, "max_new_tokens": 2, "judge": "own_judge.score"}
    if not again:
        with patch("lit_align._generation.sample._write", side_effect=SystemExit(1)):
            return run("run", options, "sample").code == 1
    generated = calls_of(sampling, "generate", lambda: run("run", options, "sample"))
    (score,) = {score for line in Path("out.jsonl").read_text().splitlines() for score in json.loads(line)["scores"]}
    assert str(score) in Path("own_judge.py").read_text()
    return generated > 0


def sweep(changed, again):
    options = OPTIONS | changed | {"report.judge": "own_judge.score", "report.prompts": 1, "report.max_new_tokens": 1}
    options |= {"grid": {"model.learning_rate": [0.01]}, "output": "sweep", "trainer.default_root_dir": None}
    with patch.object(jobs, "launch", lambda command: run_arguments(".", command).error):
        return bool(run_arguments(".", arguments(".", options, "sweep")).error)


RESTS_ON = {
    tokens: "data transform template",
    reference_scores: "data transform template reference",
    checkpoint: "data transform template policy reference",
    sampled_replies: "data transform template policy",
    sweep: "data transform template policy reference judge loss",
}


def forget_own_modules():
    for name in ("own_helper", "own_transform", "own_judge"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("store", RESTS_ON, ids=lambda store: store.__name__)
def test_a_store_goes_stale_exactly_with_its_inputs(store, llama, tmp_path, monkeypatch):
    work = tmp_path / "work"
    for name in ("policy", "reference"):
        shutil.copytree(llama, work / name)
    for name, text in FILES.items():
        (work / name).write_text(text)
    write_rows(work / "rows.jsonl", tiny.pairs(12))
    monkeypatch.chdir(work)
    monkeypatch.syspath_prepend(work)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", work / "cache")
    forget_own_modules()
    store({}, again=False)
    shutil.copytree(work, tmp_path / "filled")
    stale = []
    for name, change in CHANGES.items():
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(work)
        monkeypatch.chdir(shutil.copytree(tmp_path / "filled", work))
        forget_own_modules()
        if store(change() or {}, again=True):
            stale.append(name)
    assert stale == RESTS_ON[store].split()
