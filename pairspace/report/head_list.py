"""The heads that can be trained, with their own options."""

from collections.abc import Iterator, Sequence

from pairspace.heads import ByBenchmark, find_head
from pairspace.heads.declaration import head_options
from pairspace.heads.registry import head_names
from pairspace.options import show_setting
from pairspace.report.document import Cell, Note, Table


def head_tables(names: Sequence[str] = ()) -> Iterator[Table | Note]:
    for name in names or head_names():
        head, rows = find_head(name), list[dict[str, Cell]]()
        for own in head_options(head).values():
            default = (head.paper | head.tuned).get(own.name, own.default)
            shown = f"{show_setting(default.ut_zappos)}*" if isinstance(default, ByBenchmark) else show_setting(default)
            if own.name not in head.fixed:
                rows.append({"Option": own.name, "Default": shown, "": f"{own.help} Give {own.expected()}.".strip()})
        starred = any(str(row["Default"]).endswith("*") for row in rows)
        caption = name + f" ({head.title})" * bool(head.title) + ". * Other on MIT-States or C-GQA." * starred
        yield Table(name, caption, rows) if rows else Note(f"{caption} has no options.")
