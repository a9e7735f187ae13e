"""The list of the heads that can be trained, with their own options."""

from collections.abc import Sequence

from pairspace.heads import ByBenchmark, find_head
from pairspace.heads.options import head_options
from pairspace.heads.registry import head_names
from pairspace.options import show_setting
from pairspace.report.document import Cell, Note, Table
from pairspace.report.formats import blocks_text


def heads_text(names: Sequence[str] = ()) -> str:
    """The options of the named heads, or of all, for a terminal."""
    return blocks_text(_options_block(name) for name in names or head_names())


def _options_block(name: str) -> Table | Note:
    head = find_head(name)
    rows: list[dict[str, Cell]] = []
    varies_by_benchmark = False
    for option in head_options(head).values():
        if option.name in head.fixed:
            continue
        default = (head.paper | head.tuned).get(option.name, option.default)
        if isinstance(default, ByBenchmark):
            shown = f"{show_setting(default.ut_zappos)}*"
            varies_by_benchmark = True
        else:
            shown = show_setting(default)
        rows.append({"Option": option.name, "Default": shown, "": f"{option.help} Give {option.expected()}.".strip()})
    caption = f"{name} ({head.title})" if head.title else name
    if varies_by_benchmark:
        caption += ". * Other on MIT-States or C-GQA."
    return Table(name, caption, rows) if rows else Note(f"{caption} has no options.")
