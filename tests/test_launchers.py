"""The docs' ways to start a job on a cluster give the documented exit codes."""

import re
import subprocess

import pytest

from tests import tiny
from tests.ranks import ROOT, Process, arguments, callbacks, free_port, write_rows


@pytest.mark.parametrize(("code", "then"), [(0, "lit-align export"), (143, "scontrol requeue"), (3, ""), (1, "")])
def test_the_slurm_script_passes_the_code_on(code, then):
    page = (ROOT / "docs/unattended.md").read_text().partition("## SLURM")[2]
    script = re.search(r"```bash\n(.*?)```", page, re.DOTALL)[1]
    stand_ins = (
        f"srun() {{ return {code}; }}; scontrol() {{ echo scontrol $1; }}; lit-align() {{ echo lit-align $1; }}\n"
    )
    done = subprocess.run(["bash", "-c", stand_ins + script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout.strip()) == (code, then)


def test_two_machines_with_no_launcher_give_the_codes_of_one(llama, tmp_path):
    def on_two_machines(options):
        command = ["-m", "lit_align", *arguments(tmp_path, options)]
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        first, second = (Process(command, NODE_RANK=node, **meeting) for node in "01")
        try:
            return [first.wait(), second.wait()], first.output + second.output
        finally:
            second.kill()

    job = {"model.policy": llama, "data.train": write_rows(tmp_path / "rows.jsonl", tiny.thumbs(16, 16))}
    job |= {"trainer.num_nodes": 2, "trainer.strategy": "ddp", "trainer.max_steps": 3, "trainer.precision": None}
    job |= {"ckpt_path": "last", "report.require": "better"}
    codes, output = on_two_machines(job | callbacks("Terminate", step=1, ranks=[1]))
    assert codes == [143, 143], output
    codes, output = on_two_machines(job)
    assert codes == [3, 0] and output.count("trainer.precision is not set") == 1, output
