"""Records a release, for the tests in this folder to hold every later one to. From the repository's root:

    PYTHONPATH=FOLDER_OF_THE_RELEASE:. python -P -m tests.release.record

It writes tests/fixtures/releases/VERSION.json, the interface, and VERSION.tar.xz, the caches and runs.
Then add VERSION to conftest.py. A release is recorded once: its files are never made again.
"""

import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import pairspace
from pairspace.cli import main
from pairspace.heads import HEADS
from tests.release import interface, stored
from tests.release.own_heads import OWN_HEADS

RELEASES = Path(__file__).resolve().parents[1] / "fixtures/releases"
WORK = Path("/tmp/pairspace-release")  # caches and runs note where they were made, so the place is a neutral one


def describe_release(outputs):
    objects = interface.returned_objects()
    things = {path: interface.find(path) for path in interface.public_paths()}

    def describe(thing):
        """Less what is already said of its class, or of the classes that it inherits from."""
        facts, kind = interface.describe(thing), thing if isinstance(thing, type) else type(thing)
        for base in kind.__mro__:
            if base is not thing and any(base is each for each in things.values()):
                said = interface.describe(base)
                facts = {
                    fact: text for fact, text in facts.items() if fact in ("call", "tuple") or said.get(fact) != text
                }
        return facts

    names = {}
    for path, thing in things.items():
        first = next(other for other in things if things[other] is thing)
        names[path] = describe(thing) if first == path or not callable(thing) else {"same_as": first}
    printed = {}
    for output in outputs.values():
        for command, value in output["printed"].items():
            printed.setdefault(" ".join(interface.key_paths(value)), command)  # one command for each set of keys
    return {
        "exported": interface.exported_names(),
        "names": names,
        "objects": {name: describe(thing) for name, thing in objects.items()},
        "keys": {
            name: " ".join(interface.key_paths(value)) for name, value in interface.returned_keys(objects).items()
        },
        "settings": interface.describe_settings(),
        "commands": interface.describe_commands(main),
        "json": {command: keys for keys, command in printed.items()},
    }


def _packed(member):
    """A report's pictures and page are left out, for their size."""
    bulky = "/report/" in member.name and member.name.endswith((".png", ".pdf", ".html"))
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return None if bulky else member


def record():
    HEADS.update(OWN_HEADS)
    RELEASES.mkdir(exist_ok=True)
    WORK.mkdir()
    try:
        with chdir(WORK):
            expected = stored.write_all()
            Path("expected.json").write_text(json.dumps(expected))
            with tarfile.open(RELEASES / f"{pairspace.__version__}.tar.xz", "x:xz", preset=9) as archive:
                archive.add(".", filter=_packed)
            described = describe_release(expected["outputs"])
    finally:
        shutil.rmtree(WORK)
    (RELEASES / f"{pairspace.__version__}.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    record()
