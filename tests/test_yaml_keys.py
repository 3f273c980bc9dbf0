"""No key of a config is lost behind another."""

import pytest

from lit_align._cli.configs import refuse_repeated
from lit_align._core.errors import UserError
from tests.ranks import ROOT


@pytest.mark.parametrize(("first", "second"), [("1.1", "1.10"), ("8", "010"), ("yes", "on"), ("web", "web")])
def test_names_that_yaml_makes_equal_are_refused(tmp_path, first, second):
    sets = f"{{{first}: a.jsonl, {second}: b.jsonl}}"
    (tmp_path / "job.yaml").write_text(f"data:\n  train: {sets}\n")
    for arguments in ([f"--data.train={sets}"], ["--data.train", sets], ["--config", str(tmp_path / "job.yaml")]):
        with pytest.raises(UserError, match=second):
            refuse_repeated(["fit", *arguments])


def test_other_arguments_pass():
    configs = [f"--config={path}" for path in (ROOT / "configs").rglob("*.yaml")]
    arguments = ['{"1.1": a, "1.10": b, 2024: c}', "{{ messages[0].content }}", "{a: &x {b: 1}, c: {<<: *x, b: 2}}"]
    assert refuse_repeated([*configs, *arguments]) is None
