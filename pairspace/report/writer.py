"""The one writer of reports: a list of sections becomes a folder of files."""

import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

from pairspace.report import formats
from pairspace.report.document import Plot, Section, Table
from pairspace.report.plots import styled
from pairspace.storage.files import atomic, write_lock, write_manifest
from pairspace.storage.ownership import (
    REPORT_MANIFEST,
    REPORT_VERSION,
    remove,
    report_files,
    require_free,
    require_ours,
)

log = logging.getLogger(__name__)

PAGE = "report.html"
_DPI = 200


def require_report_folder(folder: Path) -> None:
    """Raise if the folder holds something other than a report. Call it before the work that a report needs."""
    require_ours(folder, REPORT_MANIFEST, "report")


def write_sections(folder: Path, title: str, sections: Sequence[Section]) -> Path:
    """Write a report in every format, in place of any earlier one, and return the path of its page."""
    files = _contents(title, sections)
    with write_lock(folder):
        earlier = report_files(folder)
        require_free(folder, files, earlier.__contains__)
        remove(folder, earlier.__contains__)  # or they could pass for part of this report
        write_manifest(folder / REPORT_MANIFEST, "report", REPORT_VERSION, {"files": sorted(files)})
        for name, content in files.items():
            with atomic(folder / name, durable=False) as temporary:
                temporary.write_bytes(content)
    return folder / PAGE


def _contents(title: str, sections: Sequence[Section]) -> dict[str, bytes]:
    """Each file of a report, by its path in the folder."""
    texts = {"report.md": formats.to_markdown(title, sections), "report.tex": formats.to_latex(title, sections)}
    figures = {}
    pngs = {}
    for section in sections:
        for block in section.blocks:
            if isinstance(block, Table):
                texts[f"tables/{block.name}.csv"] = formats.table_to_csv(block)
                texts[f"tables/{block.name}.tex"] = formats.table_to_latex(block)
            elif isinstance(block, Plot):
                figures[f"figures/{block.name}.pdf"] = _render(block, "pdf")
                pngs[block.name] = _render(block, "png")
                figures[f"figures/{block.name}.png"] = pngs[block.name]
    texts[PAGE] = formats.to_html(title, sections, pngs)
    return figures | {name: text.encode("utf-8") for name, text in texts.items()}


@styled
def _render(plot: Plot, extension: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        plot.figure.savefig(buffer, format=extension, dpi=_DPI)
    if extension == "png" and any("Glyph" in str(warning.message) for warning in caught):
        log.warning(f"The figure {plot.name} has characters that its font lacks. Set font.family in matplotlibrc.")
    return buffer.getvalue()
