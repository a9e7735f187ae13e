"""The manual's commands exist with those flags, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import click
import pytest

from docs import generate
from pairspace.cli import main
from tests.helpers import cli

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAM = r"pairspace (?:--plugin \S+ )*"


def commands_in(text):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    return re.findall(rf"{PROGRAM}([a-z].*)", blocks) + re.findall(rf"`{PROGRAM}([a-z][^`]*)`", text)


def every_command(group):
    for command in group.commands.values():
        yield from every_command(command) if isinstance(command, click.Group) else [command]


def test_commands_are_found_after_a_plugin_too():
    text = "`pairspace verify a`\n```sh\npairspace --plugin a.py --plugin b.py sweep c \\\n--gone\n```"
    assert commands_in(text) == ["sweep c --gone", "verify a"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_flags_and_links(page):
    text = page.read_text(encoding="utf-8")
    for line in commands_in(text):
        words, command = shlex.split(line, comments=True), main
        while isinstance(command, click.Group) and words:
            command = command.commands[words.pop(0)]
        known = {"--help", *(flag for option in command.params for flag in (*option.opts, *option.secondary_opts))}
        assert {word for word in words if word.startswith("--")} <= known, line
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("file", generate.PAGES)
def test_the_reference_is_that_of_the_code(file):
    assert (ROOT / "docs" / file).read_text("utf-8") == generate.PAGES[file](), "Run `make docs`."


def test_every_public_name_and_every_option_is_described():
    packages = {path.parent.name for path in ROOT.glob("pairspace/*/__init__.py") if "__all__" in path.read_text()}
    assert packages == set(generate.PACKAGES)
    for page in generate.PAGES.values():
        assert not re.search(r"^\| `.*` \| (?:\[.*\])? \|$|^\| `(\w+)` \| \1\(.*", page(), re.MULTILINE)


def test_help_is_in_groups_and_leaves_a_heads_rare_options_to_set():
    text = cli("train", "--help").stdout
    assert "Train a head" in text and re.search(r"\nMask:\n +--feasibility", text)
    assert "--depth" in text and "--gate-lr" not in text


def test_every_command_has_an_example():
    assert [command.name for command in every_command(main) if "Example: pairspace" not in command.help] == []
