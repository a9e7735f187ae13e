"""Writing a report's files."""

import io
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path

from pairspace.report import formats
from pairspace.report.document import Plot, Section, Table
from pairspace.storage.files import atomic, sole_writer, write_manifest
from pairspace.storage.ownership import (
    REPORT_MANIFEST,
    REPORT_VERSION,
    remove,
    report_files,
    require_free,
    require_ours,
)

log = logging.getLogger(__name__)


def require_report_folder(folder: Path) -> None:
    require_ours(folder, REPORT_MANIFEST, "report")


def write_files(folder: Path, title: str, sections: Sequence[Section]) -> None:
    texts = {"report.md": formats.to_markdown(title, sections), "report.tex": formats.to_latex(title, sections)}
    files: dict[str, bytes] = {}
    pngs = {}
    for block in (block for section in sections for block in section.blocks):
        if isinstance(block, Table):
            files[f"tables/{block.name}.csv"] = formats.table_to_csv(block).encode("utf-8")
            texts[f"tables/{block.name}.tex"] = formats.table_to_latex(block)
        elif isinstance(block, Plot):
            files[f"figures/{block.name}.pdf"] = _render(block, "pdf")
            files[f"figures/{block.name}.png"] = pngs[block.name] = _render(block, "png")
    texts["report.html"] = formats.to_html(title, sections, pngs)
    files |= {name: text.encode("utf-8") for name, text in texts.items()}

    with sole_writer(folder):
        earlier = report_files(folder)
        require_free(folder, files, earlier.__contains__)
        remove(folder, earlier.__contains__)  # or they could pass for part of this report
        write_manifest(folder / REPORT_MANIFEST, "report", REPORT_VERSION, {"files": sorted(files)})
        for name, content in files.items():
            with atomic(folder / name, durable=False) as temporary:
                temporary.write_bytes(content)


def _render(plot: Plot, extension: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        plot.figure.savefig(buffer, format=extension, dpi=formats.DPI)
    if extension == "png" and any("Glyph" in str(warning.message) for warning in caught):
        log.warning(f"The figure {plot.name} has characters that its font lacks. Set font.family in matplotlibrc.")
    return buffer.getvalue()
