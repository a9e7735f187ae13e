"""Reading a report's tables back."""

import csv

from pairspace.report.document import Table


def tables(report):
    return {block.name: block for section in report.sections for block in section.blocks if isinstance(block, Table)}


def rows(report, name):
    with (report.path.parent / f"tables/{name}.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))
