"""The examples in the docs run, and their links lead somewhere."""

import re

from tests.ranks import ROOT, Process


def test_the_embedding_examples_run(llama, tmp_path):
    start, *examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/embedding.md").read_text(), re.DOTALL)
    start = f"import os\nos.chdir({str(tmp_path)!r})\n" + start.replace("HuggingFaceTB/SmolLM2-135M-Instruct", llama)
    # Lightning starts the second rank by running the script again, so that example gets a script of its own.
    for two_ranks in (False, True):
        script = tmp_path / "example.py"
        script.write_text(start + "".join(code for code in examples if ("devices=2" in code) == two_ranks))
        process = Process([script])
        assert process.wait() == 0, process.output
    for path in ("aligned/model.safetensors", "hosted/model.safetensors", "lightning_logs/version_0/report.html"):
        assert (tmp_path / path).exists()


def test_links_lead_to_files_and_headings():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if heading:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], (
                    page.name,
                    heading,
                )
