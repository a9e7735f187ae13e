"""Choosing the sections that some runs, sweeps and files of scores call for, and having them written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pairspace.errors import PairspaceError, look_up
from pairspace.features import Cache, open_cache
from pairspace.features.cache import Data
from pairspace.report.ablations import ablation_sections
from pairspace.report.details import details_section, provenance_section
from pairspace.report.document import Block, Note, Plot, Section
from pairspace.report.fitted import fitted_sections, summary
from pairspace.report.lineup import Column, ScoreFiles, line_up, runs_of, stopped_of
from pairspace.report.main_table import MAIN_TABLE, main_sections
from pairspace.report.old_and_new import comparison_sections
from pairspace.report.quoted import SHIPPED
from pairspace.report.runs import folds_section, ranking_section, stopped_table
from pairspace.report.writer import require_report_folder, write_sections
from pairspace.runs import Estimate, Run, Sweep, open_run, open_sweep
from pairspace.runs.comparison import find_setting, rank_settings
from pairspace.runs.record import SWEEP_MANIFEST
from pairspace.runs.scorer import Scorer
from pairspace.storage.files import PathLike
from pairspace.storage.ownership import REPORT_FOLDER

Source = PathLike | Run | Sweep


@dataclass(frozen=True)
class Report:
    """A report that was written: the path of its page, and its contents."""

    path: Path  # of the HTML page; the other formats lie beside it
    sections: list[Section]
    headline: list[Block]  # the main table, or the ablations if there are any, or else the ranking


class _Contents(NamedTuple):
    """A report that is yet to be written."""

    title: str
    sections: list[Section]
    headline: list[Block]


def write_report(
    sources: Source | Sequence[Source],
    out: PathLike | None = None,
    *,
    world: str = "open",
    topk: int = 1,
    test: str | None = None,
    compare: Sequence[tuple[str, str]] = (),
    cache: PathLike | Cache | None = None,
    device: str = "auto",
    allow_leaks: bool = False,
    feasibility: PathLike | None = None,
    threshold: float | None = None,
    mask_seen: bool | None = None,
    main_table: bool = False,
    published: bool | PathLike = False,
    names: Mapping[str, str] | None = None,
    scores: Sequence[tuple[str, Data, PathLike | Sequence[PathLike]]] = (),
    photos: Data | None = None,
) -> Report:
    """Report on runs, sweeps and ablations, by default in the first one's `report` folder.

    `test` says which settings are scored on the test split: the validation "winner", "all" or "none".
    It is "all" for an ablation's own tables, and "winner" elsewhere. `compare` holds pairs of
    settings such as ("depth=3", "depth=1"). `world` may be "both". `feasibility` replaces each run's own
    mask, as in `evaluate_run`.

    The report is a paper's main table, of methods by data sets, if there are several data sets, `names` or `scores`,
    or with `main_table`. `names` renames heads, sources and data sets. Each of `scores` is a method's name, a data
    set or cache, and files that score its test split, one for each seed. `published` adds rows of quoted figures to it:
    those that pairspace ships, or those of a table.

    A run that `fit` made has a report of its own, on its cross-validation. With a second run it is compared, old
    against new, on labelled `photos` or else on the test split. So are any two runs, if `photos` are given.
    """
    given = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    opened = [_open(source) for source in given]
    if not opened and not (scores and out):
        raise PairspaceError("There is nothing to report on. Give a run or a sweep, or --scores and --out.")
    is_comparison = photos is not None or any(isinstance(source, Run) and source.is_fitted for source in opened)
    if is_comparison and len(opened) == 2 and not out:
        raise PairspaceError("Each run keeps its own report. Say where to write their comparison, with --out.")
    folder = Path(out) if out else opened[0].path / REPORT_FOLDER
    require_report_folder(folder)
    look_up(dict.fromkeys(("winner", "all", "none")), test or "winner", "choice for --test")

    main_table = main_table or bool(published)
    quoted = SHIPPED if published is True else published or None
    masking = {"feasibility": feasibility, "threshold": threshold, "mask_seen": mask_seen}
    fitted = [run for source in opened for run in runs_of(source) if run.is_fitted]
    if fitted or photos is not None:
        runs = [source for source in opened if isinstance(source, Run)]
        others = (
            len(runs) < len(opened),
            runs[2:],
            world != "open",
            topk != 1,
            test,
            compare,
            main_table,
            names,
            scores,
            allow_leaks,
        )
        if any(others) or any(value is not None for value in masking.values()):
            raise PairspaceError(
                "A run from `fit` has a report of its own, or one that compares it with one other run, as --photos "
                "does. Neither is of the seen/unseen protocol. Leave out any further runs, and that protocol's options."
            )
        if len(runs) == 2:
            contents = _comparison_report(runs[0], runs[1], photos or cache, device)
        elif photos is not None:
            raise PairspaceError("--photos compares two runs. For one, use `pairspace evaluate RUN --photos`.")
        else:
            contents = _fitted_report(runs[0], cache)
    else:
        new_scorer = partial(Scorer, world, topk, open_cache(cache) if cache else None, device, allow_leaks, masking)
        methods, columns = line_up(opened, [ScoreFiles(*entry) for entry in scores], names or {}, new_scorer)
        if main_table or names or scores or len(columns) > 1:
            contents = _main_table_report(methods, columns, test, compare, quoted)
        else:
            contents = _runs_report(opened, new_scorer(), test, compare)
    page = write_sections(folder, contents.title, contents.sections)
    return Report(page, contents.sections, contents.headline)


def _open(source: Source) -> Run | Sweep:
    if isinstance(source, Sweep):
        return source
    if isinstance(source, Run):
        return open_run(source)
    path = Path(source)
    if path.suffix.lower() in (".npz", ".npy") and path.is_file():
        raise PairspaceError(f"{source} is a file of scores. Give it as --scores METHOD DATASET FILE, quoting any *.")
    return open_sweep(source) if (path / SWEEP_MANIFEST).exists() else open_run(source)


def _fitted_report(run: Run, cache: PathLike | Cache | None) -> _Contents:
    estimate = Estimate(run)
    return _Contents(f"pairspace model: {run.path.resolve().name}", fitted_sections(estimate, cache), summary(estimate))


def _comparison_report(old: Run, new: Run, photos: Data | None, device: str) -> _Contents:
    sections = comparison_sections(old, new, photos, {"device": device})
    title = f"pairspace models: {old.path.resolve().name} against {new.path.resolve().name}"
    return _Contents(title, sections, sections[0].blocks)


def _main_table_report(
    methods: Sequence[str],
    columns: Mapping[str, Column],
    test: str | None,
    compare: Sequence[tuple[str, str]],
    published: PathLike | None,
) -> _Contents:
    if test == "all" or compare:
        raise PairspaceError(
            "A main table shows only the settings that validation chose. For --test all and --compare, "
            "report on the runs of one data set, without --name, --scores or --main-table."
        )
    sections = main_sections(methods, columns, "val" if test == "none" else "test", published)
    headline = next(section for section in sections if section.title == MAIN_TABLE)
    return _Contents(f"pairspace report: {', '.join(columns)}", sections, headline.blocks)


def _runs_report(
    sources: Sequence[Run | Sweep], scorer: Scorer, test: str | None, compare: Sequence[tuple[str, str]]
) -> _Contents:
    """The report on the runs and sweeps of one data set."""
    runs = [run for source in sources for run in runs_of(source)]
    sweeps = [source for source in sources if isinstance(source, Sweep)]
    if any(run.settings.folds for run in runs):
        if test not in (None, "none") or compare:
            raise PairspaceError(
                "Folds never see the test split, and are compared with the best. Leave out --test and --compare."
            )
        folds = folds_section(runs, scorer)
        sections = [folds]
        headline = [folds]
    else:
        scorer.choose_figures(runs)
        ranked = rank_settings(runs, scorer, [run for sweep in sweeps for run in stopped_of(sweep)])
        winner = ranked[0]
        if not len(scorer.cache(winner.first).dataset.rows("test")):
            test = "none"
        pairs = [(find_setting(ranked, first), find_setting(ranked, second)) for first, second in compare]
        ablations = ablation_sections(sweeps, scorer, ("val", "test") if test in (None, "all") else ("val",))
        plotted = {block.name for section in ablations for block in section.blocks if isinstance(block, Plot)}
        ranking = ranking_section(ranked, test or "winner", pairs, plotted)
        details = details_section(winner, "val" if test == "none" else "test")
        sections = [*ablations, ranking, details, provenance_section(winner)]
        headline = ablations or [ranking]
    if halved := [sweep for sweep in sweeps if sweep.stopped]:
        tables: list[Block] = [stopped_table(sweep, f"stopped-{number}") for number, sweep in enumerate(halved, 1)]
        sections.append(Section("Stopped early", tables))
    if warnings := scorer.warn():
        sections.insert(0, Section("Warnings", [Note(warning, urgent=True) for warning in warnings]))
    subjects = ", ".join(source.path.resolve().name for source in sources)
    blocks = [block for section in headline for block in section.blocks]
    return _Contents(f"pairspace report: {subjects}", sections, blocks)
