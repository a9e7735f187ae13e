"""`fit` beside scikit-learn, on real photos that are held out from the whole of it.

Extracting the photos takes some minutes. PAIRSPACE_BENCH_DATA names a folder that keeps them and their caches.
"""

import shutil
import warnings
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench, Timing, show
from benchmarks.inputs import SHARED, kept_folder, zappos_photos
from pairspace.data import Dataset, read_dataset, split_dataset
from pairspace.data.leaks import group_numbers
from pairspace.extract import extract
from pairspace.extract.encoder import PhotoEncoder
from pairspace.features import Cache, open_cache
from pairspace.fit import check_labels, fit
from pairspace.fit.examples import readable_layers
from pairspace.report.document import Percent
from pairspace.runs import Estimate, Run, evaluate_photos
from pairspace.runs.classifier import Classifier
from pairspace.train import train

Figures = dict[str, float]

_SETS = {"vegnet": ("", "vegnet", "{object}/{state}", None), "myntra": ("myntra", "myntra/labels.csv", None, "96x128")}
_HELD_OUT = 0.2
_STRANGERS = 300  # photos of each other data set
_STRENGTHS = (0.001, 0.003, 0.01, 0.03, 0.1, 1.0)
_MYNTRA_STRENGTH = (
    0.003  # it beat 0.001 and 0.01 for states, on a fifth of the training photos. Each try takes minutes.
)


def vegnet(bench: Bench) -> None:
    whole, seeds = _cache(bench, "vegnet"), range(3)
    strangers = _strangers(bench, whole, "myntra")
    for title, most in (("all photos", None), ("five photos a pair", 5)):
        rows = []
        for seed in seeds:
            cache = _relabelled(bench, whole, _held_out(whole, seed, most))
            run = fit(cache, bench.scratch / "run", seed=seed, overwrite=True)
            rows.append(_over_pairs(cache, run, seed) | _figures(run, strangers))
        _table(f"VegNet, {title}: {len(cache.dataset.rows('train')):,} to learn from in the last seed", rows)
    found = [_found_mistakes(bench, whole, seed) for seed in seeds]
    print(f"- Of 20 states changed on purpose, those among the first 40 suspects, by seed: {found}")


def myntra(bench: Bench) -> None:
    whole = _cache(bench, "myntra")
    cache = _relabelled(bench, whole, _held_out(whole, 0))
    run = fit(cache, bench.scratch / "run")
    strangers = _strangers(bench, whole, "vegnet")
    figures = _states_times_objects(cache, run, 0) | _figures(run, strangers)
    _table(f"Myntra: {len(cache.dataset.rows('train')):,} photos to learn from", [figures])


def against_train(bench: Bench) -> None:
    """`train` learns from about half of the photos, and `fit` from all. Myntra takes minutes, and is timed once."""
    commands = {"train": train, "fit, with its report": partial(fit, all_photos=True)}
    small, large = (
        {name: partial(_anew, command, cache, bench) for name, command in commands.items()}
        for cache in (_cache(bench, "vegnet"), _cache(bench, "myntra"))
    )
    show("VegNet, from a cache", bench.race(small, min(bench.repeats, 3)), "s", float, slower=True)
    timings = {name: Timing([bench.seconds(job)], "") for name, job in large.items()}
    show("Myntra, from a cache", timings, "s", float, slower=True)


def _figures(run: Run, strangers: dict[str, Tensor]) -> Figures:
    tested, estimate, classifier = evaluate_photos(run), Estimate(run).answers.figures(), Classifier(run)
    named = {name: classifier.top_pairs(features, 1) for name, features in strangers.items()}
    figures = tested.answers.figures()
    return {
        "fit": figures["accuracy"],
        "Its report's estimate": estimate["accuracy"],
        "The estimate's distance from it": abs(estimate["accuracy"] - figures["accuracy"]),
        "Expected calibration error": figures["calibration_error"],
        "Unsure, of its own": tested.unsure.mean(),
        **{f"Unsure, of {name}": np.mean([*map(bool, top.reasons)]) for name, top in named.items()},
    }


def _over_pairs(cache: Cache, run: Run, seed: int) -> Figures:
    learnt, tested = _standardised(cache, run)
    labels, truth = map(cache.dataset.true_pairs, ("train", "test"))
    return {
        f"Logistic regression over pairs, {name}": np.mean(
            _regression(learnt, labels, own, seed).predict(tested) == truth
        )
        for name, own in (("C = 1", (1.0,)), ("C by validation", _STRENGTHS))
    }


def _states_times_objects(cache: Cache, run: Run, seed: int) -> Figures:
    learnt, tested = _standardised(cache, run)
    kinds = zip(cache.dataset.labels("train"), cache.dataset.labels("test"), strict=True)
    hits = [_regression(learnt, labels, [_MYNTRA_STRENGTH], seed).predict(tested) == truth for labels, truth in kinds]
    return {f"A regression for states times one for objects, C = {_MYNTRA_STRENGTH}": np.all(hits, axis=0).mean()}


