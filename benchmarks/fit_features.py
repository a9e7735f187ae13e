"""`fit` beside scikit-learn's logistic regressions, on synthetic features of kinds that no backbone of ours gives."""

import warnings
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench
from pairspace.data import Dataset, Vocabulary
from pairspace.features import write_cache
from pairspace.fit import fit
from pairspace.runs import evaluate_photos

_SHAPE = (5, 6)
_TRAINING, _TEST, _WIDTH = 900, 4000, 96
_STRENGTHS = (0.01, 0.1, 1.0, 100.0)


def against_regressions(bench: Bench) -> None:
    """Each regression has the C that is best on the test photos, which flatters it."""
    print("\n| Synthetic features | fit | A regression for each label | One over pairs |\n|---|--:|--:|--:|")
    rng = np.random.default_rng(0)
    labels = [rng.integers(count, size=_TRAINING + _TEST).astype(np.int32) for count in _SHAPE]
    pairs = labels[0] * _SHAPE[1] + labels[1]
    for kind, features in _kinds(*labels, pairs, rng).items():
        splits = np.repeat(np.int8([0, 2]), [_TRAINING, _TEST])
        vocabulary = Vocabulary(*(tuple(map(str, range(count))) for count in _SHAPE))
        dataset = Dataset(
            Path(), vocabulary, tuple(map(str, rng.permutation(len(pairs)))), *labels, splits, np.empty(0)
        )
        cache = write_cache(bench.scratch / "cache", dataset.with_splits(splits), features, kind, overwrite=True)
        ours = evaluate_photos(fit(cache, bench.scratch / "run", overwrite=True)).answers.figures()["accuracy"]
        by_label = max(np.mean(_hits(features, labels[0], c) & _hits(features, labels[1], c)) for c in _STRENGTHS)
        by_pair = max(np.mean(_hits(features, pairs, c)) for c in _STRENGTHS)
        print(f"| {kind} | {100 * ours:.1f} | {100 * by_label:.1f} | {100 * by_pair:.1f} |", flush=True)


def _kinds(states: np.ndarray, objects: np.ndarray, pairs: np.ndarray, rng: np.random.Generator) -> dict:
    def traces(labels: np.ndarray) -> np.ndarray:
        return rng.normal(size=(labels.max() + 1, _WIDTH))[labels]

    noise = rng.normal(size=(len(pairs), _WIDTH))
    plain = 0.3 * (traces(states) + traces(objects)) + noise
    shared_noise = 10 * rng.normal(size=(len(pairs), 8)) @ rng.normal(size=(8, _WIDTH))
    return {
        "Signed": plain,
        "Signed, under strong shared noise": plain + shared_noise,
        "Positive, under strong shared noise": plain + shared_noise + 200,
        "With one huge idle column": np.column_stack([plain, 1e7 * rng.normal(size=len(pairs))]),
        "Columns of every scale": plain * 10 ** rng.uniform(-6, 6, _WIDTH),
        "Heavy tails": plain - noise + rng.standard_t(3, noise.shape),
        "Sparse": (1.3 * plain - 0.3 * noise - 1).clip(min=0),
        "A look for each pair": 0.4 * traces(pairs) + noise,
        "The same, under strong shared noise": 0.4 * traces(pairs) + noise + shared_noise,
    }


def _hits(features: np.ndarray, labels: np.ndarray, strength: float) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression
    from sklearn.preprocessing import StandardScaler

    standard = StandardScaler().fit(features[:_TRAINING]).transform(features)
    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(C=strength, max_iter=300).fit(standard[:_TRAINING], labels[:_TRAINING])
    return model.predict(standard[_TRAINING:]) == labels[_TRAINING:]
