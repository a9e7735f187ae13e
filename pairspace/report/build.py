"""Putting a report together, and writing its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import matplotlib

from pairspace.errors import PairspaceError, look_up
from pairspace.features import Cache, open_cache
from pairspace.features.inspection import Data
from pairspace.report.ablations import SECTIONS
from pairspace.report.details import details_section
from pairspace.report.document import Block, Cell, Note, Section, Table
from pairspace.report.entries import ScoreFiles
from pairspace.report.fitted import summary, write_fitted_report
from pairspace.report.folds import folds_section
from pairspace.report.groups import Scorer, Setting, group_runs, read_settings_of, select
from pairspace.report.halving import stopped_table
from pairspace.report.lineup import line_up, runs_of
from pairspace.report.main_table import main_sections
from pairspace.report.plots import STYLE
from pairspace.report.ranking import ranking_section
from pairspace.report.writer import require_report_folder, write_files
from pairspace.runs import Estimate, Run, Sweep, open_run, open_sweep
from pairspace.runs.sweep_folder import MANIFEST as SWEEP_MANIFEST
from pairspace.runs.sweep_folder import read_ablation
from pairspace.settings import FILE_SETTINGS, FINETUNE_SETTINGS, show_setting
from pairspace.storage.files import PathLike
from pairspace.storage.ownership import REPORT_FOLDER

Source = PathLike | Run | Sweep


@dataclass(frozen=True)
class Report:
    """A report that was written: the path of its page, and its contents."""

    path: Path  # of the HTML page; the other formats lie beside it
    sections: list[Section]
    headline: list[Block]  # the main table, or the ablations if there are any, or else the ranking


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
    names: Mapping[str, str] | None = None,
    scores: Sequence[tuple[str, Data, PathLike | Sequence[PathLike]]] = (),
) -> Report:
    """Report on runs, sweeps and ablations, by default in the first one's `report` folder.

    `test` says which settings are scored on the test split: the validation "winner", "all" or "none".
    It is "all" for an ablation's own tables, and "winner" elsewhere. `compare` holds pairs of
    settings such as ("depth=3", "depth=1"). `world` may be "both". `feasibility` replaces each run's own
    mask, as in `evaluate_run`.

    The report is a paper's main table, of methods by data sets, if there are several data sets, `names` or `scores`,
    or with `main_table`. `names` renames heads, sources and data sets. Each of `scores` is a method's name, a data
    set or cache, and files that score its test split, one for each seed.

    A run that `fit` made has a report of its own, on its cross-validation.
    """
    given = sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]
    opened = [_open(source) for source in given]
    if not opened and not (scores and out):
        raise PairspaceError("There is nothing to report on. Give a run or a sweep, or --scores and --out.")
    folder = Path(out) if out else opened[0].path / REPORT_FOLDER
    require_report_folder(folder)
    look_up(dict.fromkeys(("winner", "all", "none")), test or "winner", "choice for --test")

    masking = {"feasibility": feasibility, "threshold": threshold, "mask_seen": mask_seen}
    for run in (run for source in opened for run in runs_of(source) if run.is_fitted):
        others = (opened[1:], world != "open", topk != 1, test, compare, main_table, names, scores, allow_leaks)
        if any(others) or any(value is not None for value in masking.values()):
            run.require_trained("Its report stands alone, and takes only --out and --cache. Leave out the rest.")
        sections = write_fitted_report(Estimate(run), folder, cache)
        return Report(folder / "report.html", sections, summary(Estimate(run)))
    new_scorer = partial(Scorer, world, topk, open_cache(cache) if cache else None, device, allow_leaks, masking)
    methods, columns = line_up(opened, [ScoreFiles(*each) for each in scores], names or {}, new_scorer)
    with matplotlib.rc_context(STYLE):
        if main_table or names or scores or len(columns) > 1:
            if test == "all" or compare:
                raise PairspaceError(
                    "A main table shows only the settings that validation chose. For --test all and --compare, "
                    "report on the runs of one data set, without --name, --scores or --main-table."
                )
            sections = main_sections(methods, columns, "val" if test == "none" else "test")
            headline = [section for section in sections if section.title == "Main table"][:1]
            subjects = list(columns)
        else:
            sections, headline = _one_data_set(opened, new_scorer(), test, compare)
            subjects = [source.path.resolve().name for source in opened]
        write_files(folder, f"pairspace report: {', '.join(subjects)}", sections)
    return Report(folder / "report.html", sections, [block for part in headline for block in part.blocks])


def _one_data_set(
    sources: Sequence[Run | Sweep], scorer: Scorer, test: str | None, compare: Sequence[tuple[str, str]]
) -> tuple[list[Section], list[Section]]:
    """All the sections, and those of the headline."""
    runs = [run for source in sources for run in runs_of(source)]
    if any(run.settings.folds for run in runs):
        if test not in (None, "none") or compare:
            raise PairspaceError(
                "Folds never see the test split, and are compared with the best. Leave out --test and --compare."
            )
        sections = headline = [folds_section(runs, scorer)]
    else:
        settings = group_runs(runs, scorer)
        winner = settings[0]
        test = test if len(scorer.cache(winner.runs[0]).dataset.rows("test")) else "none"
        pairs = [(select(settings, first), select(settings, second)) for first, second in compare]
        ablations = _ablation_sections(sources, scorer, ("val", "test") if test in (None, "all") else ("val",))
        ranking = ranking_section(settings, test or "winner", pairs)
        details = details_section(winner, "val" if test == "none" else "test")
        sections, headline = [*ablations, ranking, details, _provenance(winner)], ablations or [ranking]
    if halved := [source for source in sources if isinstance(source, Sweep) and source.stopped]:
        tables: list[Block] = [stopped_table(each, f"stopped-{place}") for place, each in enumerate(halved, 1)]
        sections = [*sections, Section("Stopped early", tables)]
    if notes := scorer.warn():
        sections = [Section("Warnings", [*notes]), *sections]
    return sections, headline


def _open(source: Source) -> Run | Sweep:
    if isinstance(source, Sweep):
        return source
    if not isinstance(source, Run) and Path(source).suffix.lower() in (".npz", ".npy") and Path(source).is_file():
        raise PairspaceError(f"{source} is a file of scores. Give it as --scores METHOD DATASET FILE, quoting any *.")
    return (
        open_sweep(source)
        if not isinstance(source, Run) and Path(source, SWEEP_MANIFEST).exists()
        else open_run(source)
    )


def _ablation_sections(sources: Sequence[Run | Sweep], scorer: Scorer, splits: Sequence[str]) -> list[Section]:
    found: dict[str, Sweep] = {}
    for source in sources:
        kind = read_ablation(source.path).get("kind")
        if isinstance(source, Sweep) and kind and found.setdefault(kind, source) is not source:
            raise PairspaceError(
                f"{found[kind].path} and {source.path} are both {kind} ablations. Make a report for each."
            )
    return [look_up(SECTIONS, kind, "ablation")(source, scorer, splits) for kind, source in found.items()]


def _provenance(setting: Setting) -> Section:
    run = setting.runs[0]
    values = {name: show_setting(value) for name, value in read_settings_of(run).items()} | {"seed": setting.seeds}
    values |= {name: Path(values[name]).name for name in FILE_SETTINGS if name in values}
    values = {name: value for name, value in values.items() if run.record["finetuned"] or name not in FINETUNE_SETTINGS}
    if run.settings.relative_lr:
        del values["backbone_lr"]  # which it replaces
    values |= {"plugin": Path(run.record["plugin"]).name} if run.record.get("plugin") else {}
    extraction = {key: _plain(value) for key, value in run.extraction.items() if key != "weights_file"}
    sources = {
        "Settings": values | {"epochs kept": ", ".join(str(each.best_epoch) for each in setting.runs)},
        "Features": {"cache": run.record["cache"]["identity"][:16]} | extraction,
        "Trained with": run.record["environment"] | run.record["versions"],
    }
    rows: list[dict[str, Cell]] = [
        {"Part": part, "Name": name, "Value": value} for part, items in sources.items() for name, value in items.items()
    ]
    cache = setting.scorer.cache(run)
    skipped = f" {len(cache.skipped):,} unreadable photos were skipped." if cache.skipped else ""
    note = Note(f"Data: {cache.dataset.summary()}.{skipped}")
    return Section("Provenance", [note, Table("provenance", f"How {setting.label} was made.", rows)])


def _plain(value: object) -> str:
    if isinstance(value, dict):
        unused = ("resize", "crop") if value.get("whole") else ("whole",)  # of a preprocessing
        return ", ".join(f"{key} {show_setting(item)}" for key, item in value.items() if key not in unused)
    return "; ".join(map(_plain, value)) if isinstance(value, list) else str(value)
