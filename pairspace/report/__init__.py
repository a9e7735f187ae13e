"""Tables and plots of runs, sweeps and ablations, in every format that a paper needs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pairspace.report.build import Report, write_report

__all__ = ["Report", "write_report"]


def __getattr__(name: str) -> Any:
    """Load matplotlib only for a whole report, and not for a table in the terminal."""
    if name not in __all__:
        raise AttributeError(name)
    from pairspace.report import build

    return getattr(build, name)
