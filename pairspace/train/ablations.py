"""The paper's ablations and tables. Each is a sweep, with a note in its folder that tells a report how to show it."""

import logging
import math
import os
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, look_up
from pairspace.extract import extract
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.table import distinct_names
from pairspace.features import Cache, open_cache
from pairspace.features.cache import Data, read_either
from pairspace.heads import find_head
from pairspace.heads.options import parse_for, settings_of
from pairspace.options import show_setting
from pairspace.runs import Run, Sweep
from pairspace.runs.record import SWEEP_MANIFEST
from pairspace.runs.sweep import ABLATION, ABLATION_SCORES, SWEEP_VERSION
from pairspace.settings import STRATEGIES, Settings, parse_setting
from pairspace.storage.files import PathLike, local_path, write_manifest
from pairspace.storage.ownership import require_free, require_ours
from pairspace.storage.tensors import has_our_checksum, save_tensors
from pairspace.train import published
from pairspace.train.config import read_settings, recorded_recipe
from pairspace.train.plan import Planner
from pairspace.train.recipes import choose_recipe, recipe_settings
from pairspace.train.sweep import Grid, sweep

log = logging.getLogger(__name__)

SEEDS = (0, 1, 2)
_RATE_FACTOR, _MOST_RATE_STEPS = 3, 2
_NOISE = 0.01  # times the root of a score is about the spread of seeds: 0.5 points at an AUC of 25, and 0.1 at 1
_MORE_EPOCHS, _LEAST_PATIENCE, _LINEAR_PATIENCE = 25, 3, 4
_OWN_CACHE = "features.zarr"
TABLE_1 = [
    *({"head": head} for head in ("tmn", "aop", "le+", "visprod", "symnet")),
    {"head": "compcos", "train_world": "closed"},
    *({"head": head} for head in ("cge", "compcos", "kgsp")),
]
# Unless given. In full, these would take a CPU from an hour to days.
_SHORTCUTS: dict[str, dict[str, Any]] = {
    "tmn": {"patience": 10, "widths": 16},
    "aop": {"patience": 200},
    "le+": {"patience": 200},
    "visprod": {"patience": 200},
    "symnet": {"patience": 10},
    "cge": {"patience": 50},
}
TABLE_4: list[Any] = [
    *(
        {"head": head, "pseudo_labels": "none"} | addition
        for head in ("cge", "compcos")
        for addition in ({}, {"pseudo_labels": "confident"}, {"entropy": 1})
    ),
    {"head": "kgsp"},
]

Trials = Sequence[tuple[int, float]]  # each an arm's place, and a rate


def ablate_depth(
    cache: PathLike | Cache,
    out: PathLike,
    depths: Sequence[int] = (1, 2, 3, 4, 5),
    seeds: Sequence[int] = SEEDS,
    **options: Any,
) -> Sweep:
    """KG-SP, or another `head`, at each depth, as in the paper's figure 3. `options` are those of `sweep`.

    Each depth trains until it stops improving, at the rate that suits its first seed. The paper recipe keeps its own
    settings, and so does a given `lr`, `epochs` or `patience`.
    """
    cache = open_cache(cache)
    given = _given(options)
    head = given.get("head", Settings.head)
    recipe = choose_recipe(options.get("recipe"), cache.spec)
    if "depth" not in find_head(head).reads:
        raise PairspaceError(f"The head {head} has no option `depth`. Declare one, or sweep another of its options.")
    if recipe == "paper" or not len(depths) or not len(seeds):
        return _noted(_sweep("depth", cache, out, {"depth": depths, "seed": seeds}, options), kind="depth")
    usual = Settings().as_dict() | recipe_settings(recipe, find_head(head), cache.dataset)
    arms: list[dict[str, Any]] = []
    for depth in dict.fromkeys(parse_for(find_head(head), "depth", value) for value in depths):
        arms.append({"depth": [depth]})
        if "epochs" not in given and given.get("schedule", usual["schedule"]) == "constant":
            arms[-1] |= _until_it_stops(depth, usual["epochs"], given)

    def try_rates(trials: Trials) -> list[Run]:
        grids: list[Grid] = [{**arms[arm], "lr": [rate], "seed": seeds[:1]} for arm, rate in trials]
        runs = _sweep("depth", cache, out, grids, options).runs
        for run in runs:
            outcome = run.failure or f"validation {run.selected_by} {100 * run.validation[run.selected_by]:.1f}"
            log.info(f"Depth {run.settings.depth} at a rate of {run.settings.lr:g}: {outcome}.")
        return runs

    if "lr" not in given:
        log.info(
            f"Choosing a learning rate for each depth, by the validation of seed {seeds[0]}. "
            "The trials at other rates stay in the folder, outside the results."
        )
        for arm, rate in zip(arms, choose_rates(usual["lr"], len(arms), try_rates), strict=True):
            arm["lr"] = [rate]
    return _noted(_sweep("depth", cache, out, [{**arm, "seed": seeds} for arm in arms], options), kind="depth")


