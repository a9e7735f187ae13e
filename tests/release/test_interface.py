"""A program that follows the user docs of a release keeps working. documented.toml lists what they showed."""

import inspect
import json
import re
import tomllib
from importlib import import_module
from pathlib import Path

import click
import pytest
import torch

from pairspace.cli import main
from pairspace.eval import Stream
from pairspace.features import open_cache
from pairspace.heads import Batch
from pairspace.runs import Estimate, evaluate_run, open_run, open_sweep, predict
from pairspace.train import train
from tests.release.conftest import NEWEST
from tests.release.stored import run

DOCUMENTED = tomllib.loads(Path(__file__).with_name("documented.toml").read_text())
on_the_newest_release = pytest.mark.parametrize("version", [NEWEST], indirect=True)


def require_call(module, call):
    """Fails unless the module has a name that can be called as in `train(cache,out,callback=)`."""
    name, *arguments = re.findall(r"\w+=?", call)
    thing = getattr(module, name)
    if arguments:
        signature = inspect.signature(thing)
        by_place = [argument for argument in arguments if not argument.endswith("=")]
        by_name = [argument.removesuffix("=") for argument in arguments if argument.endswith("=")]
        signature.bind(*by_place, **dict.fromkeys(by_name))
        assert list(signature.parameters)[: len(by_place)] == by_place
        assert set(by_name) <= set(signature.parameters)


@pytest.mark.parametrize("package", DOCUMENTED["names"])
def test_names_keep_their_arguments(package):
    for call in DOCUMENTED["names"][package].split():
        require_call(import_module(package), call)


@pytest.mark.parametrize("call", ["gone", "train(out,cache)", "train(cache)", "train(cache,out,gone=)"])
def test_a_changed_call_is_noticed(call):
    with pytest.raises((AttributeError, AssertionError, TypeError)):
        require_call(import_module("pairspace.train"), call)


@pytest.mark.parametrize("name", DOCUMENTED["commands"])
def test_commands_keep_their_flags(name):
    command = main
    for word in name.split():
        command = command.get_command(click.Context(command), word)
    flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
    words = DOCUMENTED["commands"][name].split()
    documented = {flag for word in words for flag in DOCUMENTED["flags"].get(word, word).split()}
    assert documented - flags == set()


@on_the_newest_release
def test_json_keeps_its_keys(written):
    for command, keys in DOCUMENTED["json"].items():
        found = set()
        json.loads(run(f"{command} --json").stdout, object_hook=found.update)
        assert set(keys.split()) - found == set(), command


@on_the_newest_release
def test_objects_keep_their_members(written):
    epochs = []
    trained = train("imported.zarr", "watched", epochs=1, widths=4, callback=epochs.append)
    head = open_run("runs/csp").head()
    (prediction,) = predict("runs/dino", "photos/dry-cup-0.png")
    evaluation = evaluate_run("runs/kgsp")
    objects = {
        "batch": Batch(torch.zeros(1, 2), torch.zeros(1), torch.zeros(1)),
        "dataset": open_cache("extracted.zarr").dataset,
        "encoder": head.text.encoder,
        "epoch": epochs[0],
        "estimate": Estimate("fitted"),
        "evaluation": evaluation,
        "guess": prediction.pairs[0],
        "head": head,
        "prediction": prediction,
        "result": evaluation.result,
        "settings": trained.settings,
        "stream": Stream(trained.seen),
        "sweep": open_sweep("halved"),
        "task": head.task,
        "text": head.text,
    }
    for name, members in DOCUMENTED["members"].items():
        assert [member for member in members.split() if not hasattr(objects[name], member)] == [], name
