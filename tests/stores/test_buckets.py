"""A job on a machine that is gone afterwards: its data, checkpoints and results lie in a bucket."""

import hashlib
import io
import json
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from unittest.mock import patch

import datasets
import pytest
import s3fs
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from safetensors.torch import load

from lit_align import AlignmentModule, PreferenceDataModule, inspect
from lit_align._core.errors import UserError
from lit_align._data.files.locate import open_source
from lit_align._export.output_folder import weeks_of
from lit_align._lightning.run_folder import claim_version, logs_under
from lit_align.callbacks import Export
from tests import servers, single, tiny
from tests.ranks import (
    ROOT,
    Process,
    Ranks,
    arguments,
    callbacks,
    free_port,
    read_metrics,
    run,
    run_arguments,
    write_rows,
)

RUN = "lightning_logs/version_0"


@pytest.fixture(scope="module")
def store(llama, tmp_path_factory):
    with servers.s3() as store, patch.object(s3fs.S3FileSystem, "retries", 1):
        store.files.put(llama, "logs/llama", recursive=True)
        store.files.put_file(write_rows(tmp_path_factory.mktemp("rows") / "a", tiny.pairs(24)), "logs/week/1.jsonl")
        yield store


@pytest.fixture
def job(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.reset()
    sources = {"model.policy": "s3://logs/llama", "data.train": "s3://logs/week/*.jsonl"}
    return sources | {"model.loss": "DPO", "data.global_batch_size": 4, "save_every": 2, "ckpt_path": "last"}


def on_an_empty_disk(environment, root, options, command="fit"):
    """Each rank is a machine of its own, and keeps nothing."""
    from lit_align._models import load

    load._fetched.clear()
    with (
        tempfile.TemporaryDirectory() as disk,
        patch.object(datasets.config, "HF_DATASETS_CACHE", Path(disk)),
        patch.dict(os.environ, environment),
        patch.object(s3fs.S3FileSystem, "retries", 1),
    ):
        return run(root, options, command)


def weights_in(store, folder):
    return load(store.files.cat_file(f"{folder}/model.safetensors"))


def logged_in(store, root, tmp_path):
    store.files.get_file(f"{root}/{RUN}/metrics.csv", tmp_path / "metrics.csv")
    return read_metrics(tmp_path / "metrics.csv")


@pytest.fixture(scope="module")
def unbroken(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    rows = write_rows(folder / "rows.jsonl", tiny.pairs(24))
    return run(folder, {"model.policy": llama, "data.train": rows, "model.loss": "DPO", "data.global_batch_size": 4})


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_stage_2", "deepspeed_stage_3", "fsdp2"])
def test_a_stopped_run_resumes_on_empty_disks(store, job, unbroken, two_ranks, tmp_path, strategy):
    root, job = f"s3://logs/{strategy}", job | {"trainer.strategy": strategy}
    start = partial(on_an_empty_disk, store.environment, root)
    stopped = two_ranks.run(partial(start, job | callbacks("Terminate", step=1, ranks=[1])))
    assert [rank.code for rank in stopped] == [143, 143], stopped[0]
    assert f"{root}/{RUN}/checkpoints/latest-step=2.ckpt" in stopped[0].printed
    resumed = two_ranks.run(partial(start, job))[0]
    assert resumed.error is None and f"Report: {root}/{RUN}/report.html" in resumed.printed
    torch.testing.assert_close(weights_in(store, f"{root}/{RUN}/model"), unbroken.weights, rtol=0, atol=1e-5)
    assert logged_in(store, root, tmp_path) == pytest.approx(unbroken.logged, rel=1e-5, abs=1e-5)
    kept = [Path(name).name for name in store.files.ls(f"{root}/{RUN}/checkpoints") if name.endswith(".ckpt")]
    assert kept == ["latest-step=5.ckpt"]
    exported = run_arguments(".", ["export", f"--ckpt_path={root}/{RUN}/checkpoints/{kept[0]}", f"--output={root}/out"])
    assert exported.printed.endswith(f"Wrote the model to {root}/out\n")
    torch.testing.assert_close(weights_in(store, f"{root}/out"), unbroken.weights, rtol=0, atol=1e-5)
    assert os.listdir() == ["metrics.csv"]


@pytest.mark.parametrize("strategy", ["auto", "deepspeed_stage_2"])
def test_a_store_that_breaks_at_any_write_loses_nothing(store, job, llama, strategy, request):
    job |= {"trainer.strategy": strategy, "data.val_fraction": 0, "trainer.max_steps": 2, "save_every": 1}
    job |= {"model.policy": llama}
    request.addfinalizer((rank := Ranks(1)).close)

    def start(root, options):
        return rank.run(partial(on_an_empty_disk, store.environment, root, options))[0]

    assert start(f"s3://logs/whole-{strategy}", job).error is None
    expected, written = weights_in(store, f"logs/whole-{strategy}/{RUN}/model"), store.written
    # A sharded run differs from the plain one only in its checkpoints.
    numbers = [number for number, name in enumerate(written, 1) if strategy == "auto" or "step=2" in name]
    for number in numbers:
        root = f"s3://logs/{strategy}-{number}"
        store.reset(breaks_at=number, vanishes=strategy == "auto" and number % 2 == 0)
        broken, writes = start(root, job), len(store.written)
        store.reset()
        if broken.error is None:  # how often the logs are uploaded depends on timing, so a run may need fewer writes
            assert writes < number and store.files.exists(f"{root}/{RUN}/report.json"), (number, writes)
            continue
        assert broken.error.startswith("Cannot ") and "s3://logs/" in broken.error, (number, broken)
        assert "Report:" not in broken.printed and not store.files.exists(f"{root}/{RUN}/report.json")
        if store.files.exists(f"{root}/{RUN}/model/config.json"):
            torch.testing.assert_close(weights_in(store, f"{root}/{RUN}/model"), expected)
        if number % 5 == 1 or strategy != "auto":
            resumed = start(root, job)
            assert resumed.error is None and (strategy == "auto" or "after step" in resumed.printed), number
            torch.testing.assert_close(weights_in(store, f"{root}/{RUN}/model"), expected)


def test_two_machines_with_their_own_folders_stop_and_resume(store, job, unbroken, tmp_path):
    def on_two_nodes(root, options):
        port, nodes = free_port(), []
        for node in (0, 1):
            disk = Path(tempfile.mkdtemp(dir=tmp_path))
            launcher = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}", f"--master-port={port}"]
            fit = arguments(root or disk, options | {"trainer.num_nodes": 2, "trainer.strategy": "fsdp2"})
            command = [*launcher, "--master-addr=127.0.0.1", "-m", "lit_align", *fit]
            nodes.append(Process(command, HF_DATASETS_CACHE=str(disk), **store.environment))
        return [node.wait() for node in nodes], nodes[0].output

    codes, output = on_two_nodes("s3://logs/nodes", job | callbacks("Terminate", step=2, ranks=[0]))
    assert all(codes) and "after step 3" in output, output
    codes, output = on_two_nodes("s3://logs/nodes", job)
    assert codes == [0, 0], output
    torch.testing.assert_close(weights_in(store, f"logs/nodes/{RUN}/model"), unbroken.weights, rtol=0, atol=1e-5)


def with_a_folder_for_each_machine(root, options):
    machine = {"TORCHELASTIC_RUN_ID": "1", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    machine |= dict.fromkeys(["RANK", "GROUP_RANK"], os.environ["LOCAL_RANK"])
    with patch.dict(os.environ, machine), patch("lit_align._lightning.run_folder.SHARED_WITHIN", 0):
        return run(root / machine["RANK"], options | {"trainer.devices": 1, "trainer.num_nodes": 2})


def test_machines_that_share_no_disk_are_refused_a_local_root(llama, two_ranks, tmp_path):
    options = {"model.policy": llama, "data.train": write_rows(tmp_path / "rows.jsonl", tiny.thumbs(4, 4))}
    for rank in two_ranks.run(partial(with_a_folder_for_each_machine, tmp_path, options)):
        assert "do not share" in rank.error and "s3://" in rank.error


def test_a_slurm_job_of_one_task_uses_all_its_devices(llama, tmp_path):
    options = {"model.policy": llama, "data.train": write_rows(tmp_path / "rows.jsonl", tiny.thumbs(4, 4))}
    slurm = {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "weekly", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    process = Process(["-m", "lit_align", *arguments(tmp_path, options | {"trainer.devices": 2})], **slurm)
    assert process.wait() == 0, process.output
    assert json.loads((tmp_path / RUN / "report.json").read_text())["settings"]["run"]["devices"] == 2


def test_the_best_step_and_an_adapters_base_survive_the_machine(store, job, llama, tmp_path):
    reversed_rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pairs(8, seed=1)]
    job |= {"data.val": write_rows(tmp_path / "val.jsonl", reversed_rows), "keep_best": "val/loss", "val_every": 1}
    job |= {"model.lora": {"r": 2}}
    local = run(tmp_path / "local", job | {"model.policy": llama})
    assert on_an_empty_disk({}, "s3://logs/best", job | callbacks("Terminate", step=3, ranks=[0])).code == 143
    assert "is at step 1 of 6" in on_an_empty_disk({}, "s3://logs/best", job).printed
    adapter = f"s3://logs/best/{RUN}/model"
    torch.testing.assert_close(load(store.files.cat_file(f"{adapter}/adapter_model.safetensors")), local.weights)
    assert json.loads(store.files.cat_file(f"{adapter}/adapter_config.json"))["base_model_name_or_path"] == (
        "s3://logs/llama"
    )
    assert on_an_empty_disk({}, "s3://logs/next", job | {"model.policy": adapter, "trainer.max_steps": 1}).error is None


def test_a_job_stops_once_another_has_resumed_its_run(store, job, llama):
    def take_over(*_):
        store.files.pipe_file(f"logs/taken/{RUN}/.owner", b"another job")

    saving = [Export(), ModelCheckpoint(), LambdaCallback(on_train_start=take_over)]
    trainer = single.trainer(
        default_root_dir="s3://logs/taken", max_steps=1, callbacks=saving, enable_checkpointing=True
    )
    with pytest.raises(UserError, match="Another job has resumed s3://logs/taken"):
        trainer.fit(AlignmentModule(llama), PreferenceDataModule(tiny.thumbs(4, 4)))


def test_python_saves_to_a_bucket_and_reads_from_one(store, job, llama):
    module, data = AlignmentModule("s3://logs/llama"), PreferenceDataModule("s3://logs/week", batch_size=16)
    saving = [Export(), ModelCheckpoint(every_n_train_steps=1)]
    trainer = single.trainer(default_root_dir="s3://logs/py", max_steps=2, callbacks=saving, enable_checkpointing=True)
    trainer.fit(module, data)
    (checkpoint,) = store.files.ls("logs/py/checkpoints")
    stored = torch.load(io.BytesIO(store.files.cat_file(checkpoint)))
    assert stored["global_step"] == 2
    for folder in ("s3://logs/py/saved", "s3://logs/py/saved", "memory://saved"):
        module.save_pretrained(folder)
        loaded = AlignmentModule(folder)
        loaded.configure_model()
        torch.testing.assert_close(loaded.policy.state_dict(), module.policy.state_dict())


def test_a_source_is_what_the_bucket_holds_now(store, job, llama, tmp_path):
    def rows_in(source):
        data = PreferenceDataModule(source, val_fraction=0)
        inspect(AlignmentModule(llama), data)
        assert all(file.startswith(("s3://logs/now/", str(tmp_path))) for file in data.splits["train"].files)
        return len(data.splits["train"])

    def put(name, count, seed):
        store.files.put_file(write_rows(tmp_path / "rows.jsonl", tiny.thumbs(count, 1, seed)), f"logs/now/{name}")

    put("a.jsonl", 1, seed=0)
    put("b.jsonl", 2, seed=1)
    sources = ["s3://logs/now/", "s3://logs/now/*.jsonl", "s3://logs/now:train", "s3://logs/now/a.jsonl"]
    assert [rows_in(source) for source in sources] == [5, 5, 5, 2]
    put("a.jsonl", 3, seed=2)
    store.files.rm("logs/now/b.jsonl")
    assert [rows_in(source) for source in sources[1:]] == [4, 4, 4]
    assert (rows_in("s3://logs/now/a.jsonl[:2]"), rows_in(f"file://{tmp_path}/rows.jsonl")) == (2, 4)
    with pytest.raises(UserError, match="there is no file or folder 's3://logs/now/b.jsonl'"):
        rows_in("s3://logs/now/b.jsonl")


def test_every_output_goes_to_its_url_once(store, job, tmp_path):
    model = ["--model.policy=s3://logs/llama", "--data.train=s3://logs/week/1.jsonl[:8]"]
    commands = {
        "sampled.jsonl": ["sample", *model, "--n=1", "--max_new_tokens=2"],
        "rewards.jsonl": ["predict", *model, f"--trainer.default_root_dir=file://{tmp_path}/root"],
        "compared/report.json": ["compare", *model, "--model.reference=s3://logs/llama", "--report.prompts=0"],
    }
    for file, command in commands.items():
        command = [*command, f"--output=s3://logs/out/{file.partition('/')[0]}"]
        done = run_arguments(".", command)
        assert done.error is None and "s3://logs/out/" in done.printed and store.files.size(f"logs/out/{file}")
        assert "already exists" in run_arguments(".", command).error
    assert os.listdir() == ["root"]


@pytest.mark.parametrize(
    ("root", "message"),
    [
        ("s3://no-such-bucket/job", "Cannot write s3://no-such-bucket/job"),
        ("gs://bucket/job", "pip install gcsfs"),
        ("s4://bucket/job", "no known kind of storage"),
    ],
)
def test_a_root_that_cannot_be_written_is_found_before_any_weights_load(job, root, message):
    with patch("lit_align._models.load.load_model", side_effect=AssertionError):
        assert message in run(root, job).error


def test_a_report_counts_only_beside_the_weights_that_it_names(store, job):
    folder, job = f"logs/named/{RUN}", job | {"trainer.max_steps": 1}
    assert run("s3://logs/named", job).error is None
    judged = json.loads(store.files.cat_file(f"{folder}/report.json"))["models"]["sha256"]
    weights = store.files.cat_file(f"{folder}/model/model.safetensors")
    assert judged == {"model.safetensors": hashlib.sha256(weights).hexdigest()}
    store.files.copy("logs/llama/model.safetensors", f"{folder}/model/model.safetensors")  # another job's late upload
    store.reset()
    assert run("s3://logs/named", job).error is None
    assert store.files.cat_file(f"{folder}/model/model.safetensors") == weights
    assert [Path(name).name for name in store.written[-2:]] == ["config.json", "report.json"]


def test_an_export_can_be_repeated_after_a_failure_and_after_a_success(store, job, llama):
    def export(dtype):
        return run_arguments(".", ["export", f"--model.policy={llama}", f"--dtype={dtype}", "--output=s3://logs/again"])

    store.reset(breaks_at=5)
    assert "Cannot write" in export("float32").error and store.files.ls("logs/again")
    store.reset()
    assert "Wrote the model" in export("float32").printed
    assert "holds this model already" in export("float32").printed
    assert "holds another model" in export("bfloat16").error
    torch.testing.assert_close(weights_in(store, "logs/again"), weights_in(store, "logs/llama"))


def test_a_run_folder_is_claimed_with_plain_writes_by_one_job(store, job):
    root, app = logs_under("s3://logs/claims"), store.app

    def without_conditions(environ, start_response):
        assert "HTTP_IF_NONE_MATCH" not in environ
        return app(environ, start_response)

    with patch.object(store, "app", without_conditions), ThreadPoolExecutor(3) as jobs:
        assert len(set(jobs.map(claim_version, [root] * 3))) == 3


@pytest.mark.parametrize("status", ["200 OK", "401 Unauthorized", "404 Not Found", "429 Too Many Requests"])
def test_a_web_source_may_be_slow_and_its_failure_is_named(tmp_path, monkeypatch, status):
    def slow(environ, start_response):
        start_response(status, [])
        for row in tiny.pairs(6):
            time.sleep(0.1 * (status == "200 OK"))
            yield json.dumps(row).encode() + b"\n"

    monkeypatch.setattr("lit_align._core.remote.SILENCE", 0.5)
    with servers.serving(slow) as address:
        if status == "200 OK":
            assert len(open_source(f"{address}/log.jsonl?sig=hush", "train").paths[0].read_text().splitlines()) == 6
            return
        with pytest.raises(UserError, match="there is no file" if "404" in status else status) as error:
            open_source(f"{address}/log.jsonl?sig=hush", "train")
    assert "hush" not in str(error.value)


def test_a_sweep_keeps_its_runs_and_its_page_in_a_bucket(store, job):
    def in_this_process(command):
        return run_arguments(".", command).error

    settings = arguments(None, job | {"ckpt_path": None, "trainer.max_steps": 1})[1:]
    sweep = ["sweep", "--grid={model.learning_rate: [0.1]}", "--output=s3://logs/sweep", *settings]
    with patch("lit_align._sweep.jobs.launch", side_effect=in_this_process) as launch:
        for _ in range(2):
            assert "Page: s3://logs/sweep/sweep.html" in run_arguments(".", sweep).printed
    (stored,) = json.loads(store.files.cat_file("logs/sweep/sweep.json"))["runs"]
    assert launch.call_count == 1 and stored["folder"] == f"s3://logs/sweep/run_1/{RUN}"
    assert store.files.exists(f"{stored['folder']}/model/config.json")


def test_the_documented_script_runs_for_three_weeks(store, job, llama, tmp_path):
    """The shell hands each command to this process. The second week learns nothing, and the others skip the gate."""
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/unattended.md").read_text(), re.DOTALL)[1]
    script = (
        script.replace("s3://bucket", "s3://logs")
        .replace("/models/", f"{tmp_path}/")
        .replace("configs/", f"{ROOT}/configs/")
    )
    stand_ins = """lit-align() { echo "$*"; read -r code; return "$code"; }
        date() { command date -d "$MONDAY $2" "$3"; }\n"""
    tiny_job = arguments(None, {"trainer.strategy": "auto", "trainer.val_check_interval": 1.0, "val_every": 1})[1:]
    tiny_job += ["--report.prompts=8", "--report.max_new_tokens=4"]
    shutil.copytree(llama, tmp_path / "base")
    (tmp_path / "current").symlink_to("base")

    def on_monday(day, *more):
        environment = os.environ | {"MONDAY": day}
        with Popen(["bash", "-c", stand_ins + script], stdin=PIPE, stdout=PIPE, text=True, env=environment) as shell:
            for command in map(str.split, shell.stdout):
                done = run_arguments(".", [*command, *tiny_job, *more] if command[0] == "fit" else command)
                assert done.error is None
                print(done.code or 0, file=shell.stdin, flush=True)
        return shell.returncode, os.readlink(tmp_path / "current")

    for week in (1, 2, 3):
        rows = write_rows(tmp_path / "rows.jsonl", tiny.thumbs(12, 12, seed=week))
        store.files.put_file(rows, f"logs/logs/2027-0{week}/a.jsonl")
    assert on_monday("2027-01-11") == (0, "2027-01")
    (tmp_path / "current").unlink()  # as if the job had been stopped after its export
    (tmp_path / "current").symlink_to("base")
    assert on_monday("2027-01-11") == on_monday("2027-01-11") == (0, "2027-01")
    assert on_monday("2027-01-18", "--report.require=better", "--model.learning_rate=1e-30") == (3, "2027-01")
    assert on_monday("2027-01-25") == (0, "2027-03")
    report = json.loads(store.files.cat_file(f"logs/jobs/2027-03/{RUN}/report.json"))
    assert report["models"]["before"] == str(tmp_path / "2027-01")
    shipped = hashlib.sha256((tmp_path / "current/model.safetensors").read_bytes()).hexdigest()
    assert report["models"]["sha256"] == {"model.safetensors": shipped}
    assert f"verdict is **{report['verdict']}**" in (tmp_path / "current/README.md").read_text()
    assert weeks_of(tmp_path / "current", {}) == report["weeks"] != {}
