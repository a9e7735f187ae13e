"""Tables and plots of runs, sweeps and ablations, in every format that a paper needs."""

from typing import TYPE_CHECKING

from pairspace.lazy import lazy_names

if TYPE_CHECKING:
    from pairspace.report.build import Report, write_report

__all__ = ["Report", "write_report"]
__getattr__ = lazy_names(__name__, Report="build", write_report="build")  # they need matplotlib
