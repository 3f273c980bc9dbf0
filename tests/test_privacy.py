"""No secret reaches a file or the terminal, and the text of private data stays private."""

import pickle
import shutil
import stat
from pathlib import Path

import pytest
import torch

from lit_align import AlignmentModule, PreferenceDataModule
from lit_align._core.disk import cache_folder
from lit_align._core.secrets import without_secrets
from tests import tiny
from tests.ranks import run, run_arguments, write_rows
from tests.single import trainer


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (
            {"model_kwargs": {"token": "S", "proxies": {"https": "p"}, "revision": "a"}},
            {"model_kwargs": {"revision": "a"}},
        ),
        ({"logger": [{"init_args": {"api_key": "S", "rest_api_key": "S"}}]}, {"logger": [{"init_args": {}}]}),
        ({"model.model_kwargs.token": "S", "model.loss.per_token": True}, {"model.loss.per_token": True}),
        (
            {"tracking_uri": "https://ann:S@localhost/a?b=1&X-Amz-Signature=S"},
            {"tracking_uri": "https://localhost/a?b=1"},
        ),
        ({"train": {"auth": "https://S@localhost/a.csv"}}, {"train": {"auth": "https://localhost/a.csv"}}),
    ],
)
def test_secrets_are_left_out(given, written):
    assert without_secrets(given) == written


def test_what_only_looks_like_a_secret_stays():
    settings = {"max_tokens": 9, "eos_token": "</s>", "mix": {"secrets": 1}, "val": "abfs://logs@team/a.jsonl"}
    assert without_secrets(settings) == settings


def test_a_run_writes_no_secret_and_closes_its_cache(llama, tmp_path):
    secrets = {"token": "hf_hunter2", "proxies": {"https": "http://ann:hunter2@127.0.0.1:9"}}
    data = write_rows(tmp_path / "pairs.jsonl", tiny.pairs(20, seed=77))
    options = {"model.policy": llama, "model.model_kwargs": secrets, "data.train": data, "trainer.max_steps": 1}
    result = run(tmp_path, options)
    assert result.error is None and "hunter2" not in result.printed
    files = [path for path in result.folder.rglob("*") if path.is_file()]
    assert {"config.yaml", "report.json", "README.md"} <= {path.name for path in files}
    assert [path.name for path in files if b"hunter2" in path.read_bytes()] == []
    assert stat.S_IMODE(cache_folder("data").stat().st_mode) == 0o700


class Planted:
    """An object that leaves a file behind when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    "file", ["zero2/*optim_states.pt", "zero2/*model_states.pt", "fsdp2/meta.pt", "fsdp2/.metadata"]
)
def test_a_sharded_checkpoint_runs_no_code(file, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "released" / "format_1", tmp_path / "copy"))
    name, pattern = file.split("/")
    target, planted = min(Path(name).rglob(pattern)), Planted(tmp_path / "ran")
    if pattern == ".metadata":
        target.write_bytes(pickle.dumps(planted))
    else:
        torch.save(torch.load(target, weights_only=False) | {"extra": planted}, target)
    flags = ["--ckpt_path", "last", "--trainer.default_root_dir", name, "--output", "out"]
    assert "could run code" in run_arguments(tmp_path, ["export", *flags]).error
    assert not planted.path.exists()


def test_a_checkpoint_cannot_grant_trust(llama, tmp_path):
    fitted = trainer(max_steps=1)
    fitted.fit(AlignmentModule(llama), PreferenceDataModule(tiny.thumbs(2, 2), val_fraction=0))
    fitted.save_checkpoint(path := tmp_path / "a.ckpt")
    stored = torch.load(path)
    stored["hyper_parameters"]["model_kwargs"] = {"trust_remote_code": True}
    torch.save(stored, path)
    assert not AlignmentModule.load_from_checkpoint(path).hparams["model_kwargs"].get("trust_remote_code")
