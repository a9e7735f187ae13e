"""Evaluating a model that scores a pair by the inner product of two embeddings."""

from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.eval import inputs
from pairspace.eval.result import Result
from pairspace.eval.stream import Stream

_SCORES_PER_BLOCK = 25_000_000


def evaluate_embeddings(
    image_embeddings: Any,
    pair_embeddings: Any,
    states: Any,
    objects: Any,
    seen: Any,
    candidates: Any = None,
    topk: int = 1,
    *,
    pairs: Any = None,
    offsets: Any = None,
) -> Result:
    """Evaluate the scores ⟨image, pair⟩ + offset, in blocks of images. Arguments are arrays or torch tensors.

    image_embeddings: [images, width].
    pair_embeddings: [pairs, width], by pair index unless `pairs` gives the (state, object) of each row.
    offsets: [pairs]. To rank by Euclidean distance, give −‖pair‖² and double the image embeddings.
    The rest is as in `evaluate`.
    """
    stream, shape = Stream(seen, candidates, topk, pairs), np.shape(seen)
    images, table = _matrix(image_embeddings, "image_embeddings"), _matrix(pair_embeddings, "pair_embeddings")
    wanted = (shape[0] * shape[1] if pairs is None else len(pairs), images.shape[1])
    if table.shape != wanted:
        raise PairspaceError(f"pair_embeddings has shape {table.shape}. Give {wanted}: a row for each pair.")
    offsets = None if offsets is None else inputs.as_array(offsets, "offsets")
    if offsets is not None and (offsets.shape != wanted[:1] or offsets.dtype.kind not in "fiu"):
        raise PairspaceError(
            f"offsets has shape {offsets.shape} and type {offsets.dtype}. Give a number for each pair."
        )
    states = inputs.as_labels(states, "states", len(images), shape[0])
    objects = inputs.as_labels(objects, "objects", len(images), shape[1])

    step = max(1, _SCORES_PER_BLOCK // len(table))
    block = np.empty((min(step, len(images)), len(table)), np.result_type(images, table))
    for start in range(0, len(images), step):
        rows = slice(start, start + step)
        scores = np.matmul(images[rows], table.T, out=block[: len(images[rows])])
        if offsets is not None:
            scores += offsets
        stream.update(scores, states[rows], objects[rows])
    return stream.result()


def _matrix(values: Any, name: str) -> np.ndarray:
    array = inputs.as_array(values, name)
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
        raise PairspaceError(f"{name} has shape {array.shape} and type {array.dtype}. Give a matrix of numbers.")
    if not np.isfinite([array.min(), array.max()]).all():
        row = np.isfinite(array).all(axis=1).argmin()
        raise inputs.InvalidScore(f"{name}[{row}] has NaN or infinity. Has the model diverged?")
    return array.astype(np.result_type(array, np.float32), copy=False)
