"""The paper's ablations and tables. Each is a sweep, with a note in its folder that tells a report how to show it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, look_up
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.table import distinct_names
from pairspace.features import Cache, open_cache
from pairspace.features.inspection import Data, read_either
from pairspace.heads import find_head
from pairspace.heads.declaration import settings_of
from pairspace.runs.evaluation import Evaluation, Predictions
from pairspace.runs.released import released_heads
from pairspace.runs.run import Run
from pairspace.runs.sweep_folder import ABLATION, ABLATION_SCORES, FORMAT_VERSION, MANIFEST, Sweep
from pairspace.settings import STRATEGIES, Settings, parse_setting
from pairspace.storage.files import PathLike, local_path, write_manifest
from pairspace.storage.ownership import require_free, require_ours
from pairspace.storage.tensors import has_our_checksum, save_tensors
from pairspace.train import published
from pairspace.train.config import read_settings
from pairspace.train.rates import Trials, choose_rates
from pairspace.train.recipes import recipe_settings
from pairspace.train.sweep import Grid, sweep

log = logging.getLogger(__name__)

SEEDS = (0, 1, 2)
_THRESHOLDS = 50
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
    cache, given = open_cache(cache), _given(options)
    head, recipe = given.get("head", Settings.head), options.get("recipe", "default")
    if "depth" not in find_head(head).reads:
        raise PairspaceError(f"The head {head} has no option `depth`. Declare one, or sweep another of its options.")
    if recipe == "paper" or released_heads(local_path(out).glob("runs/*")) or not len(depths) or not len(seeds):
        return _noted(_sweep("depth", cache, out, {"depth": depths, "seed": seeds}, options), kind="depth")
    usual = Settings().as_dict() | recipe_settings(recipe, find_head(head), cache.dataset)
    arms: list[Grid] = [{"depth": [depth]} for depth in dict.fromkeys(parse_setting("depth", each) for each in depths)]
    if "epochs" not in given and given.get("schedule", usual["schedule"]) == "constant":
        arms = [{**arm, **_until_it_stops(arm["depth"][0], usual["epochs"], given)} for arm in arms]

    def trial(trials: Trials) -> list[Run]:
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
        arms = [
            {**arm, "lr": [rate]} for arm, rate in zip(arms, choose_rates(usual["lr"], len(arms), trial), strict=True)
        ]
    return _noted(_sweep("depth", cache, out, [{**arm, "seed": seeds} for arm in arms], options), kind="depth")


def _until_it_stops(depth: int, epochs: int, given: dict[str, Any]) -> Grid:
    """A linear head gains slowly and unevenly, and its epochs cost little."""
    patience = max(_LEAST_PATIENCE, epochs // 4) * (_LINEAR_PATIENCE if depth == 1 else 1)
    return {"epochs": [_MORE_EPOCHS * epochs]} | ({} if "patience" in given else {"patience": [patience]})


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
    files = (
        [feasibility] if not isinstance(feasibility, Sequence) or isinstance(feasibility, str) else list(feasibility)
    )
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
    (dataset, held), given, folder = read_either(cache), _given(options, heads), local_path(out)
    hidden, released = given.get("partial") not in (None, "none"), released_heads(folder.glob("runs/*"))
    if hidden or dataset.is_partial:
        rows = TABLE_4
    else:
        rows = [row if row["head"] in released else row | _unless_given(row, given) for row in TABLE_1]
    rows = [*rows, *({"head": name} for name in heads if all(row["head"] != name for row in rows))]
    for name in (*heads, *once):
        find_head(name)
        look_up({row["head"]: row for row in rows}, name, "head in this table named")
    grids: list[Grid] = [
        {name: [value] for name, value in row.items()} | {"seed": list(seeds)[: 1 if row["head"] in once else None]}
        for row in rows
        if row["head"] in heads or not heads
    ]
    wordy = any("vectors" in find_head(grid["head"][0]).reads for grid in grids)
    if wordy and recognise(dataset) and not (given.get("vectors") or given.get("text_model")):
        log.warning(
            "The paper's methods read GloVe, word2vec or fastText. Give a folder of those files as --vectors. "
            "Without it they get the cache's text encoder, or else Numberbatch, which is downloaded once."
        )
    held = held or _paper_cache(dataset, folder, options)
    if recognise(dataset) and (warning := published.unlike_features(held.extraction)):
        log.warning(warning)
    finished = _sweep("baselines", held, out, grids, {"recipe": "paper"} | options)
    known = dict.fromkeys(name for grid in grids for name in settings_of(find_head(grid["head"][0])))
    return _noted(finished, kind="baselines", given=[name for name in known if name in given])


def _unless_given(row: dict[str, str], given: dict[str, Any]) -> dict[str, Any]:
    own = _SHORTCUTS.get(row["head"], {}) | ({"select": "closed"} if published.is_closed_world(row) else {})
    return {name: value for name, value in own.items() if name not in given}


def _paper_cache(dataset: Dataset, folder: Path, options: dict[str, Any]) -> Cache:
    from pairspace.extract import extract  # it needs timm

    require_ours(folder, MANIFEST, "sweep", FORMAT_VERSION)
    if not (folder / MANIFEST).exists():  # so that the folder is known as ours once it holds the cache
        folder.mkdir(parents=True, exist_ok=True)
        write_manifest(folder / MANIFEST, "sweep", FORMAT_VERSION, {"runs": None})
    where = {name: options[name] for name in ("device", "cluster") if name in options}
    return extract(dataset, folder / _OWN_CACHE, recipe="paper", backbone=published.BACKBONE, **where)


def scan_thresholds(
    seeds: Sequence[Predictions], mask: Mask, world: str = "open", topk: int = 1
) -> tuple[list[Mask], np.ndarray]:
    """Masks that go from removing nothing to removing nearly all, and [masks, seeds] validation scores."""
    removable = np.isfinite(mask.feasibility.scores) & (mask.mask_seen | ~seeds[0].run.seen)
    scores = np.unique(mask.feasibility.scores[removable])
    if len(scores) < 2:
        thresholds = np.append(scores, 0.0)[:1] - 1
    else:
        step = (scores[-1] - scores[0]) / _THRESHOLDS
        # Rounded, so that a threshold can be typed back exactly as it is printed.
        thresholds = np.unique((scores[0] + step * np.arange(-1, _THRESHOLDS)).round(1 - int(np.floor(np.log10(step)))))
    masks = [replace(mask, threshold=float(threshold)) for threshold in thresholds]
    return masks, np.array([[Evaluation(seed, "val", world, each, topk).score for seed in seeds] for each in masks])


def _sweep(
    kind: str, cache: PathLike | Cache, out: PathLike, grid: Grid | list[Grid], options: dict[str, Any]
) -> Sweep:
    grids = grid if isinstance(grid, list) else [grid]
    heads = [head for each in grids for head in each.get("head", [options["head"]] if "head" in options else [])]
    from_file, file_grid = read_settings(options.get("config"), heads)
    options = {name: value for name, value in options.items() if name != "options"} | options.get("options", {})
    own = dict.fromkeys(name for each in grids for name in each)
    clashes = [name for name in own if name in options or name in from_file] + list(file_grid)
    if clashes:
        raise PairspaceError(f"The {kind} ablation sets its own grid. Leave out {', '.join(clashes)}, or use a sweep.")
    return sweep(cache, out, grid, **options)


def _given(options: dict[str, Any], heads: Sequence[str] = ()) -> dict[str, Any]:
    """With those of the TOML file. A head's option whose name an argument has, such as `heads`, is in `options`."""
    from_file = read_settings(options.get("config"), [options["head"]] if "head" in options else heads)[0]
    return from_file | options | options.get("options", {})


def _noted(finished: Sweep, **note: Any) -> Sweep:
    write_manifest(finished.path / ABLATION, "ablation", FORMAT_VERSION, note)
    return finished
