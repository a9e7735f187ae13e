"""A grid of runs in one folder."""

import itertools
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pairspace.cluster import Cluster
from pairspace.errors import PairspaceError, some
from pairspace.features import Cache, open_cache
from pairspace.heads import HEADS, Head, find_head
from pairspace.heads.declaration import settings_of
from pairspace.heads.registry import BUILT_IN, unread_settings
from pairspace.runs.folder import MANIFEST as RUN_MANIFEST
from pairspace.runs.folder import RunFolder
from pairspace.runs.released import released_heads
from pairspace.runs.run import Run
from pairspace.runs.sweep_folder import ABLATION, ABLATION_SCORES, FORMAT_VERSION, MANIFEST, Sweep, open_sweep
from pairspace.runtime.hardware import choose_device, memory_limit
from pairspace.runtime.plugins import PLUGINS, load_plugin
from pairspace.settings import FIELDS, FILE_SETTINGS, Settings, show_setting
from pairspace.storage.files import PathLike, local_path, read_manifest, sole_writer, write_manifest
from pairspace.storage.ownership import (
    discard_report,
    is_record,
    is_vacant,
    require_free,
    require_ours,
)
from pairspace.train.config import read_settings
from pairspace.train.halving import halve
from pairspace.train.loop import Manner, train_plans
from pairspace.train.plan import Plan, Planner
from pairspace.train.recipes import idle_settings
from pairspace.train.recording import Epoch, Watch

log = logging.getLogger(__name__)

Grid = Mapping[str, Sequence[Any]]


