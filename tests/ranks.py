"""Run jobs on real CPU ranks. A process costs far more than a tiny job, so one runs many."""

import contextlib
import csv
import gc
import io
import json
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing import forkserver
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
OFFLOAD = "deepspeed_stage_2_offload"
STRATEGIES = ["ddp", "deepspeed_stage_1", "deepspeed_stage_2", "deepspeed_stage_3", OFFLOAD, "fsdp2"]
# By default ZeRO-3 keeps small parameters whole, and a tiny model has no others.
ZERO_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 20_000}}
LAUNCHERS = {"RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_PORT"}


def environment(**extra):
    loopback = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    paths = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "startup")])
    # A library that ran in this process may have left these, and a command would then wait for ranks that never start.
    ours = {name: value for name, value in os.environ.items() if name not in LAUNCHERS}
    return ours | loopback | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1"} | extra


SERVER_ENVIRONMENT = environment()  # before any test changes it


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


class Rank:
    """One process that runs jobs. It is forked from a server that has done the imports, which take seconds."""

    def __init__(self, **extra_environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.preloaded"])
        with patch.dict(os.environ, SERVER_ENVIRONMENT, clear=True):
            forkserver.ensure_running()
        self.log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        theirs, self.folders = context.Pipe(duplex=False)
        self.process = context.Process(target=serve, args=(theirs, self.log.name, environment(**extra_environment)))
        self.process.start()
        theirs.close()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()  # it may not have its own session yet
        self.process.join()
        self.folders.close()

    @property
    def output(self):
        return Path(self.log.name).read_text(errors="replace")


def serve(folders, log, variables):
    """A rank's life: run the job in each folder that it is sent, and put the result there."""
    from lightning.pytorch.utilities import rank_zero_only

    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.clear()
    os.environ.update(variables)
    rank = rank_zero_only.rank = int(os.environ["LOCAL_RANK"])  # Lightning reads it when it is imported
    while True:
        folder = Path(folders.recv())
        job = pickle.loads((folder / "job").read_bytes())
        print("job", job, flush=True)
        gc.collect()
        gc.freeze()  # or the collections that a job forces would walk all that was ever imported
        try:
            with patch.dict(os.environ):  # Lightning removes WORLD_SIZE when a Trainer ends
                result = job()
        except Exception:  # it fails its own test alone, unless the ranks have parted ways
            result = Run(folder, "", traceback.format_exc()[-2500:], 1)
            (folder / f"failed{rank}").touch()
            time.sleep(3)
            if len(list(folder.glob("failed*"))) < int(os.environ["WORLD_SIZE"]):
                raise
        (folder / f"partial{rank}").write_bytes(pickle.dumps(result))
        (folder / f"partial{rank}").rename(folder / f"result{rank}")


class Ranks:
    """Processes that start with the first job and wait for more. After a crash or a hang, new ones start."""

    def __init__(self, world_size):
        self.world_size, self.ranks = world_size, []

    def run(self, job, seconds=120):
        """Call `job`, a picklable callable, on all ranks. Returns each rank's result."""
        if not self.ranks:
            shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": str(self.world_size)}
            self.ranks = [Rank(LOCAL_RANK=str(rank), **shared) for rank in range(self.world_size)]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "job").write_bytes(pickle.dumps(job))
            results = [Path(folder, f"result{rank}") for rank in range(self.world_size)]
            try:
                for rank in self.ranks:
                    rank.folders.send(folder)
                self._wait_for(results, time.monotonic() + seconds)
            except BaseException:
                self.close()
                raise
            return [pickle.loads(path.read_bytes()) for path in results]

    def _wait_for(self, results, deadline):
        while not all(path.exists() for path in results):
            ended = [rank for rank in self.ranks if not rank.process.is_alive()]
            assert not ended, "\n".join(rank.output[-5000:] for rank in ended)
            assert time.monotonic() < deadline, "\n".join(
                ["the ranks hang:", *(rank.output[-3000:] for rank in self.ranks)]
            )
            time.sleep(0.02)

    def close(self):
        for rank in self.ranks:
            rank.kill()
        self.ranks = []


class Jobs:
    """Named jobs that tests share. Each runs once, when a test first looks it up, so no other job is paid for."""

    def __init__(self, ranks):
        self.ranks, self.added, self.results = ranks, {}, {}

    def add(self, name, job, *, after=None, here=False):
        """`after` names a job that has to run first. With `here`, the job runs in this process, not on the ranks."""
        assert name not in self.added, name
        self.added[name] = job, after, here

    def by_rank(self, name):
        """Each rank's result."""
        if name not in self.results:
            job, after, here = self.added[name]
            if after is not None:
                self.by_rank(after)
            self.results[name] = [job()] if here else self.ranks.run(job)
        return self.results[name]

    def __getitem__(self, name):
        """Rank 0's result."""
        return self.by_rank(name)[0]


def launch(jobs, world_size, seconds=600):
    """Call each of `jobs` (name: picklable callable) on all ranks. Returns name: [each rank's result]."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(Ranks(world_size)) as ranks:
        return {name: ranks.run(job, deadline - time.monotonic()) for name, job in jobs.items()}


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
        "report.require": "none",
    }
    given = {key: value for key, value in (defaults | options).items() if value is not None}
    if given.get("trainer.strategy") == "deepspeed_stage_3":
        given["trainer.strategy"] = {"class_path": "lit_align.strategies.DeepSpeed", "init_args": {"config": ZERO_3}}
    return [command, *(f"--{k}={v if isinstance(v, str | Path) else json.dumps(v)}" for k, v in given.items())]


def run(root, options, command="fit"):
    """The real command line, in this process."""
    return run_arguments(root, arguments(root, options, command))


def run_arguments(root, args):
    from lit_align._cli import commands
    from lit_align._cli.process import mistake_in

    printed = io.StringIO()
    try:
        with patch.dict(os.environ), contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            commands.run([str(argument) for argument in args])
    except SystemExit as stop:
        return Run(Path(root), printed.getvalue(), None, stop.code)
    except Exception as error:
        if mistake_in(error) is None:
            raise
        return Run(Path(root), printed.getvalue(), str(mistake_in(error)), 1)
    return Run(Path(root), printed.getvalue())


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def callbacks(name, **init_args):
    return {"trainer.callbacks": [{"class_path": f"tests.mishaps.{name}", "init_args": init_args}]}


def assert_same(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got.weights, expected.weights, rtol=0, atol=tolerance)
    assert got.logged.keys() == expected.logged.keys(), got.logged.keys() ^ expected.logged.keys()
    torch.testing.assert_close(got.logged, expected.logged, rtol=1e-5, atol=1e-5)
