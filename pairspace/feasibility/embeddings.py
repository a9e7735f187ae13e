"""A vector for each state and object, from Numberbatch or another file of word vectors."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pairspace.data.fetch import fetch
from pairspace.errors import PairspaceError, some
from pairspace.feasibility.names import resolve, spellings
from pairspace.feasibility.vector_files import read_vectors
from pairspace.files import sole_writer

log = logging.getLogger(__name__)

NUMBERBATCH_URL = "https://conceptnet.s3.amazonaws.com/downloads/2019/numberbatch/numberbatch-en-19.08.txt.gz"


def numberbatch_file() -> Path:
    """ConceptNet Numberbatch (CC BY-SA 4.0), downloaded on first use."""
    base = os.environ.get("PAIRSPACE_HOME") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pairspace"
    )
    with sole_writer(Path(base)):
        remedy = "Get numberbatch-en-19.08.txt.gz another way, and pass it with --vectors FILE."
        return fetch(NUMBERBATCH_URL, Path(base, NUMBERBATCH_URL.rsplit("/", 1)[1]), remedy)


def from_file(path: Path, texts: Sequence[str]) -> np.ndarray:
    """Each text's phrase, or else the mean of its words. NaN, with a warning, if the file lacks one of them."""
    vectors = read_vectors(path, set().union(*map(spellings, texts)))
    vectors = {key: vector for key, vector in vectors.items() if vector.any()}  # zeros stand for an unknown word
    if not vectors:
        raise PairspaceError(f"{path} has none of the words {some(texts)}. Use other vectors, or give --aliases.")
    rows, gaps = np.full((len(texts), len(next(iter(vectors.values())))), np.nan), {}
    for row, text in zip(rows, texts, strict=True):
        keys, lacking = resolve(text, vectors)
        if keys and not lacking:
            row[:] = np.mean([vectors[key] for key in keys], axis=0)
        else:
            gaps[text] = repr(text) if lacking in ([], [text]) else f"{' '.join(lacking)!r} (in {text!r})"
    if gaps:
        log.warning(
            f"{path.name} has no vector for {some(gaps.values(), 30)}. Their pairs get no score, and stay feasible. "
            "To score them, give other words with --aliases."
        )
    return rows
