"""Checking the evaluator's arguments, and giving them the one form that its kernels are compiled for."""

from numbers import Integral
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, first_line


class InvalidScore(PairspaceError):
    """A model's output is NaN, infinite, or otherwise no score."""


def as_probabilities(state_probs: Any, object_probs: Any) -> tuple[np.ndarray, np.ndarray]:
    """Convert both to read-only C arrays of one float type. The kernel's first pass checks their values."""
    states = as_array(state_probs, "state_probs")
    objects = as_array(object_probs, "object_probs")
    for name, array in (("state_probs", states), ("object_probs", objects)):
        if not _is_matrix_of_numbers(array):
            raise PairspaceError(
                f"{name} has shape {array.shape} and type {array.dtype}. Give numbers, one row per image."
            )
    if len(states) != len(objects):
        raise PairspaceError(
            f"state_probs has {len(states):,} rows and object_probs {len(objects):,}. Give one row per image."
        )
    dtype = np.float32 if np.result_type(states, objects).itemsize <= 4 else np.float64
    return read_only(states, dtype), read_only(objects, dtype)


def require_valid(state_probs: np.ndarray, object_probs: np.ndarray) -> None:
    """Refuse the first probability that is negative, infinite or NaN."""
    for name, array in (("state_probs", state_probs), ("object_probs", object_probs)):
        invalid = ~((array >= 0) & (array < np.inf))
        if invalid.any():
            row, column = np.unravel_index(invalid.argmax(), invalid.shape)
            value = array[row, column]
            remedy = "Apply softmax to logits first." if value < 0 else "Has the model diverged?"
            shown = "NaN" if np.isnan(value) else f"{value:g}"
            raise InvalidScore(f"{name}[{row}, {column}] is {shown}, which is no probability. {remedy}")


def as_embeddings(values: Any, name: str) -> np.ndarray:
    """Convert to a finite matrix, in float32 or wider."""
    array = as_array(values, name)
    if not _is_matrix_of_numbers(array):
        raise PairspaceError(f"{name} has shape {array.shape} and type {array.dtype}. Give a matrix of numbers.")
    if not np.isfinite([array.min(), array.max()]).all():
        row = np.isfinite(array).all(axis=1).argmin()
        raise InvalidScore(f"{name}[{row}] has NaN or infinity. Has the model diverged?")
    return array.astype(np.result_type(array, np.float32), copy=False)


def as_offsets(offsets: Any, pairs: int) -> np.ndarray:
    array = as_array(offsets, "offsets")
    if array.shape != (pairs,) or array.dtype.kind not in "fiu":
        raise PairspaceError(f"offsets has shape {array.shape} and type {array.dtype}. Give a number for each pair.")
    return array


def as_labels(labels: Any, name: str, images: int, classes: int) -> np.ndarray:
    array = as_array(labels, name)
    if array.shape != (images,) or array.dtype.kind not in "iu":
        raise PairspaceError(
            f"{name} has shape {array.shape} and type {array.dtype}. Give {images:,} integers, one per image."
        )
    if array.min() < 0 or array.max() >= classes:
        row = np.argmax((array < 0) | (array >= classes))
        raise PairspaceError(f"{name}[{row}] is {array[row]}. Number the {classes} {name} from 0 to {classes - 1}.")
    return read_only(array, np.int64)


def as_pair_matrix(matrix: Any, name: str, shape: tuple[int, int] | None = None) -> np.ndarray:
    array = as_array(matrix, name)
    if array.ndim != 2 or not array.size or (shape and array.shape != shape):
        wanted = f", {shape}" if shape else ""
        raise PairspaceError(f"{name} has shape {array.shape}. Give a boolean matrix of states × objects{wanted}.")
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise PairspaceError(f"{name} must be boolean. Compare scores with a threshold first: `scores > 0`.")
    return read_only(array, bool)


def as_topk(topk: Any, pairs: int) -> int:
    if not isinstance(topk, Integral) or isinstance(topk, bool) or int(topk) < 1:
        raise PairspaceError(f"topk is {topk!r}. Give a whole number, 1 or more.")
    return min(int(topk), pairs + 1)  # a larger k changes nothing


def as_bias(bias: float) -> float:
    if not np.isfinite(bias):
        raise PairspaceError(f"The bias is {bias}. Give a finite number, such as `result.outcomes.best_bias()`.")
    return float(bias)


def as_pair_indices(pairs: Any, shape: tuple[int, int]) -> np.ndarray:
    """Convert [pairs, 2] rows of (state, object) to distinct pair indices."""
    state_count, object_count = shape
    array = as_array(pairs, "pairs")
    if array.ndim != 2 or array.shape[1] != 2 or not len(array):
        raise PairspaceError(f"pairs has shape {array.shape}. Give a row of (state, object) indices for each score.")
    states = as_labels(array[:, 0], "states of pairs", len(array), state_count)
    objects = as_labels(array[:, 1], "objects of pairs", len(array), object_count)
    indices = states * object_count + objects
    distinct, counts = np.unique(indices, return_counts=True)
    if len(distinct) < len(indices):
        repeated = int(distinct[counts.argmax()])
        raise PairspaceError(f"pairs lists {divmod(repeated, object_count)} twice. Keep one.")
    return indices


def require_both_kinds(is_seen: np.ndarray) -> None:
    """Refuse images that are all of seen pairs, or all of unseen ones."""
    if is_seen.any() and not is_seen.all():
        return
    absent = "unseen" if is_seen.any() else "seen"
    raise PairspaceError(
        f"There are no {absent} images among these {len(is_seen):,}, so there is no seen/unseen curve. "
        "Evaluate a split that has both kinds, and check that `seen` marks the training pairs."
    )


def as_array(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, on any device
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:  # NumPy has no bfloat16
            values = values.float()
    try:
        return np.asarray(values)
    except ValueError as error:
        raise PairspaceError(f"{name} is not a regular array: {first_line(error)}") from error


def read_only(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A read-only C array. Numba would compile a kernel again for each other layout, and for writable arrays."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def _is_matrix_of_numbers(array: np.ndarray) -> bool:
    return array.ndim == 2 and array.size > 0 and array.dtype.kind in "fiub"
