import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from pairspace import demo
from pairspace.cli import main
from pairspace.data.synthetic import draw_shapes
from pairspace.runs import evaluate_run, open_sweep
from tests.helpers import cli, write_scores

QUICK = ("--epochs", 2, "--widths", "16+8")


def test_help_loads_neither_torch_nor_numba():
    program = """
import sys
from pairspace.cli import main
for words in [[], ["ablate", "depth"], ["feasibility", "build"], *([name] for name in main.commands)]:
    main([*words, "--help"], standalone_mode=False)
print(sorted({"torch", "numba", "numpy", "zarr", "matplotlib"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines()[-1] == "[]"
    assert output.count("Example: pairspace") >= len(main.commands)


def test_train_then_evaluate(cache, tmp_path):
    assert "validation split" in cli("train", cache.path, "--out", tmp_path / "r", "--recipe", "paper", *QUICK).stdout
    printed = json.loads(cli("evaluate", tmp_path / "r", "--json").stdout)
    assert evaluate_run(tmp_path / "r").result.published.figures().items() <= printed.items()
    assert [printed[key] for key in ("split", "world", "mask", "topk", "backbone")] == ["test", "open", None, 1, "toy"]

    file = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.arange(12).reshape(4, 3))
    text = " ".join(
        cli("evaluate", tmp_path / "r", "--split", "val", "--topk", 2, "--feasibility", file).stdout.split()
    )
    assert "validation split, open world, mask s.csv > 0, top-2, backbone toy" in text
    assert "removes 1 of 12 candidate pairs, among them 1 of this split's 12 true pairs" in text


def test_sweep_flags_take_lists(cache, tmp_path):
    printed = cli("sweep", cache.path, "--out", tmp_path, *QUICK, "--lr", "1e-3, 1e-2", "--seed", 0, "--seed", 4).stdout
    assert {(run.settings.lr, run.settings.seed) for run in open_sweep(tmp_path).runs} == {
        (lr, seed) for lr in (1e-3, 1e-2) for seed in (0, 4)
    }
    assert printed.count("±") == 1 + 2 * 4
    assert cli("report", tmp_path).stdout.split()[-1] == str(tmp_path / "report/report.html")


@pytest.mark.parametrize("kind", ["depth", "masking"])
@pytest.mark.slow
def test_an_ablation_ends_in_a_table_and_a_plot(cache, tmp_path, kind):
    file = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.arange(12).reshape(4, 3))
    printed = cli(
        "ablate", kind, cache.path, "--out", tmp_path / "a", *QUICK, "--seed", 3, "--feasibility", file
    ).stdout
    assert "validation split" in printed
    assert (tmp_path / f"a/report/figures/{kind}.pdf").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("extract {tmp}/none --out {tmp}/c", "no data set at"),
        ("train {tmp}/none --out {tmp}/r", "pairspace extract"),
        ("train {cache} --out {tmp}/r --epochs many", "whole number"),
        ("train {cache} --out {tmp}/r --feasibility {tmp}/none.csv", "no feasibility file"),
        ("train {cache} --out {cache}/zarr.json/r", "zarr.json"),
        ("sweep {cache} --out {tmp}/s --lr 1e30 --epochs 1 --widths 8", "Every run failed"),
        ("evaluate {cache}", "not a pairspace run"),
        ("report {tmp}/none", "no such folder"),
        ("demo --out {cache}", "left alone"),
    ],
)
def test_a_mistake_gives_one_message_on_stderr(cache, tmp_path, arguments, message):
    result = cli(*(word.format(tmp=tmp_path, cache=cache.path) for word in arguments.split()), fails=True)
    assert not result.stdout
    assert result.stderr.count("Error:") == 1
    assert message in result.stderr


@pytest.mark.slow
def test_the_demo_learns_from_real_features(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "draw_shapes", partial(draw_shapes, train_per_pair=8, held_out_per_pair=2))
    monkeypatch.setattr(demo, "_SEEDS", (0,))
    monkeypatch.setitem(demo._SETTINGS, "widths", (128, 128))
    printed = cli("demo", "--out", tmp_path).stdout
    assert all(words in printed for words in ("synthetic", "download ut-zappos", "Layers in each", "Feasibility masks"))
    assert printed.split()[-1] == str(tmp_path / "report/report.html")
    assert evaluate_run(tmp_path / "run").result.object_accuracy > 0.5
    assert "nothing to extract" in cli("extract", tmp_path / "shapes", "--out", tmp_path / "shapes.zarr").stderr