def choose_rates(usual: float, arms: int, train: Callable[[Trials], Sequence[Run]]) -> list[float]:
    """A rate for each arm. From the usual one it goes up threefold, or else down, while validation clearly gains."""
    scores: list[dict[int, float]] = [{} for _ in range(arms)]  # for each arm, by the steps from the usual rate

    def rate(step: int) -> float:
        return float(f"{usual * _RATE_FACTOR**step:.2g}") if step else usual

    def best_step(arm: int) -> int:
        return max(scores[arm], key=scores[arm].__getitem__)

    def is_clear(arm: int) -> bool:
        first, second = sorted(scores[arm].values(), reverse=True)[:2]
        return first == -math.inf or first - second > _NOISE * math.sqrt(abs(first))

    wanted = [(arm, step) for arm in range(arms) for step in (0, 1)]  # a higher rate ends sooner
    while wanted:
        runs = train([(arm, rate(step)) for arm, step in wanted])
        for (arm, step), run in zip(wanted, runs, strict=True):
            scores[arm][step] = run.validation.get(run.selected_by, -math.inf)
        neighbours = [(arm, best_step(arm) + way) for arm in range(arms) if is_clear(arm) for way in (-1, 1)]
        wanted = [(arm, step) for arm, step in neighbours if step not in scores[arm] and abs(step) <= _MOST_RATE_STEPS]
    return [rate(best_step(arm)) for arm in range(arms)]


