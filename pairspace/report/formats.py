"""A report as terminal text, HTML, Markdown, LaTeX and CSV. Users' text stays text in each."""

import base64
import html
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from pairspace.data.tables import csv_text
from pairspace.report.document import Block, Difference, Note, Percent, Plot, Range, Section, Table

_WIDTH = 100  # of a caption or a note in a terminal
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


def blocks_text(blocks: Iterable[Block]) -> str:
    """The tables and notes among the blocks, for a terminal."""
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            parts.append(table_text(block))
        elif isinstance(block, Note):
            parts.append(wrap(f"NOTE: {block.text}" if block.urgent else block.text))
    return "\n\n".join(parts)


def table_text(table: Table) -> str:
    """A table under its caption, for a terminal."""
    rows = table.styled_rows(str, "*{}".format)
    caption = table.caption
    if rows != table.text_rows():
        caption += " Here * stands for bold."
    lines = [wrap(caption)]

    grid = [table.titles, *rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    if groups := _groups_line(table, widths):
        lines.append(groups)
    aligns = [">" if table.is_numeric(column) else "<" for column in table.columns]
    for row in grid:
        cells = [f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _groups_line(table: Table, widths: Sequence[int]) -> str:
    """The name of each group of columns, above its first column."""
    line = ""
    column = 0
    for group, span in table.spans():
        if group:
            start = sum(widths[:column]) + 2 * column
            line = f"{line.ljust(start - 1)} {group}"
        column += span
    return line


def wrap(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)


def to_html(title: str, sections: Sequence[Section], pngs: Mapping[str, bytes]) -> str:
    """One page that needs no other file."""
    import jinja2  # a command that only prints should not wait for it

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
                parts += [_markdown(block.caption), _markdown_table(block)]
            elif isinstance(block, Plot):
                parts += [f"![{block.name}](figures/{block.name}.png)", _markdown(block.caption)]
            elif isinstance(block, Note):
                text = _markdown(block.text)
                parts.append(f"> **Note.** {text}" if block.urgent else text)
    return "\n\n".join(parts) + "\n"


def _markdown_table(table: Table) -> str:
    header = [_markdown(column) for column in table.columns]
    rule = ["--:" if table.is_numeric(column) else "---" for column in table.columns]
    rows = table.styled_rows(_markdown, "**{}**".format)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def to_latex(title: str, sections: Sequence[Section]) -> str:
    """A document that shows each of tables/*.tex and figures/*.pdf."""
    tabulars = []
    parts = [r"\begin{document}", rf"{{\LARGE {_latex(title)}}}"]
    for section in sections:
        parts.append(rf"\section*{{{_latex(section.title)}}}")
        for block in section.blocks:
            if isinstance(block, Table):
                parts.append(_latex_box(block.caption, rf"\input{{tables/{block.name}}}"))
                tabulars.append(table_to_latex(block))
            elif isinstance(block, Plot):
                parts.append(_latex_box(block.caption, rf"\includegraphics{{figures/{block.name}.pdf}}"))
            elif isinstance(block, Note):
                text = _latex(block.text)
                parts.append(rf"\textbf{{Note.}} {text}" if block.urgent else text)
    unusual = sorted(character for character in set("".join(parts + tabulars)) if not character.isascii())
    fallbacks = [rf"\orcode{{{character}}}{{{ord(character):04X}}}" for character in unusual]
    preamble = "\n".join([_PREAMBLE, *fallbacks])
    return "\n\n".join([preamble, *parts, r"\end{document}"]) + "\n"


def _latex_box(caption: str, body: str) -> str:
    return rf"\parbox{{\linewidth}}{{{_latex(caption)}\par\medskip\fit{{{body}}}}}"


def table_to_latex(table: Table) -> str:
    """A booktabs tabular, under its caption as a comment."""
    aligns = "".join("r" if table.is_numeric(column) else "l" for column in table.columns)
    lines = [
        f"% {_latex(table.caption)}",
        rf"\begin{{tabular}}{{{aligns}}}",
        r"\toprule",
        *_latex_groups(table),
        _latex_row(map(_latex, table.titles)),
        r"\midrule",
        *map(_latex_row, table.styled_rows(_latex, r"\textbf{{{}}}".format)),
        r"\bottomrule",
        r"\end{tabular}%",
    ]
    return "\n".join(lines) + "\n"


def _latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _latex_groups(table: Table) -> list[str]:
    """The row that names the groups of columns, and the rules under it. Nothing if there are no groups."""
    cells = []
    rules = ""
    end = 0
    for group, span in table.spans():
        cells.append(rf"\multicolumn{{{span}}}{{c}}{{{_latex(group)}}}")
        if group:
            rules += rf"\cmidrule(lr){{{end + 1}-{end + span}}}"
        end += span
    return [_latex_row(cells), rules] if rules else []


def table_to_csv(table: Table) -> str:
    """Every row, with numbers unrounded and a column for each sd or end of an interval."""
    records = []
    for row in table.rows:
        record: dict[str, object] = {}
        for title, cell in row.items():
            if isinstance(cell, Percent | Difference | Range):
                record |= {title + suffix: part for suffix, part in cell.parts().items()}
            else:
                record[title] = cell
        records.append(record)
    titles = list(dict.fromkeys(title for record in records for title in record))
    return csv_text([*titles, "Conditions"], ([*map(record.get, titles), table.caption] for record in records))


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|#$~]", r"\\\g<0>", " ".join(text.split()))


def _latex(text: str) -> str:
    text = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", unicodedata.normalize("NFC", text)).split())
    escaped = "".join(_LATEX.get(character, character) for character in text)
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # doubled, these would join into one glyph
