"""Tables and plots of runs, sweeps and ablations, in every format that a paper needs."""

from typing import TYPE_CHECKING

from pairspace.runtime.extras import lazy_names

if TYPE_CHECKING:
    from pairspace.report.build import Report, write_report
    from pairspace.report.checks import Check, check
    from pairspace.report.explanation import explain
    from pairspace.report.feasibility import compare_sources
    from pairspace.runs.file_predictions import evaluate_file, evaluate_file_worlds

__all__ = [
    "Check",
    "Report",
    "check",
    "compare_sources",
    "evaluate_file",
    "evaluate_file_worlds",
    "explain",
    "write_report",
]
__getattr__ = lazy_names(
    __name__,
    Report=".build",
    write_report=".build",
    Check=".checks",
    check=".checks",
    explain=".explanation",
    compare_sources=".feasibility",
    evaluate_file="..runs.file_predictions",
    evaluate_file_worlds="..runs.file_predictions",
)
