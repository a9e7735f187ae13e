"""A grid of runs in one folder."""

import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pairspace.cluster import Cluster
from pairspace.errors import PairspaceError, counted, some
from pairspace.features import Cache, open_cache
from pairspace.heads import HEADS, Head, find_head
from pairspace.heads.options import settings_of
from pairspace.heads.registry import BUILT_IN, unused_settings
from pairspace.options import show_setting
from pairspace.runs import Run, Sweep, open_sweep
from pairspace.runs.record import MANIFEST, SWEEP_MANIFEST, RunFolder
from pairspace.runs.sweep import ABLATION, ABLATION_SCORES, SWEEP_VERSION
from pairspace.runs.writer import require_tensorboard
from pairspace.runtime.hardware import choose_device, memory_limit
from pairspace.runtime.plugins import PLUGINS, load_plugin
from pairspace.settings import FIELDS, FILE_SETTINGS, Settings
from pairspace.storage.files import PathLike, local_path, read_manifest, write_lock, write_manifest
from pairspace.storage.ownership import discard_report, is_record, is_vacant, require_free, require_ours
from pairspace.train.config import read_settings, recorded_recipe
from pairspace.train.halving import halve
from pairspace.train.learner import Epoch
from pairspace.train.parallel import Plans, TrainingOptions, train_plans
from pairspace.train.plan import Plan, Planner
from pairspace.train.recipes import idle_settings

log = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[Any]]
Key = frozenset[tuple[str, Any]]  # a run's key, as something that can be looked up