def _until_it_stops(depth: int, epochs: int, given: dict[str, Any]) -> dict[str, list[int]]:
    """The epochs and the patience under which a depth trains until it stops improving."""
    axes = {"epochs": [_MORE_EPOCHS * epochs]}
    if "patience" not in given:
        patience = max(_LEAST_PATIENCE, epochs // 4)
        if depth == 1:  # a linear head gains slowly and unevenly, and its epochs cost little
            patience *= _LINEAR_PATIENCE
        axes["patience"] = [patience]
    return axes


def ablate_masking(
    cache: PathLike | Cache,
    out: PathLike,
    feasibility: PathLike | Sequence[PathLike] = (),
    seeds: Sequence[int] = SEEDS,
    *,
    threshold: float = 0.0,
    mask_seen: bool = False,
    heads: Sequence[str] = ("visprod", "kgsp"),
    **options: Any,
) -> Sweep:
    """Each head, trained once with no mask and then scored under each source, as in tables 3 and 7."""
    cache = open_cache(cache)
    files = [feasibility] if isinstance(feasibility, str | os.PathLike) else list(feasibility)
    if not files:
        log.warning("No scores were given, so the heads are shown unmasked only. Add --feasibility FILE.")
    threshold = parse_setting("threshold", threshold)
    sources = distinct_names([read_feasibility(file, cache.dataset.vocabulary) for file in files])
    names = [source.name for source in sources]
    for source in sources:
        Mask(source, threshold, mask_seen).kept(cache.dataset.seen)  # fail before training, not after

    finished = _sweep("masking", cache, out, {"head": heads, "seed": seeds, "feasibility": [None]}, options)
    scores = {str(number): torch.tensor(source.scores) for number, source in enumerate(sources)}
    require_free(finished.path, [ABLATION_SCORES], lambda name: has_our_checksum(finished.path / name))
    checksum = save_tensors(finished.path / ABLATION_SCORES, scores)
    return _noted(
        finished, kind="masking", sources=names, sources_checksum=checksum, threshold=threshold, mask_seen=mask_seen
    )


def ablate_pseudo_labels(cache: PathLike | Cache, out: PathLike, seeds: Sequence[int] = SEEDS, **options: Any) -> Sweep:
    """Each way of guessing missing labels, as in table 5. `options` are those of `sweep`, `partial` among them."""
    guided = _given(options).get("feasibility") not in (None, "none")
    if not guided:
        log.warning("No scores were given, so knowledge-guided sampling is left out. Add --feasibility FILE.")
    grid = {"pseudo_labels": [name for name in STRATEGIES if guided or name != "knowledge"], "seed": seeds}
    return _noted(_sweep("pseudo-labels", cache, out, grid, options), kind="pseudo-labels")


def ablate_options(
    cache: PathLike | Cache,
    out: PathLike,
    rows: Mapping[str, Mapping[str, Any]],
    seeds: Sequence[int] = SEEDS,
    *,
    name: str = "Ours",
    **options: Any,
) -> Sweep:
    """A head as it is, under this `name`, and then with each row's change, as {"Ours without X": {"x": 0}}.

    `options` are those of `sweep`, and hold for every row that does not change them.
    """
    cache = open_cache(cache)
    if not rows or name in rows:
        raise PairspaceError(f"Give at least one --row NAME SETTINGS, under another name than {name}.")
    given = _given(options)
    head = find_head(given.get("head", Settings.head))
    known = settings_of(head)
    varied = {setting: look_up(known, setting, "setting") for change in rows.values() for setting in change}
    if "seed" in varied or "head" in varied:
        raise PairspaceError("Every row has the same head and seeds. Give those as --head and --seed.")
    whole = {setting: value for setting, value in given.items() if setting in known}
    changes = {name: {}, **rows}
    planner = Planner(cache, options.get("recipe") or recorded_recipe(options.get("config")))
    names_by_key: dict[object, str] = {}
    for row, change in changes.items():
        twin = names_by_key.setdefault(frozenset(planner.plan(whole | dict(change)).key.items()), row)
        if twin != row:
            raise PairspaceError(f"The rows {twin} and {row} have the same settings. Change one, or leave it out.")
    grids: list[Grid] = [
        {setting: [value] for setting, value in change.items()} | {"seed": seeds} for change in changes.values()
    ]
    shown = [
        (row, ", ".join(f"{setting}={show_setting(varied[setting].parse(value))}" for setting, value in change.items()))
        for row, change in changes.items()
    ]
    return _noted(_sweep("options", cache, out, grids, options, may_change=varied), kind="options", rows=shown)


def baselines(
    cache: Data,
    out: PathLike,
    seeds: Sequence[int] = SEEDS,
    heads: Sequence[str] = (),
    once: Sequence[str] = (),
    **options: Any,
) -> Sweep:
    """The methods of the paper's table 1, or with partial labels of its table 4, each under its paper recipe.

    Given a data set in place of a cache, it first extracts the paper's features, into `out`.
    `heads` names the methods, which may be from outside the table. Those in `once` get only the first seed.
    `options` are those of `sweep`.
    """
    dataset, features = read_either(cache)
    given = _given(options, heads)
    if given.get("partial") not in (None, "none") or dataset.is_mostly_partial:
        rows = list(TABLE_4)
    else:
        rows = [row | _unless_given(row, given) for row in TABLE_1]
    in_table = {row["head"] for row in rows}
    rows += [{"head": name} for name in heads if name not in in_table]
    for name in (*heads, *once):
        find_head(name)
        look_up({row["head"]: row for row in rows}, name, "head in this table named")
    grids: list[Grid] = []
    for row in rows:
        if row["head"] in heads or not heads:
            its_seeds = list(seeds)[:1] if row["head"] in once else list(seeds)
            grids.append({name: [value] for name, value in row.items()} | {"seed": its_seeds})
    reads_words = any("vectors" in find_head(grid["head"][0]).reads for grid in grids)
    if reads_words and recognise(dataset) and not (given.get("vectors") or given.get("text_model")):
        log.warning(
            "The paper's methods read GloVe, word2vec or fastText. Give a folder of those files as --vectors. "
            "Without it they get the cache's text encoder, or else Numberbatch, which is downloaded once."
        )
    features = features or _paper_cache(dataset, local_path(out), options)
    if recognise(dataset) and (warning := published.unlike_features(features.spec)):
        log.warning(warning)
    finished = _sweep("baselines", features, out, grids, {"recipe": "paper"} | options)
    known = dict.fromkeys(name for grid in grids for name in settings_of(find_head(grid["head"][0])))
    return _noted(finished, kind="baselines", given=[name for name in known if name in given])


def _unless_given(row: dict[str, str], given: dict[str, Any]) -> dict[str, Any]:
    """The settings that a row of table 1 has, less those that the user gave."""
    settings = dict(_SHORTCUTS.get(row["head"], {}))
    if published.is_closed_world(row):
        settings["select"] = "closed"
    return {name: value for name, value in settings.items() if name not in given}


def _paper_cache(dataset: Dataset, folder: Path, options: dict[str, Any]) -> Cache:
    require_ours(folder, SWEEP_MANIFEST, "sweep", SWEEP_VERSION)
    if not (folder / SWEEP_MANIFEST).exists():  # so that the folder is known as ours once it holds the cache
        folder.mkdir(parents=True, exist_ok=True)
        write_manifest(folder / SWEEP_MANIFEST, "sweep", SWEEP_VERSION, {"runs": None})
    where = {name: options[name] for name in ("device", "cluster") if name in options}
    return extract(dataset, folder / _OWN_CACHE, recipe="paper", backbone=published.BACKBONE, **where)


def _sweep(
    kind: str,
    cache: PathLike | Cache,
    out: PathLike,
    grid: Grid | list[Grid],
    options: dict[str, Any],
    may_change: Container[str] = (),
) -> Sweep:
    """Train an ablation's grid, which may vary no setting that was given but those that it `may_change`."""
    grids = grid if isinstance(grid, list) else [grid]
    given_heads = [options["head"]] if "head" in options else []
    heads = [head for axes in grids for head in axes.get("head", given_heads)]
    from_file, file_grid = read_settings(options.get("config"), heads)
    options = {name: value for name, value in options.items() if name != "options"} | options.get("options", {})
    varied = dict.fromkeys(name for axes in grids for name in axes if name not in may_change)
    clashes = [name for name in varied if name in options or name in from_file] + list(file_grid)
    if clashes:
        raise PairspaceError(f"The {kind} ablation sets its own grid. Leave out {', '.join(clashes)}, or use a sweep.")
    return sweep(cache, out, grid, **options)


def _given(options: dict[str, Any], heads: Sequence[str] = ()) -> dict[str, Any]:
    """All that the user gave, in a file too. A head's option with an argument's name, as `heads`, is in `options`."""
    from_file = read_settings(options.get("config"), [options["head"]] if "head" in options else heads)[0]
    return from_file | options | options.get("options", {})


def _noted(finished: Sweep, **note: Any) -> Sweep:
    write_manifest(finished.path / ABLATION, "ablation", SWEEP_VERSION, note)
    return finished