def _standardised(cache: Cache, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """The training and the test features of the layers that `fit` read."""
    from sklearn.preprocessing import StandardScaler

    learnt, tested = (cache.features(run.settings.layers, cache.dataset.rows(split)) for split in ("train", "test"))
    scaler = StandardScaler().fit(learnt)
    return scaler.transform(learnt), scaler.transform(tested)


def _regression(features: np.ndarray, labels: np.ndarray, strengths: Sequence[float], seed: int):
    """C rises until the accuracy on held-out training photos clearly falls, and the best one learns from them all."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    scores, folds = {strengths[0]: 0.0}, StratifiedKFold(shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of rare classes
        for strength in strengths if len(strengths) > 1 else ():
            model = LogisticRegression(C=strength, max_iter=1000)
            scores[strength] = cross_val_score(model, features, labels, cv=folds).mean()
            if scores[strength] < max(scores.values()) - 0.005:
                break
        return LogisticRegression(C=max(scores, key=scores.get), max_iter=1000).fit(features, labels)


def _found_mistakes(bench: Bench, whole: Cache, seed: int) -> int:
    """Each photo gets another state that its object has, which is the hardest kind of mistake to see."""
    dataset, rng = whole.dataset.with_splits(np.zeros_like(whole.dataset.splits)), np.random.default_rng(seed)
    changed, states = rng.choice(len(dataset), 20, replace=False), dataset.states.copy()
    for row in changed:
        states[row] = rng.choice(np.setdiff1d(np.flatnonzero(dataset.seen[:, dataset.objects[row]]), states[row]))
    suspects = check_labels(_relabelled(bench, whole, replace(dataset, states=states)), seed=seed).suspects
    return len({each.row for each in suspects[:40]} & {*changed.tolist()})


def _held_out(whole: Cache, seed: int, most: int | None = None) -> Dataset:
    """A random fifth in the test split, with copies of one file on one side. `most` limits each pair's others."""
    dataset, rng = whole.dataset, np.random.default_rng(seed)
    groups = group_numbers(dataset, whole.fingerprints)
    tested = (rng.random(groups.max() + 1) < _HELD_OUT)[groups]
    dataset = dataset.with_splits(2 * tested.astype(np.int8))
    if not most:
        return dataset
    rows, pairs = dataset.rows("train"), dataset.true_pairs("train")
    kept = [rng.permutation(rows[pairs == pair])[:most] for pair in np.unique(pairs)]
    return dataset.subset(np.sort(np.concatenate([*kept, dataset.rows("test")])))


def _relabelled(bench: Bench, whole: Cache, dataset: Dataset) -> Cache:
    """A copy of the cache lends its rows, so that no photo is extracted again."""
    shutil.rmtree(place := bench.scratch / "relabelled", ignore_errors=True)
    shutil.copytree(whole.path, place)
    return extract(dataset, place, size=_SETS[Path(whole.path).stem][3], device="cpu")


def _cache(bench: Bench, name: str) -> Cache:
    """With the split that `pairspace split` gives, which `train` needs."""
    if (place := kept_folder(bench.scratch) / f"{name}.zarr").exists() and Cache(place).complete:
        return open_cache(place)
    dataset = replace(split_dataset(_photos(bench, name)), default_split=True)
    return extract(dataset, place, size=_SETS[name][3], device="cpu")


def _photos(bench: Bench, name: str) -> Dataset:
    into, source, pattern, _ = _SETS[name]
    if not (kept_folder(bench.scratch) / source).exists():
        if not (archive := SHARED / f"{name}.zip").is_file():
            raise SystemExit(f"There is no {archive}. Set PAIRSPACE_TEST_DATA.")
        with zipfile.ZipFile(archive) as zipped:
            zipped.extractall(kept_folder(bench.scratch) / into)
    return read_dataset(kept_folder(bench.scratch) / source, pattern=pattern, split=False)


def _strangers(bench: Bench, whole: Cache, other: str) -> dict[str, Tensor]:
    """Photos of other data sets, as a run on this cache sees them."""
    datasets = {other: _photos(bench, other), "ut-zappos": zappos_photos(bench.scratch / "zappos", _STRANGERS)}
    encoder, layers = PhotoEncoder(whole.spec, None, "cpu"), readable_layers(whole)
    return {name: torch.from_numpy(encoder(_spread(own), layers)[1]) for name, own in datasets.items()}


def _spread(dataset: Dataset) -> list[Path]:
    return [dataset.root / dataset.images[row] for row in np.linspace(0, len(dataset) - 1, _STRANGERS).astype(int)]


def _anew(command: Callable[..., object], cache: Cache, bench: Bench) -> None:
    shutil.rmtree(bench.scratch / "timed", ignore_errors=True)
    command(cache.path, bench.scratch / "timed", device="cpu")


def _table(title: str, seeds: list[Figures]) -> None:
    print(f"\n### {title}\n\n| Percent | Mean ± sd | By seed |\n|---|--:|--:|")
    for name in seeds[0]:
        values = [each[name] for each in seeds]
        print(f"| {name} | {Percent(values)} | {', '.join(f'{100 * value:.1f}' for value in values)} |")
    print(flush=True)
