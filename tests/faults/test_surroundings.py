"""Hostile files, foreign folders, and machines that lack a home, a network or memory."""

import gzip
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import chardet
import numpy as np
import pytest
import torch

import pairspace
from pairspace import PairspaceError
from pairspace.data import Vocabulary, read_dataset
from pairspace.storage.inputs import LIMITS
from pairspace.words.vectors import read_vectors
from tests.faults.commands import Command, cap_memory
from tests.helpers import RunsCode, cli, snapshot

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["extract", "train", "sweep", "finetune", "fit", "download"])
def test_an_output_that_holds_something_else_is_left_alone(jobs, name, tmp_path):
    (tmp_path / "folder").mkdir()
    for file in ("folder/thesis.tex", "file"):
        (tmp_path / file).write_text("mine")
    for out in ("folder", "file"):
        force = ["--overwrite"] * (name not in ("sweep", "download"))
        assert "left alone" in cli(*jobs[name][0], "--out", tmp_path / out, *force, fails=True).stderr
    assert [held[1] for path, held in snapshot(tmp_path).items() if path.name[0] != "."] == [b"mine"] * 2


def test_files_that_would_run_code_are_refused(drawn, drawn_cache, frozen_run, tmp_path):
    trap, data = RunsCode(tmp_path / "sprung"), shutil.copytree(drawn, tmp_path / "data")
    t7, pkl, npy, npz, out = (tmp_path / name for name in ("x.t7", "x.pkl", "x.npy", "x.npz", "out"))
    for file in (t7, *data.glob("*.t7")):
        torch.save(trap, file)
    pkl.write_bytes(pickle.dumps(trap))
    np.save(npy, np.array([trap]))
    np.savez(npz, features=np.array([trap]), image=["a"], scores=np.array([trap]))
    for arguments in (
        ("check", data),
        ("import", t7, drawn, "--out", out),
        ("import", npz, drawn, "--out", out),
        ("extract", drawn, "--weights", t7, "--out", out),
        ("train", drawn_cache.path, "--partial", pkl, "--out", out),
        ("evaluate", frozen_run.path, "--feasibility", npy),
        ("evaluate", npy, "--data", drawn),
        ("evaluate", npz, "--data", drawn),
    ):
        assert "Error: " in cli(*arguments, fails=True).stderr
        assert not (tmp_path / "sprung").exists()
    pickle.loads(pkl.read_bytes())
    assert (tmp_path / "sprung").exists()  # as it would have been by an ordinary reader


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_running_out_of_memory_says_what_to_lower(drawn_cache, tmp_path):
    arguments = ["train", drawn_cache.path, "--widths", 100_000, "--depth", 3, "--device", "cpu", "--out", tmp_path]
    Command(arguments, partial(cap_memory, 1 << 30)).fails("Lower --batch-size or --widths")


@pytest.mark.cuda
@pytest.mark.real_gpu
def test_running_out_of_gpu_memory_says_what_to_lower(drawn_cache, tmp_path):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((1 << 28) / torch.cuda.get_device_properties(0).total_memory)
    try:
        result = cli("train", drawn_cache.path, "--widths", 8000, "--depth", 3, "--out", tmp_path, fails=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Lower --batch-size or --widths" in result.stderr and "--no-cuda-graph" in result.stderr


def run_apart(arguments, cwd, **changes):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "HF_"))}
    command = [sys.executable, "-m", "pairspace", *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment | changes, capture_output=True, text=True, timeout=300)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def test_a_read_only_install_with_no_home(frozen_run, tmp_path, how_many):
    """A file stands where each __pycache__ would be, since permissions do not stop root."""
    if not how_many(False, True):
        pytest.skip("it needs --all-faults")
    package = Path(pairspace.__file__).parent
    copy = shutil.copytree(package, tmp_path / "pairspace", ignore=shutil.ignore_patterns("__pycache__"))
    for folder in {path.parent for path in copy.rglob("*.py")}:
        (folder / "__pycache__").touch()
    before = snapshot(copy)
    result = run_apart(["report", frozen_run.path, "--out", tmp_path / "report"], tmp_path, HOME=os.devnull)
    assert result.returncode == 0 and (tmp_path / "report/report.html").exists(), result.stderr
    assert snapshot(copy) == before


def test_no_network(drawn, tmp_path, how_many):
    if not how_many(False, True):
        pytest.skip("it needs --all-faults")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}", "HF_HOME": str(tmp_path / "hub")}
        result = run_apart(["extract", drawn, "--out", tmp_path / "cache"], None, no_proxy="127.0.0.1", **hub)
    assert result.returncode == 1 and "pass --weights FILE" in result.stderr


@pytest.mark.parametrize(
    ("shape", "named"), [((100_001, 1), "states"), ((1, 100_001), "objects"), ((20_000, 20_000), "pairs")]
)
def test_a_vocabulary_past_a_limit_is_refused(shape, named):
    with pytest.raises(PairspaceError, match=f"{named}, and the limit is"):
        Vocabulary(*(tuple(map(str, range(count))) for count in shape))


BOMB = b"a" * 30_000_000


@pytest.mark.parametrize(
    ("limit", "most", "name", "content"),
    [
        ("bytes of text", 10**6, "t.csv", b"a" * 2_000_000),
        ("bytes of text", 10**6, "t.csv.gz", BOMB),
        ("bytes of text", 10**6, "t.xlsx", BOMB),
        ("times its own size when unpacked", 2, "t.csv.gz", BOMB),
        ("times its own size when unpacked", 2, "t.xlsx", BOMB),
        ("rows", 1000, "t.csv.gz", b"\r" * 5000),
        ("cells", 1000, "t.csv", b"," * 2000),
        ("cells", 1000, "t.jsonl", b"".join(b'{"%d": 1}\n' % key for key in range(40))),
        ("rows", 1000, "v.txt.gz", b"a 1 2" + b"\n" * 5000),
        ("bytes in one entry", 10**6, "v.txt.gz", b"a 1 2\n" + BOMB),
        ("bytes in one entry", 10**6, "v.bin.gz", b"1 2\na " + bytes(8) + BOMB),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_past_a_limit_is_refused_in_little_memory(tmp_path, monkeypatch, limit, most, name, content):
    path = tmp_path / name
    path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)
    if path.suffix == ".xlsx":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
            zipped.writestr("xl/sharedStrings.xml", content)
            zipped.writestr("xl/workbook.xml", "")
    monkeypatch.setitem(LIMITS, limit, most)
    chardet.detect(b"loads its \xe9 tables")
    tracemalloc.start()
    with pytest.raises(PairspaceError, match=f"{limit}, and the limit is"):
        read_vectors(path, {"a"}) if name.startswith("v") else read_dataset(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6
