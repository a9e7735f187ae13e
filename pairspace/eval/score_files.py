"""Evaluating the scores that another program saved. docs/evaluation.md describes the files."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from pairspace.errors import PairspaceError, located
from pairspace.eval import inputs
from pairspace.eval.evaluate import rank, stream_embeddings, top_pairs
from pairspace.eval.result import Ranking
from pairspace.eval.stream import Stream
from pairspace.storage.inputs import reading, zip_members
from pairspace.storage.unpickle import REMEDY, load_npz

LABELS = ("states", "objects", "seen")
NAMES = ("state_names", "object_names")
FOR_CLOSED_WORLD = "closed_"  # begins the names of any other scores that a file has for the closed world
_PROBABILITIES = ("state_probs", "object_probs")
_EMBEDDINGS = ("image_embeddings", "pair_embeddings")
_FORMS = (("scores",), _PROBABILITIES, _EMBEDDINGS)  # a file holds the arrays of exactly one
_OF_SCORES = (*_PROBABILITIES, *_EMBEDDINGS, "pairs", "offsets", "logarithms")
_VALUES_PER_READ = 1 << 23


def read_arrays(path: Path) -> dict[str, Any]:
    """Read a file's arrays by name. `scores` may be too large to load, and stands there as its name in the file."""
    if path.suffix.lower() == ".npy":
        return {"scores": path.name}
    if path.suffix.lower() != ".npz":
        raise PairspaceError(f"{path} is neither a run's folder nor a .npz or .npy of scores. Save them with np.savez.")
    return load_npz(path, {*LABELS, *NAMES, "candidates", "closed"}) | _read_scores(path, "")


def for_closed_world(path: Path, arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    """The file's arrays, with its scores for the closed world in place of the others if it has such."""
    if path.suffix.lower() == ".npy":
        return arrays
    if not {f"{FOR_CLOSED_WORLD}{form[0]}.npy" for form in _FORMS} & set(zip_members(path)):
        return arrays
    labels = {name: array for name, array in arrays.items() if name not in ("scores", *_OF_SCORES)}
    return labels | _read_scores(path, FOR_CLOSED_WORLD)


def _read_scores(path: Path, prefix: str) -> dict[str, Any]:
    stored = load_npz(path, [prefix + name for name in _OF_SCORES])
    arrays = {name.removeprefix(prefix): array for name, array in stored.items()}
    names = [member.removesuffix(".npy") for member in zip_members(path)]
    if f"{prefix}scores" in names:
        arrays["scores"] = f"{prefix}scores.npy"
    complete_forms = [form for form in _FORMS if set(form) <= arrays.keys()]
    if len(complete_forms) != 1:
        choices = "; or ".join(" and ".join(prefix + name for name in form) for form in _FORMS)
        raise PairspaceError(f"{path} holds {', '.join(names) or 'nothing'}. Save exactly one of these: {choices}.")
    return arrays


def rank_arrays(
    path: Path, arrays: Mapping[str, Any], candidates: np.ndarray | None, topk: int
) -> tuple[Ranking, np.ndarray]:
    """Rank a file's scores, given the arrays that `read_arrays` found in it and any of LABELS that it lacks.

    With the ranking comes the first pair of each image at zero bias, or −1 if it has none.
    """
    states = arrays["states"]
    objects = arrays["objects"]
    seen = arrays["seen"]
    pairs = arrays.get("pairs")
    with reading(path, remedy=REMEDY), located(path):
        if set(_PROBABILITIES) <= arrays.keys():
            probabilities = arrays["state_probs"], arrays["object_probs"]
            logarithms = bool(np.any(arrays.get("logarithms")))
            ranking = rank(*probabilities, states, objects, seen, candidates, topk, logarithms=logarithms)
            best = top_pairs(*probabilities, seen, candidates)
        else:
            if "scores" in arrays:
                stream = Stream(seen, candidates, topk, pairs)
                _stream_scores(path, arrays["scores"], stream, states, objects, np.shape(seen))
            else:
                embeddings = arrays["image_embeddings"], arrays["pair_embeddings"]
                offsets = arrays.get("offsets")
                stream = stream_embeddings(*embeddings, states, objects, seen, candidates, topk, pairs, offsets)
            ranking = stream.ranking()
            best = stream.top_pairs()
        inputs.require_both_kinds(ranking.outcomes.is_seen)
    return ranking, best[:, 0]


def _stream_scores(
    path: Path, member: str, stream: Stream, states: Any, objects: Any, class_counts: tuple[int, ...]
) -> None:
    """Add the file's scores to the stream, a block of rows at a time."""
    with _open_scores(path, member) as file:
        shape, by_column, dtype = _read_header(file)
        if len(shape) < 2 or 0 in shape or dtype.kind not in "fiub":
            raise PairspaceError(f"scores has shape {shape} and type {dtype}. Give a row of numbers for each image.")
        images, *row_shape = shape
        states = inputs.as_labels(states, "states", images, class_counts[0])
        objects = inputs.as_labels(objects, "objects", images, class_counts[1])
        step = max(1, _VALUES_PER_READ // math.prod(row_shape))
        mapped = _memory_map(file, dtype, shape) if by_column else None
        for start in range(0, images, step):
            stop = min(start + step, images)
            if mapped is not None:
                block = np.ascontiguousarray(mapped[start:stop])
            else:
                block = np.empty((stop - start, *row_shape), dtype)
                if file.readinto(block) < block.nbytes:
                    raise EOFError("it is cut short")
            stream.update(block, states[start:stop], objects[start:stop])


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of a .npy array, whether it is stored by column, and its type."""
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _memory_map(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Map an array that is stored by column, and so cannot be read row by row. A .npz's is first unpacked."""
    if not isinstance(file, zipfile.ZipExtFile):
        return np.memmap(file, dtype, mode="r", offset=file.tell(), shape=shape, order="F")
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        return np.memmap(copy, dtype, mode="r", shape=shape, order="F")


@contextmanager
def _open_scores(path: Path, member: str) -> Iterator[Any]:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            yield file
    else:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            yield file
