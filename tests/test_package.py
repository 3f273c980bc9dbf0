"""The package as a stranger gets it: its version, and its configs from any folder."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import lit_align
from lit_align._cli.parser import parse
from lit_align._core.errors import UserError
from tests.ranks import ROOT


def test_the_version_is_the_changelogs_newest():
    assert re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == lit_align.__version__
    printed = subprocess.check_output([sys.executable, "-m", "lit_align", "--version"], text=True, timeout=60)
    assert printed.strip() == f"lit-align {lit_align.__version__}"


def test_a_shipped_config_is_found_from_any_folder_and_a_local_file_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kto_zero2").mkdir()
    for arguments in (["--config", "kto_zero2"], ["--config=configs/kto_zero2.yaml"], ["-c", "kto_zero2.yaml"]):
        assert parse("fit", arguments).trainer.strategy == "deepspeed_stage_2"
    assert parse("fit", ["--config", "zephyr_dpo"]).model.loss.class_path.endswith("DPO")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/kto_zero2.yaml").write_text("model: {policy: mine}")
    assert parse("fit", ["--config", "configs/kto_zero2.yaml"]).model.policy == "mine"
    with pytest.raises(UserError, match="Did you mean kto_zero3"):
        parse("fit", ["--config", "kto_zerro3"])


def test_the_wheel_holds_every_file_of_the_package_and_the_configs(tmp_path):
    for name in ("lit_align", "configs"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {file.relative_to(tmp_path).as_posix() for file in tmp_path.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = (tmp_path / "dist").glob(f"lit_align-{lit_align.__version__}-*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("lit_align/")}
    assert packed == {re.sub("^configs/", "lit_align/configs/", name) for name in wanted}
