"""Our figures beside those of the paper's table 1, with all that is known to differ."""

from collections.abc import Sequence

from pairspace.data.benchmarks import recognise
from pairspace.report.document import Block, Cell, Note, Table, figure_cells
from pairspace.report.groups import Setting, method_title
from pairspace.train.published import TABLE_1_FIGURES, unlike_features, unlike_settings, unlike_vectors


def beside_the_paper(methods: Sequence[Setting]) -> list[Block]:
    """Nothing unless these are runs on a benchmark, scored on test as the paper scores them."""
    scorer, first = methods[0].scorer, methods[0].first
    dataset = scorer.cache(first).dataset
    benchmark = recognise(dataset)
    if not benchmark or first.is_partial or (scorer.world, scorer.topk) != ("open", 1):
        return []
    rows: list[dict[str, Cell]] = []
    others, published = [], TABLE_1_FIGURES[benchmark.name]
    for method in methods:
        title, settings = method_title(method.first), method.first.settings
        ours = figure_cells([evaluation.figures() for evaluation in method.evaluations("test")])
        best = figure_cells([{"auc": max(method.scores("test"))}])["AUC"]
        row: dict[str, Cell] = {"Method": title, **ours, "Best seed": best}
        figures = zip(ours, published.get(title, [None] * len(ours)), strict=True)
        rows.append(row | {f"Published {name}": value for name, value in figures})
        if title in published:
            unlike = [*filter(None, [unlike_vectors(settings, dataset)]), *unlike_settings(settings, dataset)]
            unmasked = title == "KG-SP" and benchmark.name != "ut-zappos" and not scorer.mask(method.first)
            unlike += ["no ConceptNet mask"] * unmasked  # on UT-Zappos it removes nothing
            others += [f"{title}: {', '.join(unlike)}."] * bool(unlike)
    groups = {name: ("pairspace", name) for name in [*ours, "Best seed"]}
    groups |= {f"Published {name}": ("Published", name) for name in ours}
    caption = (
        f"Beside table 1 of the paper, on {benchmark.name}: test split, open world, top-1, in percent. "
        "Ours are mean ± sd over seeds. The published figures are the best of several runs, so the AUC of our best "
        "seed is shown too. It was picked on test, and is no fair estimate."
    )
    notes = [Note(warning, urgent=True)] if (warning := unlike_features(first.extraction)) else []
    notes += [Note(f"Unlike the paper. {' '.join(others)}")] * bool(others)
    return [Table("baselines-published", caption, rows, groups=groups), *notes]
