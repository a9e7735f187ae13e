"""Prints pyproject.toml's dependencies, each pinned to the lowest version that it allows, for `make test-lowest`."""

import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
del extras["faiss-gpu"]  # it installs the same module as faiss-cpu
for requirement in sorted(set(chain(project["dependencies"], *extras.values()))):
    print(requirement.replace(">=", "==", 1))
