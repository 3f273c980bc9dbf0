"""The examples in the docs run, and their links lead somewhere."""

import json
import re
import runpy
import shlex
import subprocess
import sys
from unittest.mock import patch

import pytest
from lightning.pytorch.cli import LightningCLI

from scripts import reference
from tests import tiny
from tests.ranks import ROOT, Process, run_arguments, write_rows


def test_the_embedding_examples_run(llama, tmp_path):
    start, *examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)
    examples = [code for code in examples if "LightningCLI" not in code]
    start = f"import os\nos.chdir({str(tmp_path)!r})\n" + start.replace("HuggingFaceTB/SmolLM2-135M-Instruct", llama)
    # Lightning starts the second rank by running the script again, so that example gets a script of its own.
    for two_ranks in (False, True):
        script = tmp_path / "example.py"
        script.write_text(start + "".join(code for code in examples if ("devices=2" in code) == two_ranks))
        process = Process([script])
        assert process.wait() == 0, process.output
    for path in ("aligned/model.safetensors", "hosted/model.safetensors", "lightning_logs/version_0/report.html"):
        assert (tmp_path / path).exists()


def test_a_users_own_lightning_cli_runs_our_config_with_a_subclass(llama, tmp_path, monkeypatch):
    page = (ROOT / "docs/embedding.md").read_text().partition("## Your own LightningCLI")[2]
    script, command = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    (tmp_path / "train.py").write_text(script.replace("Report()", "Report(prompts=2, max_new_tokens=2)"))
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    rows = write_rows(tmp_path / "rows.jsonl", tiny.thumbs(12, 12))
    small = [f"--model.policy={llama}", f"--data.train={rows}", "--trainer.max_steps=1"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [*shlex.split(command)[1:], *small])
    made = []
    monkeypatch.setattr(LightningCLI, "after_instantiate_classes", lambda cli: made.append(cli))
    with patch.dict("os.environ"):
        runpy.run_path("train.py", run_name="__main__")
    assert made[0].trainer.callback_metrics["train/loss"] == pytest.approx(2 * 0.5)  # KTO starts at one half
    assert (tmp_path / "lightning_logs/version_0/report.json").is_file()


def test_the_tutorial_runs(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ["--model.policy", llama, "--trainer.max_steps=2", "--report.prompts=4", "--report.max_new_tokens=4"]
    for language, code in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        if language == "python":
            exec(code, {})
        elif language == "yaml":
            (tmp_path / "job.yaml").write_text(code)
        else:
            _, command, *arguments = shlex.split(code.replace("\\\n", ""))
            assert run_arguments(tmp_path, [command, *arguments[:2], *small, *arguments[2:]]).error is None
    report = json.loads((tmp_path / "week2/lightning_logs/version_0/report.json").read_text())
    assert report["models"]["before"] == "week1/lightning_logs/version_0/model"
    assert report["data"]["train"]["rows"] + report["data"]["val"]["rows"] == 220


def test_links_lead_to_files_and_headings():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                    page.name,
                    heading,
                )


def test_the_reference_is_up_to_date():
    for name, text in reference.pages().items():
        assert (ROOT / "docs" / name).read_text() == text, "Run: python -m scripts.reference"


def test_the_site_builds_and_lists_every_page(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
