"""A Hub that has bad days gives the right result, or a message with the cause."""

import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from huggingface_hub import constants
from werkzeug import Request, Response

from lit_align import AlignmentModule
from lit_align._models import hub
from tests import servers, tiny
from tests.ranks import run, run_arguments, write_rows

COMMIT = "a" * 40


class Hub:
    """Serves one folder as the model `team/model`. `faults` maps a file's name, or "*", to what happens instead."""

    def __init__(self, folder):
        self.folder, self.faults = folder, {}

    @Request.application
    def __call__(self, request):
        name, _, rest = request.path.strip("/").partition("/resolve/")
        revision, _, file = rest.partition("/")
        fault = self.faults.get(file) or self.faults.get("*")
        if fault == "silence":
            time.sleep(1)
        elif fault == "gated":
            return Response(status=401, headers={"X-Error-Code": "GatedRepo"})
        elif fault:
            return Response(status=fault, headers={"Retry-After": "3600"})
        if request.path.startswith("/api/"):
            return Response(status=404, headers={"X-Error-Code": "EntryNotFound"})
        if name != "team/model":
            return Response(status=401, headers={"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", COMMIT):
            return Response(status=404, headers={"X-Error-Code": "RevisionNotFound"})
        if not (self.folder / file).is_file():
            named = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return Response(status=404, headers={} if "processor" in file else named)  # a mirror names no cause
        content = (self.folder / file).read_bytes()
        return Response(content, headers={"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(content).hexdigest()})


@pytest.fixture
def served(llama, tmp_path, monkeypatch):
    stand_in = Hub(shutil.copytree(llama, tmp_path / "published"))
    (stand_in.folder / "preprocessor_config.json").write_text("{}")
    with servers.serving(stand_in) as address:
        settings = {"ENDPOINT": address, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "cache")}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        for name, value in {"PAUSES": (0,), "ANSWER_WITHIN": 0.3, "_cache_only": {}, "_missing": set()}.items():
            monkeypatch.setattr(hub, name, value)
        yield stand_in


@pytest.fixture
def job(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", tiny.thumbs(4, 4))
    return {"model.policy": "team/model", "data.train": rows, "trainer.max_steps": 1}


@pytest.mark.parametrize(
    ("faults", "options", "cause"),
    [
        ({"*": 503}, {}, "the Hugging Face Hub answered 503"),
        ({"*": 429}, {}, "too many requests"),
        ({"*": "silence"}, {}, "did not answer"),
        ({"*": "gated"}, {}, "is gated"),
        ({"preprocessor_config.json": 503}, {}, "Cannot get preprocessor_config.json"),
        ({}, {"model.model_kwargs": {"revision": "mian"}}, "has no revision 'mian'"),
        ({}, {"model.policy": "team/modle"}, "no public model on the Hub"),
    ],
)
def test_each_cause_is_named_before_step_1(served, job, tmp_path, faults, options, cause):
    served.faults = faults
    assert cause in run(tmp_path, job | options).error
    assert not list(tmp_path.glob("lightning_logs/*/metrics.csv"))


@pytest.mark.parametrize("fault", [503, 429, "silence"])
def test_a_cached_model_needs_no_hub(served, job, tmp_path, fault):
    first = run(tmp_path / "first", job)
    served.faults = {"*": fault}
    hub._cache_only.clear()
    with pytest.warns(UserWarning, match="The cached copy is used"):
        second = run(tmp_path / "second", job)
    assert second.error is None and "preprocessor_config.json" in os.listdir(second.folder / "model")
    assert sorted(os.listdir(second.folder / "model")) == sorted(os.listdir(first.folder / "model"))


def test_an_export_is_whole_though_the_hub_fails_after_the_start(served, tmp_path):
    module = AlignmentModule("team/model")
    module.prepare_data()
    module.configure_model()
    served.faults = {"*": 503}
    module.save_pretrained(tmp_path / "model")
    assert (tmp_path / "model/preprocessor_config.json").is_file()


def test_an_adapter_finds_its_base_from_any_folder(llama, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama, "base")
    adapter = run(tmp_path, job | {"model.policy": "base", "model.lora": {"r": 2}}).folder / "model"
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(tmp_path / "base")
    monkeypatch.chdir(adapter)
    for base, found in (("./base", True), ("../gone", False)):
        Path("adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": base}))
        merged = run_arguments(".", ["export", f"--model.policy={adapter}", "--merge", f"--output={tmp_path}/{found}"])
        assert merged.error is None if found else "base_model_name_or_path" in merged.error


def test_an_export_into_a_mounted_folder_leaves_its_parent_alone(llama, tmp_path):
    (volume := tmp_path / "volume").mkdir()
    changed = tmp_path.stat().st_mtime_ns
    assert run_arguments(".", ["export", f"--model.policy={llama}", "--dtype=float16", f"--output={volume}"]).code == 0
    assert tmp_path.stat().st_mtime_ns == changed
    assert {name for name in os.listdir(volume) if name.startswith(".")} == {".lit_align_export.json"}
