"""Weights are never scored with other features or other code without a word, and work is resumed."""

import random
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.heads import HEADS
from pairspace.runs import open_run, open_sweep, writer
from pairspace.train import finetune, sweep, train
from tests.cases.small_set import QUICK, features_of, imported, rows_of, write_photos, write_table
from tests.cases.test_leaks import make_older
from tests.helpers import cli

HEAD = """
import random

import numpy as np
import torch
from pairspace.heads import HEADS
from pairspace.heads import Head
from pairspace.heads.layers import Linear
from pairspace.heads.layers import cross_entropy

SIGN = 1


def prepare(features):
    return SIGN * features


class Mine(Head):
    stackable = True

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.states, self.objects = Linear(task.width, task.states), Linear(task.width, task.objects)

    def loss(self, batch):
        features = batch.features
        return cross_entropy(self.states(features), batch.states) + cross_entropy(self.objects(features), batch.objects)

    def probabilities(self, features):
        return self.states(prepare(features)).softmax(1), self.objects(features).softmax(1)


HEADS["mine"] = Mine
"""


@pytest.fixture
def register():
    def register(old="", new=""):
        Path("mine.py").write_text(HEAD.replace(old, new))
        runpy.run_path("mine.py", run_name="mine")

    yield register
    HEADS.pop("mine")


@pytest.fixture
def interrupt(monkeypatch):
    """Give `call` a callback that stops it as its third epoch ends. Returns that, and the epochs that it is told of."""

    def interrupt(call):
        epochs = []

        def callback(epoch):
            epochs.append(epoch.number)
            if epochs == [1, 2, 3]:
                raise KeyboardInterrupt

        monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            call(callback)
        return callback, epochs

    return interrupt


@pytest.mark.parametrize("older", [False, True])
def test_other_features_of_the_same_name_are_refused(older):
    imported(rows := rows_of())
    cli("train", "c.zarr", "--out", "r", *QUICK)
    reversed_ = features_of(rows)[:, ::-1]
    imported(rows, "same-photos.zarr", reversed_)
    imported(rows[:-1], "fewer.zarr", reversed_[:-1])
    imported([row | {"image": f"new-{row['image']}"} for row in rows], "new.zarr", reversed_)
    if older:
        make_older("r")
    for command in ("evaluate", "report"):
        assert "other features" in cli(command, "r", "--cache", "fewer.zarr", fails=True).stderr
    shutil.rmtree("c.zarr")
    assert "for 96 of the same photos" in cli("evaluate", "r", "--cache", "same-photos.zarr", fails=True).stderr
    assert "may come from another model" in cli("evaluate", "r", "--cache", "new.zarr", "--allow-leaks").stderr


@pytest.mark.parametrize(
    "edit",
    [
        ("self.objects(features).softmax", "self.objects(-features).softmax"),
        ("SIGN = 1", "SIGN = -1"),
        ("N * f", "N / f"),
    ],
)
def test_an_edited_head_is_named_and_swept_again(edit, register):
    imported(rows_of())
    command = ("sweep", "c.zarr", "--out", "s", "--head", "mine", "--seed", "0,1", "--epochs", 2)
    register()
    cli(*command)
    old = open_sweep("s").runs[0].path
    register("SIGN = 1", "# A comment, and other work in the same script.\nprint(2)\nSIGN = 1")
    assert "2 already done" in (printed := cli(*command).stderr) and "code" not in printed

    register(*edit)
    assert "has changed" in cli("evaluate", old, fails=True).stderr
    assert "has changed" in cli("train", *command[1:2], "--out", old, *command[4:6], *command[8:], fails=True).stderr
    assert "0 already done" in (printed := cli(*command).stderr) and "has changed" in printed
    assert open_sweep("s").runs[0].path != old and open_run(old) and "2 already done" in cli(*command).stderr


def test_predict_and_report_refuse_an_edited_head(register, extract):
    write_photos(rows := rows_of())
    write_table("t.csv", rows)
    extract("t.csv", "--out", "c.zarr")
    register()
    train("c.zarr", "r", head="mine", epochs=1)
    register("SIGN = 1", "SIGN = -1")
    assert "has changed" in cli("predict", "r", "0.png", fails=True).stderr
    assert "has changed" in cli("report", "r", fails=True).stderr
    make_older("r")
    assert "cannot be checked" in cli("evaluate", "r").stderr
    register("task.states)", "task.states + 1)")
    assert "do not fit the head mine" in cli("evaluate", "r", fails=True).stderr


@pytest.mark.parametrize("tuning", [False, True])
@pytest.mark.slow
def test_overwrite_goes_on_from_its_own_checkpoint(tuning, interrupt, extract):
    write_photos(rows := rows_of())
    write_table("t.csv", rows)
    extract("t.csv", "--out", "c.zarr")
    for out in ("r", "start"):
        train("c.zarr", out, epochs=1, widths=8)

    def again(callback):
        if tuning:
            return finetune("t.csv", "r", start="start", epochs=4, strength="gentle", overwrite=True, callback=callback)
        return train("c.zarr", "r", epochs=4, widths=8, overwrite=True, callback=callback)

    callback, epochs = interrupt(again)
    assert again(callback).history == again(callback).history and epochs == [1, 2, 3, 3, 4, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "draw", ["torch.nn.Dropout(0.5)(batch.features)", "batch.features * np.random.rand() * random.random()"]
)
def test_the_seed_reaches_stock_randomness_and_leaves_the_callers_alone(draw, register, interrupt):
    def states():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
        )

    imported(rows_of())
    register("= batch.features", f"= {draw}")
    settings, before = {"head": "mine", "epochs": 5, "lr": 0.01, "precision": "float32"}, states()
    whole, swept = train("c.zarr", "a", seed=1, **settings), sweep("c.zarr", "s", {"seed": [0, 1]}, **settings)
    assert states() == before
    torch.rand(1), np.random.rand(), random.random()
    interrupt(lambda callback: train("c.zarr", "b", seed=1, callback=callback, **settings))
    assert train("c.zarr", "b", seed=1, **settings).history == whole.history == swept.runs[1].history
    assert whole.history != swept.runs[0].history


@pytest.mark.parametrize("attribute", ["paper", "tuned", "fixed"])
def test_an_unknown_setting_in_a_head_is_named(attribute, register):
    imported(rows_of())
    register("stackable = True", f"{attribute} = {{'epoch': 2}}")
    with pytest.raises(PairspaceError, match=f"head mine.*{attribute}.*'epoch'.*Did you mean 'epochs'"):
        train("c.zarr", "r", head="mine")


def test_train_says_when_few_photos_raise_the_epochs():
    imported(rows_of())
    assert (
        "6 epochs would be too few steps" in cli("train", "c.zarr", "--out", "r", "--widths", 4, "--patience", 1).stderr
    )
    assert "too few steps" not in cli("train", "c.zarr", "--out", "r2", *QUICK).stderr
