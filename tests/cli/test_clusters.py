"""Several ranks, job arrays and a cache at a URL. All of them stay on this machine's loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.distributed.run import parse_args as torchrun_arguments

from pairspace import PairspaceError
from pairspace.cli import main
from pairspace.cluster import Cluster
from pairspace.data import read_dataset, write_photo_table
from pairspace.extract import extract
from pairspace.features import open_cache
from pairspace.runs import evaluate_run, open_run, verify
from pairspace.runtime.launch import Launch, current_launch
from pairspace.runtime.ranks import Ranks
from pairspace.train import finetune, sweep, train
from tests.faults.commands import Command, become_slurm_task, result_in
from tests.helpers import SMALL, cli, flags, snapshot, write_backbone

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="gloo is told Linux's name for loopback"),
]
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu])]


def as_under_srun(arguments, dies_at=None):
    step = time.time_ns()
    return [Command(arguments, partial(become_slurm_task, rank, 2, step, dies_at if rank else None)) for rank in (0, 1)]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_a_batch_script_is_one_rank_and_a_step_is_several(monkeypatch):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}.items():
        monkeypatch.setenv(name, value)
    assert current_launch() == Launch()
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    assert current_launch() == Launch(3, 4, 1, "7-0-0")


@pytest.mark.parametrize("name", ["extract", "finetune"])
def test_torchrun_hands_on_every_flag(name):
    """Its parser refuses a prefix of two of its own flags, as --start is, even among the program's arguments."""
    spellings = {flag for option in main.commands[name].params for flag in (*option.opts, *option.secondary_opts)}
    for flag in spellings - {"--start"}:
        assert torchrun_arguments(["-m", "pairspace", name, flag, "x"]).training_script_args == [name, flag, "x"]
    for flag in ("--start", "--start-from") if name == "finetune" else ():
        assert main.commands[name].make_context(name, ["photos", "--out", "new", flag, "old"]).params["start"] == "old"


@pytest.mark.parametrize(("other_host", "visible", "warned"), [(False, 1, True), (False, 2, False), (True, 1, False)])
def test_a_rank_that_cannot_see_its_neighbours_gpu_is_warned(other_host, visible, warned, monkeypatch, caplog):
    neighbour = ["elsewhere" if other_host else socket.gethostname(), "GPU-b"]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="GPU-a"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.distributed, "new_group", lambda backend: backend)
    monkeypatch.setattr(Ranks, "tell_all", lambda _, own: [own, neighbour])
    assert Ranks(torch.device("cuda:0"), 0, 2).gradient_group() == "nccl"
    assert ("--gpu-bind=none" in caplog.text) == warned


def test_two_ranks_of_torchrun_extract_what_one_process_does(drawn, drawn_cache, tiny_backbone, tmp_path):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    arguments = ["extract", drawn, *flags(out=tmp_path / "cache", size=32, device="cpu", **tiny_backbone)]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", "-m", "pairspace", *arguments]
    result = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert result.returncode == 0 and "in parts" in result.stderr, result.stderr
    assert len(result.stdout.splitlines()) == 1
    assert result_in(tmp_path / "cache") == result_in(drawn_cache.path)


def test_a_rank_that_dies_is_a_clear_error_and_loses_only_its_share(drawn, drawn_cache, tiny_backbone, tmp_path):
    arguments = ["extract", drawn, *flags(out=tmp_path / "cache", size=32, device="cpu", **tiny_backbone)]
    lead, other = as_under_srun(arguments, dies_at="write_rows")
    assert other.wait().status == -signal.SIGKILL
    lead.fails("lost touch with another rank")
    lead, other = (command.succeeds() for command in as_under_srun(arguments))
    assert "Extracting 256 photos" in lead.output and other.output == ""
    assert result_in(tmp_path / "cache") == result_in(drawn_cache.path)


