"""A program written against a release keeps working: additions pass, and a removal fails."""

import json
from collections import namedtuple
from dataclasses import asdict, make_dataclass
from importlib import import_module
from types import SimpleNamespace

import click
import pytest

from pairspace.cli import main
from pairspace.compat.moved import MOVED
from tests.helpers import cli
from tests.release import interface
from tests.release.interface import command_losses, describe, key_paths, losses, lost_words, settings_losses
from tests.release.stored import run


@pytest.fixture(scope="module")
def objects(written):
    return interface.returned_objects()


@pytest.fixture
def beside_a_file(tmp_path, monkeypatch):
    (tmp_path / interface.VALUE).touch()
    monkeypatch.chdir(tmp_path)


def test_packages_export_their_names(released):
    for package, names in released["exported"].items():
        assert lost_words(names, import_module(package).__all__) == [], package


def test_names_keep_their_paths_and_arguments(released):
    found = []
    for path, facts in released["names"].items():
        thing = interface.find(path)
        found += [f"{path}: {loss}" for loss in losses(thing, facts)]
        assert thing is interface.find(facts.get("same_as", path)), path
    assert found == []


def test_returned_objects_keep_their_members_and_tuples_their_order(released, objects):
    assert [
        f"{name}: {loss}" for name, facts in released["objects"].items() for loss in losses(objects[name], facts)
    ] == []


def test_returned_dicts_keep_their_keys(released, objects):
    for name, value in interface.returned_keys(objects).items():
        assert lost_words(released["keys"].get(name, ""), key_paths(value)) == [], name


def test_a_later_setting_that_is_not_named_is_refused():
    kind = interface.find("pairspace.settings.Settings")
    with pytest.raises(TypeError, match="after the first 47 by name"):
        kind(*kind().as_dict().values())


def test_settings_keep_their_names_defaults_and_order(released):
    assert list(settings_losses(interface.find("pairspace.settings.Settings"), released["settings"])) == []


def test_commands_keep_their_arguments_and_flags(released, beside_a_file):
    commands = released["commands"].items()
    assert [f"{name}: {loss}" for name, usage in commands for loss in command_losses(main, name, **usage)] == []
    assert "version" in cli("--version").stdout
    assert cli("-h").stdout == cli("--help").stdout


def test_json_keeps_its_keys(released, written):
    for command, keys in released["json"].items():
        assert lost_words(keys, key_paths(json.loads(run(command).stdout))) == [], command
    for name, usage in released["commands"].items():
        assert "--json" not in usage["flags"].split() or any(each.startswith(name) for each in released["json"]), name


# The rest shows that those comparisons can fail.


def ours(**members):
    return type("Thing", members.pop("bases", ()), {"__module__": "pairspace.somewhere", **members})


@pytest.mark.parametrize(
    ("now", "loss"),
    [
        (lambda a, b=1, new=0, *, c=2, newer=0, **rest: 0, None),
        (lambda a=0, b=1, c=2, **rest: 0, None),
        (lambda a, *, c=2, **rest: 0, "no longer takes b"),
        (lambda a, b=1, **rest: 0, "no longer takes c"),
        (lambda a, /, b=1, *, c=2, **rest: 0, "no longer takes a"),
        (lambda a, b=1, *, c=2: 0, "no longer takes **rest"),
        (lambda a, new=0, b=1, *, c=2, **rest: 0, "b is no longer argument 2"),
        (lambda a, *, b=1, c=2, **rest: 0, "b is no longer argument 2"),
        (lambda a, b, *, c=2, **rest: 0, "b is now required"),
        (lambda a, b=1, *, c=3, **rest: 0, "the default of c"),
        (lambda a, b=1, *, c=2, new, **rest: 0, "needs a new argument"),
    ],
)
def test_a_changed_signature_is_noticed(now, loss):
    def before(a, b=1, *, c=2, **rest): ...

    for old, new in ((before, now), (ours(method=before), ours(method=now))):
        found = list(losses(new, describe(old)))
        assert len(found) == bool(loss) and all(loss in each for each in found)


def test_a_lost_member_base_constant_key_or_order_is_noticed():
    pair = ours(bases=(namedtuple("Pair", "a b"),))
    instance = ours()()
    instance.size = 1
    for before, after in [
        (ours(method=lambda self: 0), ours()),
        (ours(size=property(len)), ours()),
        (ours(size=property(len)), ours(size=lambda self: 0)),
        (ours(__init__=lambda self, a: None), ours(__init__=lambda self, b: None)),
        (instance, SimpleNamespace()),
        (ours(bases=(ValueError,)), ours(bases=(Exception,))),
        (pair, namedtuple("Pair", "b a")),
        (pair(1, 2), namedtuple("Pair", "a b c")(1, 2, 3)),
        (pair(1, 2), SimpleNamespace(a=1, b=2)),
        ((1, 2), (1, 2, 3)),
        (("train", "val"), ("val", "train")),
        (-1, 0),
    ]:
        assert list(losses(after, describe(before))) and not list(losses(before, describe(before)))
    keys = " ".join(key_paths([{"pairs": [{"state": 1, "seen": 2}]}]))
    assert lost_words(keys, key_paths([{"pairs": [{"state": 1, "new": 2}]}])) == ["[].pairs[].seen"]
    with pytest.raises(AttributeError):
        interface.find("pairspace.train.gone")


def test_a_lost_or_moved_setting_is_noticed():
    def found(**defaults):
        fields = [(name, int, default) for name, default in defaults.items()]
        return list(
            settings_losses(make_dataclass("S", fields, namespace={"as_dict": asdict}), {"a": "[1, 7]", "b": "[1, 7]"})
        )

    assert not found(a=1, b=1, new=0)
    assert found(a=1) and found(b=1, a=1) and found(a=1, new=1, b=1) and found(a=1, b=2)


def test_a_lost_command_argument_or_flag_is_noticed(beside_a_file):
    usual = {
        "files": click.Argument(["files"], nargs=-1, required=True),
        "world": click.Option(["--world"], type=click.Choice(["open", "closed"])),
        "stack": click.Option(["--stack/--no-stack"]),
        "seed": click.Option(["--seed"], multiple=True),
    }

    def group(name="go", **changes):
        return click.Group(commands=[click.Command(name, params=list(filter(None, (usual | changes).values())))])

    usage = interface.describe_commands(group())["go"]
    assert usage == {"line": "FILES...", "flags": "--world=open|closed --stack --no-stack --seed=X..."}
    assert not list(command_losses(group(new=click.Option(["--new"])), "go", **usage))
    for changed in (
        group("renamed"),
        group(files=None),
        group(files=click.Argument(["files"])),
        group(world=None),
        group(world=click.Option(["--world"], type=click.Choice(["open"]))),
        group(world=click.Option(["--world"], is_flag=True)),
        group(stack=click.Option(["--stack"], is_flag=True)),
        group(seed=click.Option(["--seed"])),
        group(new=click.Option(["--new"], required=True)),
    ):
        assert list(command_losses(changed, "go", **usage))


@pytest.mark.parametrize("old", MOVED)
def test_a_moved_module_is_still_where_it_was(old):
    module, homes = import_module(f"pairspace.{old}"), [import_module(f"pairspace.{new}") for new in MOVED[old].split()]
    for home in homes:
        own = {name: thing for name, thing in vars(home).items() if getattr(thing, "__module__", "") == home.__name__}
        assert own and all(getattr(module, name) is thing for name, thing in own.items())
    assert callable(import_module("pairspace.train").finetune)
