"""Optional libraries."""

import json
import shlex
from importlib import import_module, metadata
from typing import Any

from pairspace.errors import PairspaceError


class MissingExtra(PairspaceError):
    """An optional library is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtra(f"{purpose} needs {module}, which is not installed. {how_to_install(extra)}") from error


def how_to_install(extra: str) -> str:
    """From where pairspace itself came. Its bare name is never offered, since a package index does not know it."""
    records = (each.read_text("direct_url.json") for each in metadata.distributions(name="pairspace"))
    origin = json.loads(next(filter(None, records), "{}"))
    if vcs := origin.get("vcs_info"):  # older pips refuse a URL with no host
        source = f"{vcs['vcs']}+{origin['url'].replace('file:///', 'file://localhost/')}@{vcs['commit_id']}"
    elif "archive_info" in origin:
        source = origin["url"]
    else:
        return f'In your clone of pairspace, run: pip install ".[{extra}]"'
    return f"Run: pip install {shlex.quote(f'pairspace[{extra}] @ {source}')}"
