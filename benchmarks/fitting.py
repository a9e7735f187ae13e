"""`fit` beside scikit-learn, on real photos that are held out from the whole of it.

Extracting the photos takes some minutes. PAIRSPACE_BENCH_DATA names a folder that keeps them and their runs.
"""

import warnings
import zipfile
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench
from benchmarks.inputs import SHARED, kept_folder
from benchmarks.photo_sets import seen_only
from pairspace import PairspaceError
from pairspace.data import Dataset, read_dataset
from pairspace.data.dataset import TEST, TRAIN
from pairspace.data.text import shot_order
from pairspace.fit import fit
from pairspace.runs import Estimate, Run, evaluate_photos
from pairspace.runs.accuracy import Answers

_STRENGTHS = (0.01, 1.0)
_PROMISES = (0.8, 0.9)


def default_and_quick(bench: Bench) -> None:
    _table(bench, ["cards", "cars", "vegnet", "myntra"], ["default", "quick"])


def best(bench: Bench) -> None:
    _table(bench, ["cards"], ["best"])


def every_fifth(bench: Bench) -> None:
    """VegNet's test split has few specimens. Here each fifth of each pair's shots is the test split in turn."""
    print("\n| Fifth | Accuracy | Estimate | Calibration error | Right, and answered, at 0.8 | At 0.9 |")
    print("|---" * 6 + "|")
    folder = kept_folder(bench.scratch)
    answers = []
    sure_hits: dict[float, list[bool]] = {promise: [] for promise in _PROMISES}
    for fifth in range(5):
        run = fit(_vegnet(folder, fifth), folder / "fit-vegnet-default", overwrite=True)
        answers.append(evaluate_photos(run).answers)
        figures = answers[-1].figures()
        cells = [f"{100 * one['accuracy']:.1f}" for one in (figures, Estimate(run).as_dict())]
        cells += [f"{figures['calibration_error']:.3f}", *(_kept(run, promise) for promise in _PROMISES)]
        print(f"| {fifth + 1} | {' | '.join(cells)} |", flush=True)
        for promise, hits in sure_hits.items():
            with suppress(PairspaceError):
                tested = evaluate_photos(run, min_accuracy=promise)
                hits += tested.answers.hits("pair")[~tested.unsure].tolist()
    arrays = {field.name: [getattr(one, field.name) for one in answers] for field in fields(answers[0])}
    together = replace(answers[0], **{name: np.concatenate(parts) for name, parts in arrays.items()})
    kept = [f"{100 * np.mean(hits):.1f}, {100 * len(hits) / len(together):.0f}" for hits in sure_hits.values()]
    cells = [f"{100 * together.accuracy().value:.1f}", "", f"{together.calibration_error():.3f}", *kept]
    print(f"| All | {' | '.join(cells)} |")


def _table(bench: Bench, names: list[str], recipes: list[str]) -> None:
    """The regressions read the features that `fit` chose. They have the C and the kind that are best on test."""
    titles = ["Set", "Recipe", "Backbone", "Accuracy", "Estimate", "Regression", "Calibration error", "By chance"]
    titles += [f"Right, and answered, at {promise}" for promise in _PROMISES]
    print(f"\n| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    folder = kept_folder(bench.scratch)
    for name in names:
        dataset = _vegnet(folder) if name == "vegnet" else seen_only(name, SHARED, folder)
        for recipe in recipes:
            run = fit(dataset, folder / f"fit-{name}-{recipe}", recipe=recipe, overwrite=True)
            tested = evaluate_photos(run)
            figures = tested.answers.figures()
            shares = [figures["accuracy"], Estimate(run).as_dict()["accuracy"], _regression(run, tested.answers.rows)]
            cells = [name, recipe, run.backbone, *(f"{100 * share:.1f}" for share in shares)]
            cells += [f"{figures['calibration_error']:.3f}", f"{_error_by_chance(tested.answers):.3f}"]
            cells += [_kept(run, promise) for promise in _PROMISES]
            print(f"| {' | '.join(cells)} |", flush=True)


def _error_by_chance(answers: Answers) -> float:
    """The mean calibration error of these probabilities, if each answer were right exactly as often as it says."""
    rng = np.random.default_rng(0)
    errors = []
    for _ in range(200):
        is_right = rng.random(len(answers)) < answers.probabilities
        drawn = replace(answers, named=answers.labels + ~is_right[:, None])
        errors.append(drawn.calibration_error())
    return float(np.mean(errors))


def _kept(run: Run, promise: float) -> str:
    try:
        tested = evaluate_photos(run, min_accuracy=promise)
    except PairspaceError:
        return "refused"
    return f"{100 * tested.as_dict()['accuracy_when_sure']:.1f}, {100 * (1 - tested.unsure.mean()):.0f}"


def _regression(run: Run, tested: np.ndarray) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    cache = run.cache()
    dataset = cache.dataset
    learnt = dataset.rows("train")
    features = cache.features(run.settings.layers)
    features = StandardScaler().fit(features[learnt]).transform(features)
    if features.shape[1] > len(features):  # the same points in fewer columns, which changes no regression
        variances, directions = np.linalg.eigh(features.astype(float) @ features.T)
        features = directions * np.sqrt(variances.clip(min=0))

    def hits(labels: np.ndarray, strength: float) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            model = LogisticRegression(C=strength).fit(features[learnt], labels[learnt])
        return model.predict(features[tested]) == labels[tested]

    pairs = dataset.states * len(dataset.vocabulary.objects) + dataset.objects
    by_label = [np.mean(hits(dataset.states, c) & hits(dataset.objects, c)) for c in _STRENGTHS]
    return float(max(*by_label, *(np.mean(hits(pairs, c)) for c in _STRENGTHS)))


def _vegnet(folder: Path, fifth: int = 4) -> Dataset:
    """One fifth of each pair's shots, in order, are test photos, so that few specimens are in both splits."""
    if not (folder / "vegnet").exists():
        with zipfile.ZipFile(SHARED / "vegnet.zip") as archive:
            archive.extractall(folder)
    dataset = read_dataset(folder / "vegnet", pattern="{object}/{state}", split=False)
    by_name = np.array(sorted(range(len(dataset)), key=lambda row: shot_order(dataset.images[row])))
    pairs = dataset.states * len(dataset.vocabulary.objects) + dataset.objects
    splits = np.full(len(dataset), TRAIN, np.int8)
    for pair in np.unique(pairs):
        rows = by_name[pairs[by_name] == pair]
        splits[rows[len(rows) * fifth // 5 : len(rows) * (fifth + 1) // 5]] = TEST
    return replace(dataset.with_splits(splits), default_split=False)
