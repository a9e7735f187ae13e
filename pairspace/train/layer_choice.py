"""The best recipe's choice of layers, by a ridge regression that learns from a sample and is scored on validation."""

import logging

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.data.dataset import Dataset
from pairspace.eval.evaluate import rank
from pairspace.features import Cache
from pairspace.features.layers import ALL_LAYERS, layer_sets
from pairspace.heads.layers import product
from pairspace.heads.standardise import Standardise

log = logging.getLogger(__name__)

_PHOTOS = 2000  # of training, and as many of validation
_RIDGE = 0.3  # for each feature


def best_layers(cache: Cache, dataset: Dataset) -> list[str]:
    """The set of layers that does best."""
    sets = layer_sets(cache.shapes)
    training = _sample(np.intersect1d(dataset.rows("train"), np.flatnonzero(dataset.has_both_labels)))
    validation = _sample(dataset.rows("val"))
    are_vectors = len(cache.shapes[sets[ALL_LAYERS][0]]) == 1
    if len(sets) == 1 or not are_vectors or not len(training) or not len(validation):
        return sets[ALL_LAYERS]
    rows = np.concatenate([training, validation])
    kernels = {name: torch.zeros(len(rows), len(training)) for name in sets}
    for layer in dict.fromkeys(layer for layers in sets.values() for layer in layers):
        features = torch.from_numpy(cache.features([layer], rows))
        Standardise(features.shape[1], power=0.5).fit_in_place(features)
        kernel = product(features, features[: len(training)])
        for name, layers in sets.items():
            if layer in layers:
                kernels[name] += kernel
    figures = {name: _figure(kernel, dataset, training, validation) for name, kernel in kernels.items()}
    best = max(figures, key=figures.__getitem__)
    if best != ALL_LAYERS:
        log.info(f"On validation, these layers do better than all, and are read alone: {'+'.join(sets[best])}.")
    return sets[best]


def _sample(rows: np.ndarray) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:_PHOTOS])


def _figure(kernel: Tensor, dataset: Dataset, training: np.ndarray, validation: np.ndarray) -> float:
    """The AUC of the regression on a [training + validation, training] kernel, or its accuracy if it has no curve."""
    among_training, of_validation = kernel.split([len(training), len(validation)])
    ridge = _RIDGE * among_training.diag().mean() + 1e-6
    root = torch.linalg.cholesky(among_training + ridge * torch.eye(len(training)))
    probabilities = []
    for labels, classes in zip((dataset.states, dataset.objects), dataset.vocabulary.shape, strict=True):
        targets = F.one_hot(torch.from_numpy(labels[training]).long(), classes).float()
        shares = targets.mean(0)
        outputs = of_validation @ torch.cholesky_solve(targets - shares, root) + shares
        probabilities.append(outputs.softmax(1))
    of_states, of_objects = probabilities
    truth = dataset.states[validation], dataset.objects[validation]
    outcomes = rank(of_states, of_objects, *truth, dataset.seen, logarithms=True).outcomes
    if outcomes.is_seen.all() or not outcomes.is_seen.any():
        return float(outcomes.hits(0.0).mean())
    return outcomes.exact().auc
