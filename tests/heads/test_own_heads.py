"""A new method is one file: its options reach every command, and its mistakes are named."""

import json
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Literal

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.features import write_cache
from pairspace.heads import HEADS, option
from pairspace.options import options_of, show_setting
from pairspace.runs import Predictor, evaluate_run, open_run, open_sweep
from pairspace.runtime.plugins import PLUGINS
from pairspace.train import train
from tests.helpers import cli, flags, toy_data

EXAMPLE = Path(__file__).parents[2] / "examples/attention_pooling.py"
HEAD = """
from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from pairspace.heads import HEADS
from pairspace.heads import Head


class Mine(Head):
    @dataclass(frozen=True)
    class Options:
        warmth: float = 20.0
        scale: str = "fine"

        def __post_init__(self):
            if self.warmth == 13:
                raise ValueError("warmth is unlucky")

    tuned = {"epochs": 2}

    def __init__(self, task, settings):
        super().__init__(task, settings)
        assert task.state_names == ("cut", "dry", "old", "wet") and task.object_names[-1] == "dog"
        self.states, self.objects = torch.nn.Linear(task.width, task.states), torch.nn.Linear(task.width, task.objects)

    def loss(self, batch):
        states = F.cross_entropy(self.states(batch.features), batch.states)
        return {"states": states, "warmth": self.options.warmth + 0 * self.objects.weight.sum()}

    def probabilities(self, features):
        return self.states(features).softmax(1), self.objects(features).softmax(1)


HEADS["mine"] = Mine
"""


@pytest.fixture(autouse=True)
def forget_plugins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    PLUGINS.clear()
    for name in ("mine", "attention"):
        HEADS.pop(name, None)


def with_plugin(*arguments, edit=("", ""), **outcome):
    Path("mine.py").write_text(HEAD.replace(*edit))
    return cli("--plugin", "mine.py", *arguments, **outcome)


def test_options_come_from_set_and_toml_and_named_terms_are_recorded(cache):
    Path("c.toml").write_text('head = "mine"\nwarmth = 5\nscale = "coarse"')
    for out, more, expected in (
        ("a", ["--head", "mine"], (20, "fine")),
        ("b", ["--config", "c.toml"], (5, "coarse")),
        ("c", ["--config", "c.toml", "--set", "warmth=1e+1", "--set", "lr=0.01"], (10, "coarse")),
    ):
        with_plugin("train", cache.path, "--out", out, *more)
        run = open_run(out)
        assert (run.head().options.warmth, run.settings.scale, len(run.history)) == (*expected, 2)
        assert run.history[0]["loss"] == pytest.approx(run.history[0]["loss/states"] + expected[0])
        assert run.history[1]["loss/warmth"] == pytest.approx(expected[0])
    assert "warmth: 5.0 there, 10.0 now" in with_plugin("train", "c/run.json", "--out", "b", fails=True).stderr
    assert "warmth  20.0" in with_plugin("heads").stdout
    del HEADS["mine"]
    assert f"--plugin {Path('mine.py').resolve()}" in cli("evaluate", "a", fails=True).stderr


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [[], ["--jobs", 1, "--engine", "local"]])
def test_options_are_axes_of_sweeps_and_columns_of_reports(cache, jobs):
    grid = ("--head", "mine,visprod", "--set", "warmth=1,2", "--set", "warmth=2.0", "--epochs", 1)
    assert "warmth" in with_plugin("sweep", cache.path, "--out", "s", *grid, *jobs).stdout
    assert [getattr(run.settings, "warmth", None) for run in open_sweep("s").runs] == [1, 2, None]
    assert "3 already done" in with_plugin("sweep", cache.path, "--out", "s", *grid).stderr
    if not jobs:
        assert "warmth=2.0" in with_plugin("report", "s", "--compare", "warmth=2", "head=visprod").stdout


@pytest.mark.parametrize(
    ("more", "edit", "message"),
    [
        ("--set warmt=1", (), "Did you mean 'warmth'"),
        ("--set warmth=hot", (), "warmth is 'hot'. Give a number"),
        ("--set warmth", (), "NAME=VALUE"),
        ("--set warmth=13", (), "warmth is unlucky"),
        ("--set lr=1 --lr 2", (), "given twice"),
        ("", ("    @dataclass(frozen=True)\n", ""), "@dataclass(frozen=True)"),
        ("", ("    tuned =", "    reads = ('dropout',)\n    tuned ="), "reads dropout, which it does not declare"),
        ("", ("warmth: float =", "warmth ="), "warmth has no type"),
        ("", ("warmth: float = 20.0", "warmth: float"), "warmth has no default"),
        ("", ("warmth: float = 20.0", "warmth: float = None"), "warmth is None"),
        ("", ("scale: str", "scale: dict"), "cannot be typed"),
        ("", ('scale: str = "fine"', "lr: float = 1.0"), "lr has the name of one of pairspace's"),
        ("", ("= Mine\n", "= Mine\n1 / 0"), "mine.py, line 38"),
        ("", ("class Mine(Head):", "class Mine(Head)"), "mine.py"),
        ("", ("= Mine\n", "= 'Mine'\n"), "subclass of `Head`"),
        ("", ("super().__init__(task, settings)", "torch.nn.Module.__init__(self)"), "super().__init__"),
        ("", ("def __init__(self, task, settings)", "def __init__(self, task)"), "`__init__` has other arguments"),
        ("", ("def loss(", "def los("), "needs a method `loss`"),
        ("", ("def probabilities(", "def probs("), "needs a method `probabilities`"),
        ("", ("batch.states)", "batch.states, reduction='none')"), "shape (256,) as its loss/states"),
        ("", ("return {", "return states.detach() or {"), "Do not detach"),
        ("", ("(features).softmax(1)", "(features)"), "Apply softmax"),
        ("", ("return self.states(features).softmax(1),", "return"), "Return two tensors"),
        ("", ("Linear(task.width, task.states)", "Linear(3, task.states)"), "mine.py, line 30: states = F.cross"),
        ("", ("Linear(task.width, task.states)", "LazyLinear(task.states)"), "lazy layer"),
    ],
)
def test_a_mistake_gives_one_clear_error(cache, more, edit, message):
    result = with_plugin(
        "train", cache.path, "--out", "r", "--head", "mine", *more.split(), edit=edit or ("", ""), fails=True
    )
    assert message in result.stderr and result.stderr.count("Error: ") <= 2 and not result.stdout


