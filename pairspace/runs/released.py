"""Recipes have changed since the first release. The command that made a run then must still find it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pairspace.errors import PairspaceError
from pairspace.runs.folder import RunFolder


def released_heads(folders: Iterable[Path]) -> set[str]:
    """The heads of those runs that the first release began."""
    heads = set()
    for folder in folders:
        with suppress(PairspaceError, KeyError, TypeError):  # whoever trains there says what is wrong with it
            record = RunFolder(folder).record
            heads |= set() if "head_code" in record else {record["settings"]["head"]}
    return heads
