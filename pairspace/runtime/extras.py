"""Optional libraries."""

from importlib import import_module
from typing import Any

from pairspace.errors import PairspaceError


class MissingExtra(PairspaceError):
    """An optional library is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{purpose} needs {module}, which is not installed. "
            f'In your clone of pairspace, run: pip install ".[{extra}]"'
        ) from error
