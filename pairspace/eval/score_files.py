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
from pairspace.eval.embeddings import evaluate_embeddings
from pairspace.eval.primitives import evaluate
from pairspace.eval.result import Result
from pairspace.eval.stream import Stream
from pairspace.storage.opening import reading, zip_members
from pairspace.storage.pickles import REMEDY, load_npz

LABELS = ("states", "objects", "seen")
_FORMS = (("scores",), ("state_probs", "object_probs"), ("image_embeddings", "pair_embeddings"))
_OPTIONAL = ("pairs", "offsets", "candidates", "closed")
_VALUES_PER_READ = 1 << 23


def read_arrays(path: Path) -> dict[str, Any]:
    """A file's arrays by name. `scores` may be too large to load, and stands there as None."""
    if path.suffix.lower() == ".npy":
        return {"scores": None}
    if path.suffix.lower() != ".npz":
        raise PairspaceError(f"{path} is neither a run's folder nor a .npz or .npy of scores. Save them with np.savez.")
    arrays = load_npz(path, {*LABELS, *_OPTIONAL, *(name for form in _FORMS[1:] for name in form)})
    held = [name.removesuffix(".npy") for name in zip_members(path)]
    arrays |= {"scores": None} if "scores" in held else {}
    if sum(arrays.keys() >= set(form) for form in _FORMS) != 1:
        forms = "; or ".join(" and ".join(form) for form in _FORMS)
        raise PairspaceError(f"{path} holds {', '.join(held) or 'nothing'}. Save exactly one of these: {forms}.")
    return arrays


def evaluate_arrays(path: Path, arrays: Mapping[str, Any], candidates: np.ndarray | None, topk: int) -> Result:
    """`arrays` are those of `read_arrays`, with all of LABELS."""
    states, objects, seen = (arrays[name] for name in LABELS)
    with reading(path, remedy=REMEDY), located(path):
        if "scores" in arrays:
            return _streamed(path, Stream(seen, candidates, topk, arrays.get("pairs")), states, objects, np.shape(seen))
        if arrays.keys() >= set(_FORMS[1]):
            return evaluate(arrays["state_probs"], arrays["object_probs"], states, objects, seen, candidates, topk)
        optional = {name: arrays.get(name) for name in ("pairs", "offsets")}
        images, pairs = arrays["image_embeddings"], arrays["pair_embeddings"]
        return evaluate_embeddings(images, pairs, states, objects, seen, candidates, topk, **optional)


def _streamed(path: Path, stream: Stream, states: Any, objects: Any, classes: tuple[int, ...]) -> Result:
    with _open_scores(path) as file:
        old_header = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old_header else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = header(file)
        if len(shape) < 2 or not all(shape) or dtype.kind not in "fiub":
            raise PairspaceError(f"scores has shape {shape} and type {dtype}. Give a row of numbers for each image.")
        states = inputs.as_labels(states, "states", shape[0], classes[0])
        objects = inputs.as_labels(objects, "objects", shape[0], classes[1])
        step = max(1, _VALUES_PER_READ // math.prod(shape[1:]))
        mapped = _mapped(file, dtype, shape) if by_column else None
        for start in range(0, shape[0], step):
            rows = slice(start, start + step)
            if mapped is not None:
                block = np.ascontiguousarray(mapped[rows])
            elif file.readinto(block := np.empty((len(states[rows]), *shape[1:]), dtype)) < block.nbytes:
                raise EOFError("it is cut short")
            stream.update(block, states[rows], objects[rows])
    return stream.result()


def _mapped(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Rows that are stored by column cannot be streamed, so a member of a .npz is unpacked to a temporary file."""
    if not isinstance(file, zipfile.ZipExtFile):
        return np.memmap(file, dtype, "r", file.tell(), shape, "F")
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        return np.memmap(copy, dtype, "r", 0, shape, "F")


@contextmanager
def _open_scores(path: Path) -> Iterator[Any]:
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            yield file
    else:
        with zipfile.ZipFile(path) as archive, archive.open("scores.npy") as member:
            yield member
