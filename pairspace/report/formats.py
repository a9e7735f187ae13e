"""A report as HTML, Markdown, LaTeX and CSV. Users' text stays text in each."""

import base64
import re
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from pairspace.data.readers.tables import csv_text
from pairspace.report.document import Cell, Difference, Note, Percent, Plot, Section, Table

DPI = 200
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # they would be arguments of a \\ before them
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
}
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx,iftex}
\ifPDFTeX\usepackage[T1]{fontenc}\usepackage{lmodern}\else\usepackage{fontspec}\fi
\newcommand{\fit}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\setlength{\parindent}{0pt}\setlength{\parskip}{1em}
\begin{document}"""


def to_html(title: str, sections: Sequence[Section], pngs: Mapping[str, bytes]) -> str:
    """One page that needs no other file."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["kind"] = lambda block: type(block).__name__
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(title=title, sections=sections, pngs=pngs)


def to_markdown(title: str, sections: Sequence[Section]) -> str:
    parts = [f"# {_markdown(title)}"]
    for section in sections:
        parts.append(f"## {_markdown(section.title)}")
        for block in section.blocks:
            if isinstance(block, Table):
                rule = ["--:" if block.is_numeric(column) else "---" for column in block.columns]
                header, *rows = ([*map(_markdown, row)] for row in (block.columns, *block.text_rows()))
                parts += [
                    _markdown(block.caption),
                    "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows)),
                ]
            elif isinstance(block, Plot):
                parts += [f"![{block.name}](figures/{block.name}.png)", _markdown(block.caption)]
            elif isinstance(block, Note):
                parts.append(("> **Note.** " if block.urgent else "") + _markdown(block.text))
    return "\n\n".join(parts) + "\n"


def to_latex(title: str, sections: Sequence[Section]) -> str:
    """A document that shows each of tables/*.tex and figures/*.pdf."""
    parts = [_PREAMBLE, rf"{{\LARGE {_latex(title)}}}"]
    for section in sections:
        parts.append(rf"\section*{{{_latex(section.title)}}}")
        for block in section.blocks:
            if isinstance(block, Table | Plot):
                body = (
                    rf"\input{{tables/{block.name}}}"
                    if isinstance(block, Table)
                    else rf"\includegraphics{{figures/{block.name}.pdf}}"
                )
                parts.append(rf"\parbox{{\linewidth}}{{{_latex(block.caption)}\par\medskip\fit{{{body}}}}}")
            elif isinstance(block, Note):
                parts.append((r"\textbf{Note.} " if block.urgent else "") + _latex(block.text))
    return "\n\n".join([*parts, r"\end{document}"]) + "\n"


def table_to_latex(table: Table) -> str:
    """A booktabs tabular, under its caption as a comment."""
    header, *rows = (" & ".join(map(_latex, row)) + r" \\" for row in (table.columns, *table.text_rows()))
    aligns = "".join("r" if table.is_numeric(column) else "l" for column in table.columns)
    lines = [f"% {_latex(table.caption)}", rf"\begin{{tabular}}{{{aligns}}}", r"\toprule", header, r"\midrule"]
    return "\n".join([*lines, *rows, r"\bottomrule", r"\end{tabular}%"]) + "\n"


def table_to_csv(table: Table) -> str:
    """Every row, with numbers unrounded and a column for each sd or end of an interval."""
    rows = [
        {title + suffix: part for title, cell in row.items() for suffix, part in _parts(cell).items()}
        for row in table.rows
    ]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    return csv_text([*titles, "Conditions"], ([*(row.get(title) for title in titles), table.caption] for row in rows))


def _parts(cell: Cell) -> Mapping[str, object]:
    if isinstance(cell, Percent | Difference):
        return cell.parts()
    return {"": cell}


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#$~]", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in " ".join(text.split()))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # doubled, these would join into one glyph