@pytest.mark.parametrize("device", DEVICES)
def test_two_ranks_fine_tune_as_one_does_where_nothing_is_random(drawn, tmp_path, device):
    """Flat photos make crops moot, and this backbone has no batch norm. The last batch has one image for two ranks."""
    dataset = replace(read_dataset(drawn), root=tmp_path)
    dataset = dataset.subset(np.concatenate([dataset.rows("train")[::12][:33], dataset.rows("val")]))
    for image, colour in zip(dataset.images, np.random.default_rng(0).integers(256, size=(999, 3)), strict=False):
        (tmp_path / image).parent.mkdir(exist_ok=True)
        Image.new("RGB", (40, 40), tuple(colour)).save(tmp_path / image, "PNG")
    write_photo_table(dataset, table := tmp_path / "photos.csv")
    backbone = write_backbone(tmp_path / "start.safetensors", "test_convnext")
    options = {"depth": 1, "epochs": 2, "batch_size": 16, "lr": 1e-3, "backbone_lr": 1e-4, "precision": "float32"}
    frozen = train(
        extract(table, tmp_path / "c", size=32, **backbone), tmp_path / "f", recipe="paper", depth=1, epochs=1
    )
    options |= {"start": frozen.path, "device": device}
    alone, arguments = (
        finetune(table, tmp_path / "one", **options),
        ["finetune", table, *flags(out=tmp_path / "two", **options)],
    )

    lead, other = as_under_srun(arguments, dies_at="averaged")  # as the first epoch is about to be validated
    assert other.wait().status == -signal.SIGKILL
    lead.fails("lost touch with another rank")
    lead, other = (command.succeeds() for command in as_under_srun(arguments))
    assert "Resuming two" in lead.output
    shared = open_run(tmp_path / "two")
    assert shared.record.environment["ranks"] == 2 and verify(shared.path) == []
    for ours, theirs in zip(shared.history, alone.history, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    start, one, two = (load_file(file) for file in (backbone["weights"], alone.own_backbone, shared.own_backbone))
    apart, moved = (sum(torch.dist(one[name], other[name]) for name in one) for other in (two, start))
    assert apart < 0.05 * moved


def impatient_rank(rank, step):
    """Its group for gradients gives up after seconds, as NCCL's does after minutes, and the frozen start is slow."""
    become_slurm_task(rank, 2, step, None)
    Ranks.gradient_group = lambda _: torch.distributed.new_group(backend="gloo", timeout=timedelta(seconds=4))
    module = sys.modules["pairspace.train.tuning"]
    start = module.frozen_head
    module.frozen_head = lambda *arguments: time.sleep(6) or start(*arguments)


def test_ranks_wait_for_the_frozen_start_however_long_it_takes(drawn, tiny_backbone, tmp_path):
    options = flags(out=tmp_path / "run", size=32, widths=4, epochs=1, device="cpu", **tiny_backbone)
    step = time.time_ns()
    for command in [Command(["finetune", drawn, *options], partial(impatient_rank, rank, step)) for rank in (0, 1)]:
        command.succeeds()


def test_a_job_array_extracts_what_one_process_does(drawn, drawn_cache, tiny_backbone, tmp_path):
    options = {"size": 32, "device": "cpu", "precision": drawn_cache.spec.precision}
    cli("extract", drawn, *flags(out=tmp_path / "cache", jobs=2, engine="local", **options, **tiny_backbone))
    logs = [path.read_text() for path in tmp_path.glob("cache.jobs/*.out")]
    assert len(logs) == 2 and all("completed successfully" in text for text in logs)
    assert result_in(tmp_path / "cache") == result_in(drawn_cache.path)


def test_a_sweep_of_jobs_survives_pre_emption(cache, tmp_path, monkeypatch):
    submit, grid, options, done = Cluster._submit, [{"epochs": [2]}, {"epochs": [150], "depth": [2]}], SMALL, {}

    def pre_empt(job):
        while not list(tmp_path.glob("shared/runs/002*/run.json")):
            time.sleep(0.005)
        done.update(snapshot(next(tmp_path.glob("shared/runs/001*"))))
        controller = Path(f"/proc/{job.job_id}/task/{job.job_id}/children")
        os.kill(int(controller.read_text()), signal.SIGUSR2)  # as Slurm warns of pre-emption

    def submit_and_pre_empt(*arguments):
        jobs = submit(*arguments)
        threading.Thread(target=pre_empt, args=jobs[:1], daemon=True).start()
        return jobs

    monkeypatch.setattr(Cluster, "_submit", submit_and_pre_empt)
    sweep(cache, tmp_path / "shared", grid, cluster=Cluster(1, "local"), **options)
    assert "this job is preempted" in "".join(path.read_text() for path in tmp_path.glob("shared/jobs/*.out"))
    assert any(path.name == "weights.safetensors" for path in done)
    assert done.items() <= snapshot(tmp_path / "shared").items()  # the run that had finished was not trained again
    assert result_in(tmp_path / "shared") == result_in(sweep(cache, tmp_path / "alone", grid, **options).path)


def test_a_job_that_dies_is_named_and_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr("pairspace.cluster._ASK_SECONDS", 0)
    with pytest.raises(PairspaceError, match=r"1 of 2 jobs failed:\n.*without a result"):
        Cluster(2, "local").run(signal.raise_signal, [(signal.SIGKILL,), (signal.SIGCHLD,)], tmp_path)


def test_slurm_is_never_replaced_by_something_else(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "no sbatch" in cli("sweep", cache.path, "--out", tmp_path, "--jobs", 2, fails=True).stderr
    assert "Add --jobs" in cli("sweep", cache.path, "--out", tmp_path, "--slurm", "qos=low", fails=True).stderr


@pytest.mark.parametrize(
    ("given", "options", "seen"),
    [("5,GPU-b,7", {"gpus_per_node": 2}, ["5,GPU-b", "7,5"]), ("5,7", {}, ["5,7"]), (None, {}, ["all"])],
)
def test_local_jobs_get_the_users_gpus_and_no_others(given, options, seen, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if given:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    files = [tmp_path / f"{job}.txt" for job in range(len(seen))]
    shares = [(f'echo "${{CUDA_VISIBLE_DEVICES-all}}" > {file}',) for file in files]
    Cluster(len(seen), "local", options).run(os.system, shares, tmp_path / "logs")
    assert [file.read_text().strip() for file in files] == seen


def test_local_jobs_cannot_ask_for_more_gpus_than_the_user_has(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(PairspaceError, match="gpus_per_node is 2, but 1 GPUs are visible"):
        Cluster(1, "local", {"gpus_per_node": 2}).run(abs, [(0,)], tmp_path)


@pytest.fixture
def batch_script(cache, tmp_path, monkeypatch):
    """What --slurm options come to, as told by an sbatch that keeps its script and refuses it."""
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(f'#!/bin/sh\ncp "$1" {tmp_path}/script\nexit 1\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def submit(*options):
        slurm = [part for option in options for part in ("--slurm", option)]
        message = cli("sweep", cache.path, "--out", tmp_path / "sweep", "--jobs", 1, *slurm, fails=True).stderr
        return (tmp_path / "script").read_text() if (tmp_path / "script").exists() else message

    return submit


def test_slurm_options_reach_submitit_in_its_types(batch_script):
    script = batch_script(
        *("time=02:00:00", "mem_gb=1.5", "account=007", "name=1", "exclusive=true", "cpus_per_task=4"),
        *("setup=module load cuda", "setup=export A=1", "srun_args=--cpu-bind none", "srun_args=--label"),
        "additional_parameters=reservation=ours",
    )
    settings = ("time=120", "mem=1536MB", "account=007", "job-name=1", "exclusive", "reservation=ours")
    assert {f"#SBATCH --{setting}" for setting in (*settings, "cpus-per-task=4")} <= set(script.splitlines())
    assert "\nmodule load cuda\nexport A=1\n" in script and " --cpu-bind none --label " in script


def test_a_time_limit_is_read_as_slurm_reads_it(batch_script):
    assert "--slurm time is '2h'. Give minutes" in batch_script("time=2h")
    assert "--slurm cpus_per_task is 'two'" in batch_script("cpus_per_task=two")
    for text, minutes in {"90": 90, "90:01": 91, "1-12": 2160, "1-0:30": 1470, "2-01:02:03": 2943}.items():
        assert f"#SBATCH --time={minutes}\n" in batch_script(f"time={text}")


def test_a_cache_in_an_archive_is_read_through_a_chained_url(cache, tmp_path):
    archive = shutil.make_archive(tmp_path / "caches", "zip", cache.path.parent, cache.path.name)
    url = f"zip://{cache.path.name}::file://{archive}"
    assert np.array_equal(open_cache(url).features(), cache.features())
    cli("train", url, *flags(out=tmp_path / "run", epochs=1, device="cpu"))
    assert evaluate_run(tmp_path / "run").figures() == evaluate_run(tmp_path / "run", cache=cache.path).figures()
    with pytest.raises(PairspaceError, match="does not exist"):
        open_cache(f"zip://other.zarr::file://{archive}")


@pytest.fixture
def bucket(cache, monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", free_port(), verbose=False)
    server.start()
    settings = {"ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()), "EC2_METADATA_DISABLED": "true"}
    for name, value in (settings | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    store = s3fs.S3FileSystem(skip_instance_cache=True)
    store.mkdir("bucket")
    store.put(str(cache.path), "bucket/toy.zarr", recursive=True)
    yield store
    server.stop()


def test_a_cache_on_s3_trains_evaluates_and_shows_its_damage(bucket, cache, tmp_path):
    url = "s3://bucket/toy.zarr"
    assert np.array_equal(open_cache(url).features(), cache.features())
    cli("train", url, *flags(out=tmp_path / "remote", epochs=2, device="cpu"))
    local = train(cache, tmp_path / "local", epochs=2, device="cpu")
    assert evaluate_run(tmp_path / "remote").figures() == evaluate_run(local).figures()
    assert np.array_equal(open_cache(f"simplecache::{url}").features(), cache.features())
    bucket.rm("bucket/toy.zarr/features/c/1/0")
    assert "features/c/1/0" in cli("verify", url, fails=True).stdout
    with pytest.raises(PairspaceError, match="does not exist"):
        open_cache("s3://bucket/other.zarr")
    assert "nothing is written" in cli("train", url, "--out", "s3://bucket/run", fails=True).stderr
