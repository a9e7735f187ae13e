"""What every head must do. A new head is tested by being registered."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.features import write_cache
from pairspace.heads import HEADS, Batch, base, layers
from pairspace.heads.options import build_options, head_options
from pairspace.heads.registry import build_head
from pairspace.report import write_report
from pairspace.runs import evaluate_run
from pairspace.settings import FIELDS
from pairspace.train import baselines, sweep, train
from pairspace.train.plan import Planner
from tests.eval.brute_force import BruteForce
from tests.helpers import cli, small_settings, toy_data, train_until_interrupted

ON_ANY_CACHE = [name for name, head in HEADS.items() if not head.uses_text]  # the others are in test_prompts.py
LEARNERS = [name for name in ON_ANY_CACHE if HEADS[name].learns]


def plan_of(cache, name, vectors, **more):
    settings = {key: value for key, value in small_settings(name, vectors).items() if key != "device"}
    return Planner(cache, "paper").plan(settings | more)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.real_gpu])])
@pytest.mark.parametrize("name", ON_ANY_CACHE)
def test_a_head_learns_and_its_stored_run_gives_the_protocols_figures(name, device, cache, vectors, tmp_path):
    if name == "knn":
        pytest.importorskip("faiss")
    own = shutil.copy(vectors, tmp_path / "vectors.txt")
    run = train(
        cache,
        tmp_path / "run",
        **small_settings(name, own) | {"device": device} | ({"epochs": 30} if name == "aop" else {}),
    )
    own.unlink()
    evaluation, head = evaluate_run(run, "val", device=device), run.head()
    assert evaluation.score == pytest.approx(run.validation["auc"]) and run.validation["best_seen"] > 0.4

    features = torch.from_numpy(cache.features(rows=cache.dataset.rows("val")))
    with torch.no_grad():
        states, objects = head(features)
        scores = states.double()[:, :, None] * objects[:, None] if head.factorises else head.scorer()(features)
    scores = scores.log() if head.logarithms else scores
    torch.testing.assert_close(torch.stack([states.sum(1), objects.sum(1)]), torch.ones(2, len(features)))
    brute = BruteForce(scores.numpy(), *cache.dataset.labels("val"), run.seen, None, 1)
    on_cpu = evaluate_run(run, "val", device="cpu")
    assert on_cpu.predicted_pairs().tolist() == [top[0] for top in brute.top(on_cpu.bias)]
    assert (on_cpu.outcomes.hits(0.3) == brute.hits(0.3)).all()


@pytest.mark.parametrize("name", LEARNERS)
def test_a_resumed_run_equals_a_whole_one(name, cache, vectors, tmp_path):
    settings = small_settings(name, vectors) | {"epochs": 3, "batch_size": 359}  # the last batch is one image
    whole = train(cache, tmp_path / "whole", **settings)
    train_until_interrupted(2, cache, tmp_path / "cut", **settings)
    assert train(cache, tmp_path / "cut", **settings).history == whole.history


@pytest.mark.parametrize("name", LEARNERS)
def test_half_precision_follows_float32_and_divergence_is_a_failure(name, cache, vectors, tmp_path):
    settings = small_settings(name, vectors) | {"epochs": 1, "lr": 1e-4, "batch_size": 360}
    losses = [
        train(cache, tmp_path / precision, **settings | {"precision": precision}).history[0]["loss"]
        for precision in ("float32", "bfloat16")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.03)
    with pytest.raises(PairspaceError, match="diverged"):
        train(cache, tmp_path / "diverged", **settings | {"lr": 1e38, "epochs": 4})


@pytest.mark.parametrize("name", [name for name in LEARNERS if HEADS[name].capturable])
def test_a_capturable_loss_reads_no_value_and_leaves_nothing_on_the_cpu(name, cache, vectors, monkeypatch):
    monkeypatch.setattr(
        layers.Noise, "levels", lambda _, shape, device: torch.empty(shape, dtype=torch.int16, device=device)
    )
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    plan, labels = plan_of(cache, name, vectors), torch.zeros(5, dtype=torch.long, device="meta")
    head = build_head(plan.task, plan.settings).to("meta")
    head.loss(Batch(torch.empty(5, 20, device="meta"), labels, labels)).backward()
    assert all(weight.grad is not None for weight in head.parameters())


@pytest.mark.cuda
@pytest.mark.parametrize("name", LEARNERS)
def test_a_cuda_graph_changes_nothing(name, cache, vectors, tmp_path):
    settings = small_settings(name, vectors) | {"device": "cuda", "lr": 1e-4, "epochs": 3, "batch_size": 360}
    first, second = (
        [entry["loss"] for entry in train(cache, tmp_path / str(graph), cuda_graph=graph, **settings).history]
        for graph in (True, False)
    )
    assert first == pytest.approx(second, rel=1e-3)


@pytest.mark.parametrize("name", LEARNERS)
def test_partial_labels_never_show_a_head_the_seen_pairs(name, cache, vectors, tmp_path):
    settings = small_settings(name, vectors) | {"partial": "half", "epochs": 2}
    if not HEADS[name].takes_partial_labels:
        with pytest.raises(PairspaceError, match="needs both labels"):
            train(cache, tmp_path / "run", **settings)
        return
    dataset, features = toy_data()
    pairs = dataset.pairs.copy()
    pairs[0, 0, 0] = True
    other = write_cache(tmp_path / "other", replace(dataset, pairs=pairs), features, "toy")
    runs = [train(each, tmp_path / str(number), **settings) for number, each in enumerate((cache, other))]
    assert [entry["loss"] for entry in runs[0].history] == [entry["loss"] for entry in runs[1].history]
    assert evaluate_run(runs[0], "val").score == runs[0].validation["hm"]


@pytest.mark.parametrize("name", ON_ANY_CACHE)
def test_a_head_reads_only_settings_that_it_declares(name, cache, vectors, monkeypatch):
    plan, used = plan_of(cache, name, vectors), set()

    class Spy:
        def __init__(self, values):
            self.values = values

        def __getattr__(self, setting):
            used.add(setting)
            return getattr(self.values, setting)

    monkeypatch.setattr(base, "build_options", lambda *arguments: Spy(build_options(*arguments)))
    head = build_head(plan.task, Spy(plan.settings))
    if head.learns:
        head.begin_epoch(1)
        head.loss(Batch(torch.rand(2, 20), torch.tensor([0, 0]), torch.tensor([1, 2])))
    assert used and used - {"options", *FIELDS} <= set(head.reads)
    assert all(option.help for option in head_options(HEADS[name]).values())


def test_an_unread_setting_is_reported_and_makes_no_other_run(cache, vectors, tmp_path):
    result = cli("train", cache.path, "--out", tmp_path / "r", "--epochs", 1, "--vectors", vectors, "--set", "scale=3")
    assert "kgsp has no use for scale" in result.stderr
    grid = {"head": ["visprod", "compcos"], "scale": [5, 10]}
    assert len(sweep(cache, tmp_path / "s", grid, vectors=vectors, epochs=1).runs) == 3


def test_a_name_with_no_vector_is_an_error_that_an_alias_mends(cache, vectors, tmp_path):
    (tmp_path / "v.txt").write_text(vectors.read_text().replace("dog ", "hound "))
    (tmp_path / "aliases.csv").write_text("name,alias\ndog,hound\n")
    with pytest.raises(PairspaceError, match=r"no vector for 'dog'.*--aliases"):
        plan_of(cache, "cge", tmp_path / "v.txt")
    mended = plan_of(cache, "cge", tmp_path / "v.txt", aliases=tmp_path / "aliases.csv")
    assert np.array_equal(mended.task.vectors, plan_of(cache, "cge", vectors).task.vectors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "methods"),
    [
        (
            {"once": ["tmn"]},
            ["TMN", "AoP", "LE+", "VisProd", "SymNet", "CompCos (closed world)", "CGE", "CompCos", "KG-SP"],
        ),
        ({"partial": "half", "heads": ["cge"]}, ["CGE", "CGE + pseudo-labels", "CGE + entropy"]),
    ],
)
def test_the_table_of_baselines(options, methods, cache, vectors, tmp_path):
    table = baselines(cache, tmp_path / "t", [0, 1], vectors=vectors, epochs=1, widths=4, embedding=8, **options)
    _, rows, training = (block.rows for block in write_report(table).headline[:3])
    assert [(row["Method"], row["Seed numbers"]) for row in rows] == [
        (name, "0" if name == "TMN" else "0, 1") for name in methods
    ]
    (cge,) = (row for row in training if row["Method"] == "CGE")
    assert cge["Epochs run"] == "1, 1" and {"epochs=1", "embedding=8"} <= set(cge["Given"].split(", "))
    assert not any("embedding" in row["Given"] for row in training if row["Method"] == "KG-SP")


def test_the_documented_head_registers_from_another_package(cache, vectors, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/own-method.md").read_text(encoding="utf-8")
    code = next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class " in block)
    assert len(code.splitlines()) <= 30
    (tmp_path / "my_heads.py").write_text(code)
    (tmp_path / "my_heads-1.dist-info").mkdir()
    (tmp_path / "my_heads-1.dist-info/METADATA").write_text("Name: my-heads\nVersion: 1\n")
    (tmp_path / "my_heads-1.dist-info/entry_points.txt").write_text(
        "[pairspace.heads]\nsum = my_heads:WordSum\nbad = nowhere:Head\n"
    )
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        patch.setitem(HEADS, "sum", HEADS["kgsp"])  # so that it is taken out again afterwards
        del HEADS["sum"]
        patch.setitem(HEADS, "word-sum", HEADS["kgsp"])
        assert (
            train(cache, tmp_path / "run", head="sum", vectors=vectors, lr=0.01, epochs=20).validation["best_seen"]
            > 0.5
        )
        with pytest.raises(PairspaceError, match="could not be imported from nowhere"):
            train(cache, tmp_path / "bad", head="bad")
    assert "install that package" in cli("evaluate", tmp_path / "run", fails=True).stderr
