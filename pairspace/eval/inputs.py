"""Checking the evaluator's arguments, and giving them the one form that its kernels are compiled for."""

from numbers import Integral
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, first_line


class InvalidScore(PairspaceError):
    """A model's output is NaN, infinite, or otherwise no score."""


def as_probabilities(state_probs: Any, object_probs: Any) -> tuple[np.ndarray, np.ndarray]:
    """Two read-only C arrays of one float type. Their values are checked by the kernel's first pass."""
    both = {
        "state_probs": as_array(state_probs, "state_probs"),
        "object_probs": as_array(object_probs, "object_probs"),
    }
    for name, array in both.items():
        if array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
            raise PairspaceError(
                f"{name} has shape {array.shape} and type {array.dtype}. Give numbers, one row per image."
            )
    states, objects = both.values()
    if len(states) != len(objects):
        raise PairspaceError(
            f"state_probs has {len(states):,} rows and object_probs {len(objects):,}. Give one row per image."
        )
    dtype = np.float32 if np.result_type(states, objects).itemsize <= 4 else np.float64
    return frozen(states, dtype), frozen(objects, dtype)


def require_valid(state_probs: np.ndarray, object_probs: np.ndarray) -> None:
    for name, array in (("state_probs", state_probs), ("object_probs", object_probs)):
        bad = ~((array >= 0) & (array < np.inf))
        if bad.any():
            row, column = np.unravel_index(bad.argmax(), bad.shape)
            value = array[row, column]
            remedy = "Apply softmax to logits first." if value < 0 else "Has the model diverged?"
            shown = "NaN" if np.isnan(value) else f"{value:g}"
            raise InvalidScore(f"{name}[{row}, {column}] is {shown}, which is no probability. {remedy}")


def as_labels(labels: Any, name: str, images: int, classes: int) -> np.ndarray:
    array = as_array(labels, name)
    if array.shape != (images,) or array.dtype.kind not in "iu":
        raise PairspaceError(
            f"{name} has shape {array.shape} and type {array.dtype}. Give {images:,} integers, one per image."
        )
    if array.min() < 0 or array.max() >= classes:
        row = np.argmax((array < 0) | (array >= classes))
        raise PairspaceError(f"{name}[{row}] is {array[row]}. Number the {classes} {name} from 0 to {classes - 1}.")
    return frozen(array, np.int64)


def as_pair_matrix(matrix: Any, name: str, shape: tuple[int, int] | None = None) -> np.ndarray:
    array = as_array(matrix, name)
    if array.ndim != 2 or not array.size or array.shape != (shape or array.shape):
        wanted = f", {shape}" if shape else ""
        raise PairspaceError(f"{name} has shape {array.shape}. Give a boolean matrix of states × objects{wanted}.")
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise PairspaceError(f"{name} must be boolean. Compare scores with a threshold first: `scores > 0`.")
    return frozen(array, bool)


def as_topk(topk: Any, pairs: int) -> int:
    if not isinstance(topk, Integral) or isinstance(topk, bool) or int(topk) < 1:
        raise PairspaceError(f"topk is {topk!r}. Give a whole number, 1 or more.")
    return min(int(topk), pairs + 1)  # a larger k changes nothing


def as_bias(bias: float) -> float:
    if not np.isfinite(bias):
        raise PairspaceError(f"The bias is {bias}. Give a finite number, such as `result.outcomes.best_bias()`.")
    return float(bias)


def as_pair_indices(pairs: Any, shape: tuple[int, int]) -> np.ndarray:
    """From [pairs, 2] rows of (state, object)."""
    array = as_array(pairs, "pairs")
    if array.ndim != 2 or array.shape[1] != 2 or not len(array):
        raise PairspaceError(f"pairs has shape {array.shape}. Give a row of (state, object) indices for each score.")
    states = as_labels(array[:, 0], "states of pairs", len(array), shape[0])
    indices = states * shape[1] + as_labels(array[:, 1], "objects of pairs", len(array), shape[1])
    distinct, counts = np.unique(indices, return_counts=True)
    if len(distinct) < len(indices):
        raise PairspaceError(f"pairs lists {divmod(int(distinct[counts.argmax()]), shape[1])} twice. Keep one.")
    return indices


def require_both_kinds(is_seen: np.ndarray) -> None:
    for kind, absent in (("seen", not is_seen.any()), ("unseen", is_seen.all())):
        if absent:
            raise PairspaceError(
                f"There are no {kind} images among these {len(is_seen):,}, so there is no seen/unseen curve. "
                "Evaluate a split that has both kinds, and check that `seen` marks the training pairs."
            )


def as_array(values: Any, name: str) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, on any device; NumPy has no bfloat16
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    try:
        return np.asarray(values)
    except ValueError as error:
        raise PairspaceError(f"{name} is not a regular array: {first_line(error)}") from error


def frozen(array: np.ndarray, dtype: Any) -> np.ndarray:
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view
