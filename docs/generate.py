"""Writes the two pages of reference from the code: python -m docs.generate"""

import dataclasses
import importlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import click

from pairspace.cli import main
from pairspace.cli.help import option_groups

_NOTICE = "<!-- Written by `make docs`, from the code. Edit the code. -->"
PACKAGES = ("data", "extract", "features", "feasibility", "heads", "runs", "train", "fit", "eval", "report")
PACKAGES += ("export", "entail")
_SHARED_BY = 3  # commands, from which an option is described only once
_COMMANDS = """\
# Commands

This page lists every command with its options, as `pairspace COMMAND --help` does. [Concepts](concepts.md) defines
the terms. A default stands in square brackets. Options that many commands take are described once, under
[Shared options](#shared-options). `pairspace --plugin FILE COMMAND` first imports a file of your own heads."""
_PYTHON = """\
# Python

Whatever a command does is one call in Python. This page lists the public names, and the members of each class.
`help(NAME)` says more about each, and [Concepts](concepts.md) defines the terms. Bad input raises
`pairspace.PairspaceError`.

```python
from pairspace.extract import extract
from pairspace.runs import evaluate_run
from pairspace.train import train

cache = extract("data/ut-zappos", "caches/ut-zappos.zarr")
run = train(cache, "runs/kgsp", seed=0)
print(evaluate_run(run).figures())
```"""


def commands_page() -> str:
    leaves = {title: [*_leaves(commands)] for title, commands in main.sections.items()}
    uses = Counter(_row(each) for own in leaves.values() for _, command in own for each in _options(command))
    # Where a flag has several meanings, the commonest is the shared one.
    commonest = {row[0].split()[0]: row for row, count in reversed(uses.most_common()) if count >= _SHARED_BY}
    shared, parts = [*commonest.values()], [_NOTICE, _COMMANDS]
    for title, own in leaves.items():
        parts.append(f"## {title}")
        for name, command in own:
            text, _, examples = inspect.cleandoc(command.help).partition("\b")
            usage = " ".join(command.collect_usage_pieces(click.Context(command))[1:])
            rows = [*map(_row, _options(command))]
            common = ", ".join(f"`{flags.split()[0]}`" for flags, meaning in rows if (flags, meaning) in shared)
            parts += [f"### {name}", f"`{f'{name} {usage}'.strip()}`", text.strip()]
            parts.append(f"```sh\n{examples.replace('Example: ', '').strip()}\n```")
            parts.append(_table([row for row in rows if row not in shared]))
            parts.append(common and f"Shared options: {common}.")
    parts += ["## Shared options", "In a command that compares several values of a setting, commas separate them."]
    parts.append(_table(sorted(shared)))
    return "\n\n".join(filter(None, parts)) + "\n"


def python_page() -> str:
    parts = [_NOTICE, _PYTHON]
    modules = [importlib.import_module(f"pairspace.{name}") for name in PACKAGES]
    for module in modules:
        parts += [f"## {module.__name__}", _summary(module)]
        things = {name: getattr(module, name) for name in module.__all__}
        rows = [(name + _arguments(thing), _summary(thing)) for name, thing in things.items() if callable(thing)]
        constants = ", ".join(f"`{name}`" for name, thing in things.items() if not callable(thing))
        parts += [_table(rows, "Name"), constants and f"Constants: {constants}."]
        for name, thing in things.items():
            if inspect.isclass(thing) and (members := _members(thing)):
                parts.append(f"`{name}` has {', '.join(f'`{member}`' for member in members)}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def _leaves(commands: tuple[click.Command, ...], prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for command in commands:
        if isinstance(command, click.Group):
            yield from _leaves(tuple(command.commands.values()), f"{prefix}{command.name} ")
        else:
            yield f"{prefix}{command.name}", command


def _options(command: click.Command) -> list[click.Option]:
    return [option for options in option_groups(command).values() for option in options]


def _row(option: click.Option) -> tuple[str, str]:
    flags, meaning = option.get_help_record(click.Context(main))
    return flags.removesuffix(",...").replace(", --", " or --"), " ".join(re.sub(r"\[x>=\d\]", "", meaning).split())


def _table(rows: list[tuple[str, str]], first: str = "Option") -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in (f"`{name}`", meaning)) for name, meaning in rows]
    return "\n".join([f"| {first} | Meaning |", "|---|---|", *(f"| {line} |" for line in lines)]) if rows else ""


def _members(thing: type) -> list[str]:
    """The public fields, attributes, properties and methods that pairspace gives a class. Methods have brackets."""
    members = {}
    for base in reversed(thing.__mro__):
        if base.__module__.startswith("pairspace."):
            members |= dict.fromkeys(inspect.get_annotations(base), "")
            if inspect.isfunction(init := vars(base).get("__init__")) and not dataclasses.is_dataclass(base):
                members |= dict.fromkeys(re.findall(r"^ +self\.(\w+)(?::.+?)? = ", inspect.getsource(init), re.M), "")
            for name, member in vars(base).items():
                is_method = inspect.isfunction(member) or isinstance(member, classmethod)
                members[name] = "()" if is_method else ""
    return [name + brackets for name, brackets in members.items() if not name.startswith("_")]


def _arguments(thing: object) -> str:
    """Of a function: those that must be given, and dots for any others."""
    if not inspect.isfunction(thing):
        return ""
    every = inspect.signature(thing).parameters.values()
    needed = [each.name for each in every if each.default is each.empty and each.kind is not each.VAR_KEYWORD]
    return f"({', '.join(needed + ['...'] * (len(needed) < len(every)))})"


def _summary(thing: object) -> str:
    return " ".join(inspect.cleandoc(thing.__doc__ or "").split("\n\n")[0].split())


PAGES = {"commands.md": commands_page, "python.md": python_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page(), "utf-8")