def sweep(
    cache: PathLike | Cache,
    out: PathLike,
    grid: Grid | Sequence[Grid] | None = None,
    *,
    recipe: str = "default",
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
    cache, folder = open_cache(cache), local_path(out)
    manner = Manner(device, cuda_graph, Watch(tensorboard, callback).checked(), stack, lock=True)
    fixed: dict[str, Sequence[Any]] = {name: [value] for name, value in settings.items()}
    asked = [_parsed({**fixed, **each}) for each in (grid if isinstance(grid, Sequence) else [grid or {}])]
    from_file, file_grid = read_settings(config, [head for each in asked for head in each.get("head", ())])
    grids = [{name: [value] for name, value in from_file.items()} | file_grid | each for each in asked]
    heads = {name: find_head(name) for each in grids for name in each.get("head", [Settings.head])}
    axes = {name: [value for each in grids for value in each.get(name, [None])] for each in grids for name in each}
    varying = [name for name, values in axes.items() if len(set(map(show_setting, values))) > 1]
    memory = math.inf if cluster else memory_limit(choose_device(device))
    planner = Planner(cache, recipe, memory=memory, released=released_heads(folder.glob("runs/*")))
    plans = {_hashable(plan): plan for each in grids for plan in map(planner.plan, _combinations(each, varying, heads))}
    if not plans:
        raise PairspaceError("The list of grids is empty. Give at least one.")
    if len({plan.criterion for plan in plans.values()}) > 1:
        raise PairspaceError("Full and partial labels are scored in different ways. Make a sweep for each.")
    folds = {plan.settings.folds for plan in plans.values()}
    if len(folds) > 1:
        raise PairspaceError("Settings can be compared only on the same folds. Give one number for --folds.")
    varying += ["fold"] * any(folds)
    require_ours(folder, MANIFEST, "sweep", FORMAT_VERSION)

    with sole_writer(folder):
        existing = [Run(path.parent) for path in sorted(folder.glob(f"runs/*/{RUN_MANIFEST}"))]
        if any(run.key["source"] != cache.identity for run in existing):
            raise PairspaceError(
                f"The runs in {folder} were trained on another cache, or on an earlier state of {cache.path}. "
                "Choose another --out."
            )
        places = _place(plans, _with_current_code(existing, plans), folder / "runs", varying)
        ended = {run.path for run in existing if run.status != "training"}
        done = len(places.keys() & ended)
        log.info(f"{len(places)} runs in the grid: {done} already done, {len(places) - done} to train.")
        if ended - set(places):
            log.info(f"{len(ended - set(places))} other runs stay in {folder / 'runs'}, outside this grid's results.")

        def train(some: Mapping[Path, Plan], share: float = 1.0) -> None:
            if todo := _unfinished(some):
                _begin_grid(folder, [path.name for path in places])
                abreast = -(-len(places) // (cluster.jobs if cluster else 1))
                _train(cache, todo, manner._replace(share=share, abreast=abreast), cluster, heads, folder / "jobs")

        chosen, stopped = halve(places, train) if halving else (places, [])
        train(chosen)
        _begin_grid(folder, [path.name for path in chosen], stopped)
    finished = open_sweep(folder)
    for run in finished.runs:
        if run.status == "failed":
            log.warning(f"{run.path.name} failed: {run.failure}.")
    return finished


def _begin_grid(folder: Path, names: list[str], stopped: Sequence[dict[str, Any]] = ()) -> None:
    """List these runs as the folder's, and discard what was made of the earlier list."""
    if is_record(folder / ABLATION, "ablation"):
        if "sources_checksum" in (folder / ABLATION).read_text("utf-8", "replace"):
            (folder / ABLATION_SCORES).unlink(missing_ok=True)
        discard_report(folder)
        (folder / ABLATION).unlink()
    require_free(folder, [ABLATION], lambda _: False)
    with suppress(PairspaceError):
        record = read_manifest(folder / MANIFEST, "sweep", FORMAT_VERSION)
        if (record["runs"], record.get("stopped", [])) == (names, [*stopped]):
            return
    discard_report(folder)
    write_manifest(
        folder / MANIFEST, "sweep", FORMAT_VERSION, {"runs": names} | ({"stopped": stopped} if stopped else {})
    )


def _unfinished(plans: Mapping[Path, Plan]) -> dict[Path, Plan]:
    return {
        path: plan
        for path, plan in plans.items()
        if not (path / RUN_MANIFEST).exists() or RunFolder(path).status == "training"
    }


def _train(
    cache: Cache,
    plans: Mapping[Path, Plan],
    manner: Manner,
    cluster: Cluster | None,
    heads: Mapping[str, type[Head]],
    logs: Path,
) -> None:
    if not cluster:
        train_plans(cache, plans, manner)
        return
    size, items = -(-len(plans) // cluster.jobs), [(path.resolve(), plan) for path, plan in plans.items()]
    shares = [dict(items[start : start + size]) for start in range(0, len(items), size)]
    own = {name: head for name, head in heads.items() if head not in BUILT_IN and head.__module__ not in PLUGINS}
    cluster.run(_train_share, [(cache, share, manner, list(PLUGINS.values()), own) for share in shares], logs)


def _train_share(
    cache: Cache, plans: Mapping[Path, Plan], manner: Manner, plugins: Sequence[Path], heads: Mapping[str, type[Head]]
) -> None:
    """In a job, which knows only the built-in heads. One that was pre-empted comes here again, with some runs done."""
    for plugin in plugins:
        load_plugin(plugin)
    HEADS.update(heads)
    train_plans(cache, _unfinished(plans), manner)


def _parsed(grid: Grid) -> dict[str, list[Any]]:
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise PairspaceError(f"The grid gives {name} as {values!r}. Give a list of one or more values.")
    return {
        name: [FIELDS[name].parse(value) if name in FIELDS else value for value in values]
        for name, values in grid.items()
    }


def _combinations(axes: Grid, varying: Sequence[str], heads: Mapping[str, type[Head]]) -> Iterator[dict[str, Any]]:
    """Every combination, less the settings that do not apply to it although they do to others."""
    for values in itertools.product(*axes.values()):
        given = dict(zip(axes, values, strict=True))
        head, unused = (
            heads[given.get("head", Settings.head)],
            idle_settings({name: given.get(name) for name in varying}),
        )
        if "head" in varying:
            unused |= unread_settings(head) | set(head.fixed)
            unused |= {name for other in heads.values() for name in other.reads} - settings_of(head).keys()
        if "feasibility" in varying and given.get("feasibility") is None:
            unused |= {"threshold", "mask_seen"}
        given = {name: value for name, value in given.items() if name not in unused}
        yield from (given | {"fold": fold} for fold in range(given.get("folds") or 1))


def _hashable(plan: Plan | Run) -> tuple[Any, ...]:
    return tuple(sorted(plan.key.items()))


def _with_current_code(existing: Sequence[Run], plans: Mapping[tuple[Any, ...], Plan]) -> list[Run]:
    """The runs that the grid can use. Those of a head that has since been edited stay, and are trained anew."""
    wanted = [run for run in existing if _hashable(run) in plans]
    usable = [run for run in wanted if not run.code_has_changed]
    stale = {_hashable(run): run for run in wanted if run.code_has_changed}
    if stale := {key: run for key, run in stale.items() if key not in map(_hashable, usable)}:
        heads = some(sorted({run.settings.head for run in stale.values()}))
        log.warning(
            f"The code of the head {heads} has changed, so {len(stale)} runs are trained again, in new folders."
        )
    for warning in {warning for run in usable for warning in run.code_warnings()}:
        log.warning(warning)
    return usable


def _place(
    plans: Mapping[tuple[Any, ...], Plan], existing: Sequence[Run], parent: Path, varying: Sequence[str]
) -> dict[Path, Plan]:
    """A folder for each plan. Runs are found by their settings, and a new one is numbered by its place in the grid."""
    known, places = {_hashable(run): run.path for run in existing}, {}
    taken = set(known.values())
    for position, (key, plan) in enumerate(plans.items(), 1):
        values = plan.settings.as_dict()
        shown = {name: show_setting(values[name]) for name in varying if name in values}
        words = [f"{name}={Path(text).stem if name in FILE_SETTINGS else text}" for name, text in shown.items()]
        names = (re.sub(r"[^\w.=+-]", "", "_".join([f"{n:03d}", *words]))[:100] for n in itertools.count(position))
        folder = known.get(key) or next(
            path for name in names if (path := parent / name) not in taken and is_vacant(path)
        )
        taken.add(folder)
        places[folder] = plan
    return places