def sweep(
    cache: PathLike | Cache,
    out: PathLike,
    grid: Grid | Sequence[Grid] | None = None,
    *,
    recipe: str | None = None,
    config: PathLike | None = None,
    device: str = "auto",
    cuda_graph: bool = True,
    stack: bool = True,
    halving: bool = False,
    cluster: Cluster | None = None,
    tensorboard: bool = False,
    callback: Callable[[Epoch], object] | None = None,
    **settings: Any,
) -> Sweep:
    """Train every combination of the values in `grid`, each with `settings`. Runs already in `out` are kept.

    A list of grids trains each in turn. With `folds`, each combination is trained once for each fold.
    `grid` and `settings` beat the TOML file `config`, which beats the recipe.
    `halving` stops the poor settings early. They are then in the sweep's `stopped`, and not among its `runs`.
    With a `cluster`, the runs are divided among the jobs of an array, and `device` is theirs.
    """
    cache = open_cache(cache)
    folder = local_path(out)
    if tensorboard:
        require_tensorboard()
    memory = math.inf if cluster else memory_limit(choose_device(device))
    planner = Planner(cache, recipe or recorded_recipe(config), memory)
    plans, varying = _plan_grids(planner, _complete_grids(grid, settings, config))
    require_ours(folder, SWEEP_MANIFEST, "sweep", SWEEP_VERSION)
    with write_lock(folder):
        placed = _place(plans, _existing_runs(folder, cache), folder / "runs", varying)
        most_workers = -(-len(placed) // cluster.jobs) if cluster else len(placed)

        def train(wanted: Plans, share: float = 1.0) -> None:
            unfinished = _unfinished(wanted)
            if not unfinished:
                return
            _list_runs(folder, placed)
            options = TrainingOptions(device, cuda_graph, stack, tensorboard, callback, share, most_workers)
            if cluster:
                _submit(cluster, cache, unfinished, options, folder / "jobs")
            else:
                train_plans(cache, unfinished, options)

        chosen, stopped = (_halved_before(folder, placed) or halve(placed, train)) if halving else (placed, [])
        train(chosen)
        _list_runs(folder, chosen, stopped)
    finished = open_sweep(folder)
    for run in finished.runs:
        if run.status == "failed":
            log.warning(f"{run.path.name} failed: {run.failure}.")
    return finished


def _complete_grids(
    grid: Grid | Sequence[Grid] | None, settings: Mapping[str, Any], config: PathLike | None
) -> list[Grid]:
    """Each grid, with an axis of one value for every other setting that was given."""
    grids = grid if isinstance(grid, Sequence) else [grid or {}]
    asked = [_parsed({**_as_axes(settings), **axes}) for axes in grids]
    from_file, file_grid = read_settings(config, [head for axes in asked for head in axes.get("head", ())])
    return [_as_axes(from_file) | file_grid | axes for axes in asked]


def _as_axes(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [value] for name, value in settings.items()}


def _parsed(grid: Grid) -> dict[str, list[Any]]:
    """A grid with its general settings parsed. Each head parses its own options."""
    parsed = {}
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise PairspaceError(f"The grid gives {name} as {values!r}. Give a list of one or more values.")
        parsed[name] = [FIELDS[name].parse(value) for value in values] if name in FIELDS else list(values)
    return parsed


def _plan_grids(planner: Planner, grids: Sequence[Grid]) -> tuple[dict[Key, Plan], list[str]]:
    """The distinct plans of these grids, and the names of the settings that vary among them."""
    varying = []
    for name in dict.fromkeys(name for grid in grids for name in grid):
        values = {show_setting(value) for grid in grids for value in grid.get(name, [None])}
        if len(values) > 1:
            varying.append(name)
    heads = [find_head(name) for grid in grids for name in grid.get("head", [Settings.head])]
    plans = {}
    for grid in grids:
        for given in _combinations(grid, varying, heads):
            plan = planner.plan(given)
            plans[_key(plan)] = plan
    if not plans:
        raise PairspaceError("The list of grids is empty. Give at least one.")
    if len({plan.criterion for plan in plans.values()}) > 1:
        raise PairspaceError("Full and partial labels are scored in different ways. Make a sweep for each.")
    folds = {plan.settings.folds for plan in plans.values()}
    if len(folds) > 1:
        raise PairspaceError("Settings can be compared only on the same folds. Give one number for --folds.")
    if any(folds) and "balance" in varying:
        raise PairspaceError(
            "Folds validate on more evenly balanced photos than the data has, so they cannot judge --balance. "
            "Give one value of it, or leave out --folds."
        )
    if any(folds):
        varying.append("fold")
    return plans, varying


def _combinations(grid: Grid, varying: Sequence[str], heads: Sequence[type[Head]]) -> Iterator[dict[str, Any]]:
    """Every combination, less the settings that do not apply to it although they do to others."""
    for values in itertools.product(*grid.values()):
        given = dict(zip(grid, values, strict=True))
        left_out = idle_settings({name: given.get(name) for name in varying})
        if "head" in varying:
            head = find_head(given.get("head", Settings.head))
            left_out |= {*unused_settings(head), *head.fixed}
            left_out |= {name for other in heads for name in other.reads} - settings_of(head).keys()
        if "feasibility" in varying and given.get("feasibility") is None:
            left_out |= {"threshold", "mask_seen"}
        given = {name: value for name, value in given.items() if name not in left_out}
        for fold in range(given.get("folds") or 1):
            yield given | {"fold": fold}


def _key(plan: Plan | Run) -> Key:
    return frozenset(plan.key.items())


def _existing_runs(folder: Path, cache: Cache) -> list[Run]:
    runs = [Run(path.parent) for path in sorted(folder.glob(f"runs/*/{MANIFEST}"))]
    if any(run.key["source"] != cache.identity for run in runs):
        raise PairspaceError(
            f"The runs in {folder} were trained on another cache, or on an earlier state of {cache.path}. "
            "Choose another --out."
        )
    return runs


def _place(plans: Mapping[Key, Plan], existing: Sequence[Run], parent: Path, varying: Sequence[str]) -> Plans:
    """A folder for each plan. Runs are found by their settings, and a new one is numbered by its place in the grid."""
    known = {_key(run): run.path for run in _with_current_code(existing, plans)}
    placed: dict[Path, Plan] = {}
    for position, (key, plan) in enumerate(plans.items(), 1):
        if key in known:
            placed[known[key]] = plan
            continue
        for number in itertools.count(position):
            folder = parent / _run_name(number, plan, varying)
            if folder not in placed and is_vacant(folder):
                placed[folder] = plan
                break
    ended = {run.path for run in existing if run.status != "training"}
    done = len(placed.keys() & ended)
    log.info(f"{counted(len(placed), 'run')} in the grid: {done} already done, {len(placed) - done} to train.")
    if others := ended - placed.keys():
        log.info(f"{parent} keeps {counted(len(others), 'other run')}, outside this grid's results.")
    for run in existing:
        if run.path in placed:  # runs that are ranked together need one kind of figures, so new ones take the stored
            return {path: replace(plan, exact=run.record.exact) for path, plan in placed.items()}
    return placed


def _run_name(number: int, plan: Plan, varying: Sequence[str]) -> str:
    values = plan.settings.as_dict()
    words = [f"{number:03d}"]
    for name in varying:
        if name in values:
            text = show_setting(values[name])
            words.append(f"{name}={Path(text).stem if name in FILE_SETTINGS else text}")
    return re.sub(r"[^\w.=+-]", "", "_".join(words))[:100]


def _with_current_code(existing: Sequence[Run], plans: Mapping[Key, Plan]) -> list[Run]:
    """The runs that the grid can use. Those of a head that has since been edited stay, and are trained anew."""
    wanted = [run for run in existing if _key(run) in plans]
    usable = [run for run in wanted if not run.code_has_changed]
    stale = {_key(run) for run in wanted} - {_key(run) for run in usable}
    if stale:
        heads = some(sorted({plans[key].settings.head for key in stale}))
        log.warning(
            f"The code of the head {heads} has changed, so it is trained again in {counted(len(stale), 'new folder')}."
        )
    for warning in {warning for run in usable for warning in run.code_warnings()}:
        log.warning(warning)
    return usable


def _list_runs(folder: Path, runs: Plans, stopped: Sequence[dict[str, Any]] = ()) -> None:
    """List these runs as the folder's, and discard what was made of the earlier list."""
    if is_record(folder / ABLATION, "ablation"):
        if "sources_checksum" in (folder / ABLATION).read_text("utf-8", "replace"):
            (folder / ABLATION_SCORES).unlink(missing_ok=True)
        discard_report(folder)
        (folder / ABLATION).unlink()
    require_free(folder, [ABLATION], lambda _: False)
    record: dict[str, Any] = {"runs": [path.name for path in runs]}
    if stopped:
        record["stopped"] = list(stopped)
    with suppress(PairspaceError):
        if read_manifest(folder / SWEEP_MANIFEST, "sweep", SWEEP_VERSION) == record:
            return
    discard_report(folder)
    write_manifest(folder / SWEEP_MANIFEST, "sweep", SWEEP_VERSION, record)


def _halved_before(folder: Path, plans: Plans) -> tuple[Plans, list[dict[str, Any]]] | None:
    """What halving made of these very plans, if the folder records that. A finished sweep keeps its results."""
    with suppress(PairspaceError):
        record = read_manifest(folder / SWEEP_MANIFEST, "sweep", SWEEP_VERSION)
        stopped = record.get("stopped")
        if stopped and {*record["runs"], *(entry["run"] for entry in stopped)} == {path.name for path in plans}:
            return {path: plan for path, plan in plans.items() if path.name in record["runs"]}, stopped
    return None


def _unfinished(plans: Plans) -> Plans:
    return {
        path: plan
        for path, plan in plans.items()
        if not (path / MANIFEST).exists() or RunFolder(path).status == "training"
    }


def _submit(cluster: Cluster, cache: Cache, plans: Plans, options: TrainingOptions, logs: Path) -> None:
    """Divide the plans among the jobs of an array, with the heads that a job could not find by itself."""
    heads = {plan.settings.head: find_head(plan.settings.head) for plan in plans.values()}
    registered = {name: head for name, head in heads.items() if head not in BUILT_IN and head.__module__ not in PLUGINS}
    items = [(path.resolve(), plan) for path, plan in plans.items()]
    size = -(-len(items) // cluster.jobs)
    shares = [dict(items[start : start + size]) for start in range(0, len(items), size)]
    cluster.run(_train_share, [(cache, share, options, list(PLUGINS.values()), registered) for share in shares], logs)


def _train_share(
    cache: Cache, plans: Plans, options: TrainingOptions, plugins: Sequence[Path], heads: Mapping[str, type[Head]]
) -> None:
    """Train one job's plans. A job that was pre-empted comes here again, with some of its runs done."""
    for plugin in plugins:
        load_plugin(plugin)
    HEADS.update(heads)
    train_plans(cache, _unfinished(plans), options)
