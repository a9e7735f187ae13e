"""The program's own process: what it imports, how it ends, and what it compiles ahead."""

import subprocess
import sys

from pairspace.data import read_dataset
from pairspace.data.shapes import draw_shapes
from pairspace.extract import extract
from pairspace.runtime import start_up
from pairspace.train import train


def program(*arguments, python=()):
    return subprocess.run(
        [sys.executable, *python, "-m", "pairspace", *map(str, arguments)], capture_output=True, text=True
    )


def test_naming_a_photo_with_the_default_backbone_imports_no_timm(tmp_path):
    draw_shapes(tmp_path / "data", train_per_pair=4, held_out_per_pair=2)
    dataset = read_dataset(tmp_path / "data")
    run = train(extract(dataset, tmp_path / "cache", size=32), tmp_path / "run", epochs=1, depth=1)
    result = program("predict", run.path, dataset.root / dataset.images[0], "--csv", python=["-X", "importtime"])
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 4)
    assert "torch" in imported and not {"timm", "torchvision", "torch._dynamo"} & imported


def test_a_plugins_open_file_is_written_and_a_failure_keeps_its_status(tmp_path):
    (tmp_path / "mine.py").write_text(f"log = open({str(tmp_path / 'log')!r}, 'w')\nlog.write('kept')\n")
    assert program("--plugin", tmp_path / "mine.py", "check", "--help").returncode == 0
    assert (tmp_path / "log").read_text() == "kept"
    assert program("check").returncode == 2


def test_compiling_ahead_leaves_validation_nothing_to_compile(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    monkeypatch.setattr(start_up, "core_count", lambda: 2)
    monkeypatch.setattr(start_up, "_compiler", None)
    start_up.compile_ahead()
    assert start_up._compiler is None
    monkeypatch.setattr(start_up, "owns_process", True)
    start_up.compile_ahead()
    start_up.await_compiling()
    compiled = {*(tmp_path / "numba").rglob("*.nbc")}
    assert (
        compiled
        and program("train", cache.path, "--out", tmp_path / "run", "--epochs", 1, "--depth", 1).returncode == 0
    )
    assert {*(tmp_path / "numba").rglob("*.nbc")} == compiled