def test_a_subclass_adds_to_its_bases_options_and_its_own_defaults_win(cache, monkeypatch):
    class Colder(HEADS["kgsp"]):
        @dataclass(frozen=True)
        class Options:
            temperature: float = 0.5
            chill: int = 1

        paper = {"epochs": 150}  # noqa: RUF012

    monkeypatch.setitem(HEADS, "colder", Colder)
    head = train(cache, "r", head="colder", widths=4, chill=3, patience=1).head()
    assert (head.options.temperature, head.options.chill, head.options.widths, head.settings.epochs) == (
        0.5,
        3,
        (4,),
        150,
    )


def test_any_value_of_an_option_survives_being_typed_as_a_flag():
    @dataclass(frozen=True)
    class Options:
        count: int | None = option(None, least=-5, most=5)
        rates: tuple[float, ...] = option((1.0,), above=0)
        mode: Literal["Max", 2] = 2
        on: bool = False

    rng, declared = np.random.default_rng(0), options_of(Options)
    for _ in range(200):
        rates = tuple(float(10 ** rng.uniform(-30, 30)) for _ in range(rng.integers(1, 4)))
        values = (
            [None, int(rng.integers(-5, 6))][rng.integers(2)],
            rates,
            ["Max", 2][rng.integers(2)],
            rng.random() < 0.5,
        )
        for own, value in zip(declared.values(), values, strict=True):
            assert own.parse(show_setting(value)) == own.parse(json.loads(json.dumps(value))) == value
    for name, value in (
        ("count", 6),
        ("count", 1.5),
        ("count", True),
        ("rates", "1+0"),
        ("rates", "inf"),
        ("mode", "max"),
        ("on", 1),
    ):
        with pytest.raises(PairspaceError, match=f"{name} is"):
            declared[name].parse(value)


def test_a_map_too_large_for_memory_reaches_the_example_from_disk(monkeypatch):
    dataset, features = toy_data()
    maps = np.random.default_rng(0).normal(0, 0.5, (600, 2, 3, 20))
    maps[np.arange(600), :, np.arange(600) % 3] += features[:, None]  # the labels show in one column
    cache = write_cache("c", dataset, maps, "toy")
    cli("--plugin", EXAMPLE, "heads")
    settings = {"head": "attention", "batch_size": 50, "epochs": 3, "precision": "float32"}
    whole = train(cache, "whole", **settings)
    with pytest.raises(PairspaceError, match="reads vectors"):
        train(cache, "kgsp")
    for module in ("pairspace.runs.scores", "pairspace.train.train"):
        monkeypatch.setattr(import_module(module), "memory_limit", lambda _: 1000)
    windowed = train(cache, "windowed", **settings)
    assert windowed.settings.window and windowed.head().task.shape == (2, 3, 20)
    assert min(whole.validation["auc"], windowed.validation["auc"]) > 0.3
    assert evaluate_run(whole, "val").score == pytest.approx(whole.validation["auc"])


def test_the_example_runs_from_photos_to_a_prediction(drawn, tiny_backbone):
    assert len(EXAMPLE.read_text().splitlines()) < 80
    cli("extract", drawn, *flags(out="c", size=32, layers="stage2+stage2.map", dtype="float16", **tiny_backbone))
    sweep = ("--head", "attention", "--layers", "stage2.map", "--set", "glimpses=1,2", "--epochs", 3)
    assert "glimpses" in cli("--plugin", EXAMPLE, "sweep", "c", "--out", "s", *sweep).stdout
    run = open_sweep("s").runs[1]
    assert run.history[-1]["loss/labels"] < run.history[0]["loss/labels"] and run.history[0]["loss/overlap"] > 0
    evaluation = evaluate_run(run)
    dataset = evaluation.predictions.dataset
    predictions = Predictor(run, bias="validation")(
        [dataset.root / dataset.images[row] for row in dataset.rows("test")], 1
    )
    expected = map(dataset.vocabulary.pair_name, evaluation.predicted_pairs())
    named = [f"{each.pairs[0].state} {each.pairs[0].object}" for each in predictions]
    assert np.mean([name == pair for name, pair in zip(named, expected, strict=True)]) > 0.95
