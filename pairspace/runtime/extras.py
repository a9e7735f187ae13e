"""Imports that wait until they are needed: optional libraries, and our own slow modules."""

import json
import shlex
from collections.abc import Callable
from importlib import import_module, metadata
from typing import Any

from pairspace.errors import PairspaceError


class MissingExtra(PairspaceError):
    """An optional library is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """Import an optional library, or say that `purpose` needs it and how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtra(f"{purpose} needs {module}, which is not installed. {how_to_install(extra)}") from error


def how_to_install(extra: str) -> str:
    """Say how to install an extra from where pairspace itself came. No package index knows its bare name."""
    origin = _origin()
    if vcs := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # older pips refuse a URL with no host
        source = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    elif "archive_info" in origin:
        source = origin["url"]
    else:
        return f'In your clone of pairspace, run: pip install ".[{extra}]"'
    requirement = f"pairspace[{extra}] @ {source}"
    return f"Run: pip install {shlex.quote(requirement)}"


def _origin() -> dict[str, Any]:
    """The installer's record of where pairspace came from, which is empty if it kept none."""
    for distribution in metadata.distributions(name="pairspace"):
        if record := distribution.read_text("direct_url.json"):
            return json.loads(record)
    return {}


def lazy_names(package: str, **modules: str) -> Callable[[str], Any]:
    """Make a package's `__getattr__`, which imports on first use, given each name's module as a relative path."""

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name], package), name)

    return load
