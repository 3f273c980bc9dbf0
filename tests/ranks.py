"""Run jobs on real CPU ranks. A launch costs far more than a tiny job, so one launch runs many."""

import contextlib
import csv
import gc
import io
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
OFFLOAD = "deepspeed_stage_2_offload"
STRATEGIES = ["ddp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3", OFFLOAD, "fsdp2"]


def environment(**extra):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "startup")])
    return os.environ | loopback | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | extra


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


class Process:
    """A command in a session of its own, so that all it starts can be found and ended."""

    def __init__(self, command, **extra_environment):
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.popen = subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=environment(**extra_environment),
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def wait(self, seconds=240):
        """The exit code. Running out of time, or leaving a process behind, is a failure."""
        try:
            code = self.popen.wait(seconds)
            deadline = time.monotonic() + 15
            while self._alive() and time.monotonic() < deadline:
                time.sleep(0.2)
            assert not self._alive(), f"a process was left behind:\n{self.output}"
            return code
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"no end after {seconds} s:\n{self.output[-6000:]}") from None
        finally:
            self.kill()

    def _alive(self):
        import psutil

        for process in psutil.process_iter(["status"]):
            with contextlib.suppress(OSError):
                if os.getsid(process.pid) == self.popen.pid and process.info["status"] != psutil.STATUS_ZOMBIE:
                    return True
        return False

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)

    @property
    def output(self):
        self.log.seek(0)
        return self.log.read()


def launch(jobs, world_size, seconds=600):
    """Call each of `jobs` (name: picklable callable) on all ranks. Returns name: [each rank's result]."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "jobs").write_bytes(pickle.dumps(jobs))
        shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": str(world_size)}
        ranks = [Process(["-m", "tests.ranks", folder], LOCAL_RANK=str(r), **shared) for r in range(world_size)]
        try:
            deadline = time.monotonic() + seconds
            while None in (codes := [rank.popen.poll() for rank in ranks]) and not any(codes):
                assert time.monotonic() < deadline, "\n".join(["the ranks hang:", *(r.output[-3000:] for r in ranks)])
                time.sleep(0.2)
            assert not any(codes), "\n".join(rank.output[-5000:] for rank in ranks if rank.popen.returncode)
        finally:
            for rank in ranks:
                rank.kill()
        results = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(world_size)]
    return {name: [result[name] for result in results] for name in jobs}


class Run(NamedTuple):
    """What a command left behind."""

    root: Path
    printed: str
    error: str | None = None
    code: int = 0

    @property
    def folder(self):
        return max((self.root / "lightning_logs").iterdir(), key=lambda path: int(path.name[8:]))

    @property
    def weights(self):
        assert self.error is None, self.error
        (file,) = (self.folder / "model").glob("*.safetensors")
        return load_file(file)

    @property
    def logged(self):
        return read_metrics(self.folder / "metrics.csv")

    def series(self, name):
        return [value for (_, key), value in self.logged.items() if key == name]


def read_metrics(path):
    """{(step, name): value}, without what depends on the clock."""
    with open(path) as file:
        rows = list(csv.DictReader(file))
    cells = [
        ((int(row["step"]), name), float(text)) for row in rows for name, text in row.items() if "/" in name and text
    ]
    assert len(cells) == len(dict(cells)), "a step was logged twice"
    return {key: value for key, value in cells if key[1] != "train/tokens_per_second"}


def arguments(root, options, command="fit"):
    """Tiny jobs learn visibly with SGD, which does not hide a wrong gradient scale as AdamW does."""
    defaults = {
        "trainer.default_root_dir": root,
        "trainer.accelerator": "cpu",
        "trainer.devices": os.environ.get("WORLD_SIZE", 1),
        "trainer.enable_progress_bar": False,
        "model.optimizer": "torch.optim.SGD",
        "model.learning_rate": 0.05,
        "model.lr_scheduler": "constant",
        "report.prompts": 0,
        "report.max_rows": 2,
    }
    given = {key: value for key, value in (defaults | options).items() if value is not None}
    return [command, *(f"--{k}={v if isinstance(v, str | Path) else json.dumps(v)}" for k, v in given.items())]


def run(root, options, command="fit"):
    """The real command line, in this process."""
    return run_arguments(root, arguments(root, options, command))


def run_arguments(root, args):
    from lit_align._cli.commands import CLI
    from lit_align._cli.process import _mistake

    printed = io.StringIO()
    try:
        with patch.dict(os.environ), contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            CLI([str(argument) for argument in args])
    except SystemExit as stop:
        return Run(Path(root), printed.getvalue(), None, stop.code)
    except Exception as error:
        if _mistake(error) is None:
            raise
        return Run(Path(root), printed.getvalue(), str(_mistake(error)), 1)
    return Run(Path(root), printed.getvalue())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def callbacks(name, **init_args):
    return {"trainer.callbacks": [{"class_path": f"tests.mishaps.{name}", "init_args": init_args}]}


def assert_same(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got.weights, expected.weights, rtol=0, atol=tolerance)
    assert got.logged == pytest.approx(expected.logged, rel=1e-5, abs=1e-5)


if __name__ == "__main__":
    from tests.ranks import Run  # under the name that the tests can unpickle

    folder, results = Path(sys.argv[1]), {}
    for number, (name, job) in enumerate(pickle.loads((folder / "jobs").read_bytes()).items()):
        print("job", name, flush=True)
        gc.collect()
        gc.freeze()  # or the collections that a job forces would walk all that was ever imported
        try:
            with patch.dict(os.environ):  # Lightning removes WORLD_SIZE when a Trainer ends
                results[name] = job()
        except Exception:  # it fails its own test alone, unless the ranks have parted ways
            results[name] = Run(folder, "", traceback.format_exc()[-2500:], 1)
            (folder / f"failed{number}.{os.environ['LOCAL_RANK']}").touch()
            time.sleep(3)
            if len(list(folder.glob(f"failed{number}.*"))) < int(os.environ["WORLD_SIZE"]):
                raise
    (folder / os.environ["LOCAL_RANK"]).write_bytes(pickle.dumps(results))
    torch.distributed.barrier()
    os._exit(0)
