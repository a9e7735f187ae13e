"""A report as HTML, Markdown, LaTeX and CSV. Users' text stays text in each."""

import base64
import html
import re
import unicodedata
from collections.abc import Mapping, Sequence
from importlib import resources

import jinja2

from pairspace.data.readers.tables import csv_text
from pairspace.report.document import Cell, Difference, Note, Percent, Plot, Range, Section, Table

DPI = 200
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"  # in methods' names, and unknown to pdflatex outside of maths
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi "
    "omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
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
    "†": r"\textsuperscript{\dag}",
    **{letter: f"$\\{name}$" for letter, name in zip(_GREEK, _GREEK_NAMES.split(), strict=True)},
}
_PREAMBLE = r"""\documentclass{article}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx,iftex}
\ifPDFTeX\usepackage[T1]{fontenc}\IfFileExists{lmodern.sty}{\usepackage{lmodern}}{}
\else\usepackage{fontspec}\fi
\newcommand{\fit}[1]{\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{#1}}
\setlength{\parindent}{0pt}\setlength{\parskip}{1em}
% pdflatex shows a character that it cannot set as its code point.
\newcommand{\orcode}[2]{%
  \ifPDFTeX\ifcsname u8:\detokenize{#1}\endcsname\else\DeclareUnicodeCharacter{#2}{(U+#2)}\fi\fi}"""


def to_html(title: str, sections: Sequence[Section], pngs: Mapping[str, bytes]) -> str:
    """One page that needs no other file."""
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["marked_up"] = lambda table: table.styled_rows(html.escape, "<b>{}</b>".format)
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.render(title=title, sections=sections, pngs=pngs)


def to_markdown(title: str, sections: Sequence[Section]) -> str:
    parts = [f"# {_markdown(title)}"]
    for section in sections:
        parts.append(f"## {_markdown(section.title)}")
        for block in section.blocks:
            if isinstance(block, Table):
                rule = ["--:" if block.is_numeric(column) else "---" for column in block.columns]
                header, rows = [*map(_markdown, block.columns)], block.styled_rows(_markdown, "**{}**".format)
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
    tabulars = []
    parts = [r"\begin{document}", rf"{{\LARGE {_latex(title)}}}"]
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
                tabulars += [table_to_latex(block)] if isinstance(block, Table) else []
            elif isinstance(block, Note):
                parts.append((r"\textbf{Note.} " if block.urgent else "") + _latex(block.text))
    unusual = sorted(character for character in set("".join(parts + tabulars)) if not character.isascii())
    preamble = "\n".join([_PREAMBLE, *(rf"\orcode{{{each}}}{{{ord(each):04X}}}" for each in unusual)])
    return "\n\n".join([preamble, *parts, r"\end{document}"]) + "\n"


def table_to_latex(table: Table) -> str:
    """A booktabs tabular, under its caption as a comment."""
    grid = [*map(_latex, table.titles)], *table.styled_rows(_latex, r"\textbf{{{}}}".format)
    header, *rows = (" & ".join(row) + r" \\" for row in grid)
    aligns = "".join("r" if table.is_numeric(column) else "l" for column in table.columns)
    lines = [f"% {_latex(table.caption)}", rf"\begin{{tabular}}{{{aligns}}}", r"\toprule", *_latex_groups(table)]
    return "\n".join([*lines, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}%"]) + "\n"


def _latex_groups(table: Table) -> list[str]:
    cells, rules, end = [], "", 0
    for group, span in table.spans():
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{_latex(group)}}}")
        rules += rf"\cmidrule(lr){{{end + 1}-{end + span}}}" * bool(group)
        end += span
    return [" & ".join(cells) + r" \\", rules] if rules else []


def table_to_csv(table: Table) -> str:
    """Every row, with numbers unrounded and a column for each sd or end of an interval."""
    rows = [
        {title + suffix: part for title, cell in row.items() for suffix, part in _parts(cell).items()}
        for row in table.rows
    ]
    titles = list(dict.fromkeys(title for row in rows for title in row))
    return csv_text([*titles, "Conditions"], ([*(row.get(title) for title in titles), table.caption] for row in rows))


def _parts(cell: Cell) -> Mapping[str, object]:
    if isinstance(cell, Percent | Difference | Range):
        return cell.parts()
    return {"": cell}


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#$~]", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    text = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", unicodedata.normalize("NFC", text)).split())
    escaped = "".join(_LATEX.get(character, character) for character in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # doubled, these would join into one glyph
